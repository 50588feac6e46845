{{- /*
`helm uninstall` runs this Job first. It turns each DaemonSet into the one of uninstall.enabled, and waits for it.
Whoever renders the chart with no cluster, as `helm template` does, may apply all of it at once, and so gets no hook.
*/}}
{{- if lookup "v1" "Namespace" "" "kube-system" }}
{{- $name := printf "%s-pre-delete" (include "fairlead.name" .) }}
{{- $systems := include "fairlead.systems" . | fromJsonArray }}
{{- $linux := .Values.linux }}
{{- $values := deepCopy .Values }}
{{- if not .Values.uninstall.enabled }}
{{- /* Pods would lose Azure's DNS with the SNAT rules, which do no harm and go at the next reboot. */}}
{{- $_ := set $values "uninstall" (merge (dict "enabled" true "keepSnat" true) $values.uninstall) }}
{{- end }}
{{- $uninstalling := dict "Values" $values "Release" .Release "Chart" .Chart "Capabilities" .Capabilities "Files" .Files }}
{{- $owner := dict "meta.helm.sh/release-name" .Release.Name "meta.helm.sh/release-namespace" .Release.Namespace }}
{{- $hook := dict "helm.sh/hook" "pre-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- $metadata := dict "name" $name "namespace" .Release.Namespace "labels" (include "fairlead.labels" . | fromYaml) "annotations" $hook }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- toYaml $metadata | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- toYaml $metadata | nindent 2 }}
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames:
      {{- range $systems }}
      - {{ include "fairlead.name" $ }}-{{ . }}
      {{- end }}
    verbs: [get, patch]
  # The labels of Helm's own records show that an uninstall has begun. The Job reads nothing else of them.
  - {apiGroups: [""], resources: [secrets], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: batch/v1
kind: Job
{{- $_ := merge $hook (dict "helm.sh/hook-weight" "1" "helm.sh/hook-output-log-policy" "hook-failed") }}
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  backoffLimit: 0
  # Just within Helm's own timeout.
  activeDeadlineSeconds: 290
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      {{- with $linux.podLabels }}
      labels: {{- toYaml . | nindent 8 }}
      {{- end }}
      annotations: {{- include "fairlead.apiServerAnnotation" . | nindent 8 }}
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 1
      os: {name: linux}
      nodeSelector: {{- merge (dict "kubernetes.io/os" "linux") $linux.nodeSelector | toYaml | nindent 8 }}
      {{- with $linux.affinity }}
      affinity: {{- toYaml . | nindent 8 }}
      {{- end }}
      # Not every taint, or it could be sent to a node that is down.
      tolerations:
        {{- range list "CriticalAddonsOnly" "node-role.kubernetes.io/control-plane" .Values.startupTaint.key | compact }}
        - {key: {{ quote . }}, operator: Exists}
        {{- end }}
        {{- range $linux.tolerations }}
        {{- if .key }}
        - {{ toJson . }}
        {{- end }}
        {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      serviceAccountName: {{ $name }}
      # It must start whatever the policies and the plugin say.
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      {{- with include "fairlead.pullSecrets" . }}{{ nindent 6 . }}{{ end }}
      containers:
        - name: fairlead
          image: {{ include "fairlead.image" (dict "root" $ "os" "linux") | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - pre-delete
            - --release={{ .Release.Name }}
            - --namespace={{ .Release.Namespace }}
            {{- with .Values.apiServer.url }}
            - {{ printf "--api-server=%s" . | quote }}
            {{- end }}
            {{- if and (include "fairlead.hasIpam" .) (not .Values.uninstall.enabled) }}
            - --has-ipam
            {{- end }}
            {{- range $systems }}
            {{- $set := include "fairlead.daemonSet" (dict "root" $uninstalling "os" .) | fromYaml }}
            {{- $_ := set $set.metadata "annotations" $owner }}
            - {{ toJson $set | printf "--daemon-set=%s" | quote }}
            {{- end }}
          {{- with $linux.extraEnv }}
          env: {{- toYaml . | nindent 12 }}
          {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          {{- with $linux.resources }}
          resources: {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            capabilities: {drop: [ALL]}
{{- end }}
