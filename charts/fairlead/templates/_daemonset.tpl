{{/* One system's DaemonSet: of agents, or with uninstall.enabled of the pods that clean the nodes. */}}
{{- define "fairlead.daemonSet" -}}
{{- $root := .root }}
{{- $values := .root.Values }}
{{- $os := .os }}
{{- $system := get $values $os }}
{{- $annotations := include "fairlead.apiServerAnnotation" . | fromYaml }}
{{- /* The agent reads the file once, so a change must replace the pods. */}}
{{- with $system.cnsConfig }}
{{- $_ := set $annotations "fairlead/cns-config" (toJson . | sha256sum) }}
{{- end }}
{{- /* A node that is down must not keep the others from being cleaned. */}}
{{- $rollout := $values.uninstall.enabled | ternary (dict "maxUnavailable" "100%" "minReadySeconds" 0) $values.rollout }}
{{- $selector := include "fairlead.selector" $root | fromYaml | merge (dict "app.kubernetes.io/component" $os) -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "fairlead.name" $root }}-{{ $os }}
  namespace: {{ $root.Release.Namespace | quote }}
  labels: {{- include "fairlead.labels" $root | nindent 4 }}
spec:
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  minReadySeconds: {{ $rollout.minReadySeconds }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # A node has room for one agent. Its rules stay in force until the next one starts.
      maxSurge: 0
      maxUnavailable: {{ $rollout.maxUnavailable }}
  template:
    metadata:
      labels: {{- merge (dict) $selector $system.podLabels | toYaml | nindent 8 }}
      annotations: {{- merge (dict) $system.podAnnotations $annotations | toYaml | nindent 8 }}
    spec:
      os: {name: {{ $os }}}
      nodeSelector: {{- merge (dict "kubernetes.io/os" $os) $system.nodeSelector | toYaml | nindent 8 }}
      {{- with $system.affinity }}
      affinity: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with $system.tolerations }}
      tolerations: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with $values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      serviceAccountName: {{ include "fairlead.name" $root }}-{{ $os }}
      automountServiceAccountToken: {{ not $values.uninstall.enabled }}
      hostNetwork: true
      # The node's resolver: the cluster's DNS pods may be waiting for this agent.
      dnsPolicy: Default
      enableServiceLinks: false
      {{- with include "fairlead.pullSecrets" $root }}{{ nindent 6 . }}{{ end }}
      {{- if eq $os "windows" }}
      securityContext:
        windowsOptions:
          hostProcess: true
          runAsUserName: NT AUTHORITY\SYSTEM
      {{- end }}
      containers:
        - name: fairlead
          image: {{ include "fairlead.image" . | quote }}
          imagePullPolicy: {{ $values.image.pullPolicy }}
          {{- if eq $os "windows" }}
          command: ['%CONTAINER_SANDBOX_MOUNT_POINT%\fairlead.exe']
          {{- end }}
          args: {{- include "fairlead.args" . | splitList "\n" | toYaml | nindent 12 }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            {{- with $system.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ $values.listen.port }}}
          readinessProbe:
            httpGet:
              path: /readyz
              {{- include "fairlead.probeTarget" $root | nindent 14 }}
            periodSeconds: 5
            timeoutSeconds: 5
          # Slow to give up: on a starved node, a restart only adds work.
          livenessProbe:
            httpGet:
              path: /healthz
              {{- include "fairlead.probeTarget" $root | nindent 14 }}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          terminationMessagePolicy: FallbackToLogsOnError
          {{- with $system.resources }}
          resources: {{- toYaml . | nindent 12 }}
          {{- end }}
      {{- if eq $os "linux" }}
          securityContext: {{- toYaml $system.securityContext | nindent 12 }}
      {{- end }}
      {{- with include "fairlead.volumes" . | fromYamlArray }}
          volumeMounts:
            {{- range . }}
            - {{ pick . "name" "mountPath" "readOnly" | toJson }}
            {{- end }}
      volumes:
        {{- range . }}
        - {{ omit . "mountPath" "readOnly" | toJson }}
        {{- end }}
      {{- end }}
{{- end -}}
