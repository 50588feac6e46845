{{/* A template that depends on the system takes (dict "root" $ "os" "linux"), or "windows". */}}

{{- define "fairlead.name" -}}
{{- contains "fairlead" .Release.Name | ternary .Release.Name (printf "%s-fairlead" .Release.Name) -}}
{{- end -}}

{{/* The enabled systems, for `fromJsonArray`. */}}
{{- define "fairlead.systems" -}}
{{- list (ternary "linux" "" .Values.linux.enabled) (ternary "windows" "" .Values.windows.enabled) | compact | toJson -}}
{{- end -}}

{{- define "fairlead.selector" -}}
app.kubernetes.io/name: fairlead
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "fairlead.labels" -}}
{{ include "fairlead.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | replace "+" "_" | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "fairlead.image" -}}
{{- $image := .root.Values.image -}}
{{- $tag := $image.tag | default .root.Chart.AppVersion -}}
{{- if eq .os "windows" -}}
{{- if and (contains "@" $tag) (not $image.windowsTag) -}}
{{- fail "image.tag holds a digest, so set image.windowsTag too, or windows.enabled=false" -}}
{{- end -}}
{{- $tag = $image.windowsTag | default (printf "%s-windows" $tag) -}}
{{- end -}}
{{ $image.repository }}:{{ $tag }}
{{- end -}}

{{- define "fairlead.mode" -}}
{{- (get .root.Values .os).mode | default .root.Values.policy.mode -}}
{{- end -}}

{{/* On AKS, this gives a pod the API server's own name in place of the Service's address. */}}
{{- define "fairlead.apiServerAnnotation" -}}
kubernetes.azure.com/set-kube-service-host-fqdn: "true"
{{- end -}}

{{- define "fairlead.pullSecrets" -}}
{{- with .Values.image.pullSecrets -}}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end -}}
{{- end -}}

{{- define "fairlead.listenAddress" -}}
{{- .Values.listen.address | default (ternary "0.0.0.0" "127.0.0.1" .Values.monitoring.podMonitor.enabled) -}}
{{- end -}}

{{/*
Releases that share a node differ in listen.port, and so in this. It is no containerPort: in the host's network that is a
hostPort too, and the scheduler would keep the agent off a node where another pod has it. Clients read the argument.
*/}}
{{- define "fairlead.queryPort" -}}
{{- $listen := int .Values.listen.port -}}
{{- .Values.queryPort | default (add $listen (gt $listen 65435 | ternary -100 100)) | int -}}
{{- end -}}

{{/* With no host, kubelet asks the node's own address. */}}
{{- define "fairlead.probeTarget" -}}
port: http
{{- with get (dict "127.0.0.1" "127.0.0.1" "0.0.0.0" "127.0.0.1" "::1" "::1") (include "fairlead.listenAddress" .) }}
host: {{ quote . }}
{{- end -}}
{{- end -}}

{{/* Mistakes that take two values to make. The schema finds the others. */}}
{{- define "fairlead.validate" -}}
{{- if not (or .Values.linux.enabled .Values.windows.enabled) -}}
{{- fail "linux.enabled and windows.enabled are both false; to remove the rules, set uninstall.enabled" -}}
{{- end -}}
{{- if and .Values.startupTaint.key .Values.linux.enabled (not (has "policy" .Values.linux.roles)) -}}
{{- fail "startupTaint.key needs policy in linux.roles" -}}
{{- end -}}
{{- /* Nothing here may hold up an uninstall. */ -}}
{{- if not .Values.uninstall.enabled -}}
{{- if and .Values.startupTaint.key .Values.windows.enabled (not (has "policy" .Values.windows.roles)) -}}
{{- fail "startupTaint.key needs policy in windows.roles" -}}
{{- end -}}
{{- if eq (include "fairlead.queryPort" . | int) (int .Values.listen.port) -}}
{{- fail "queryPort and listen.port must differ" -}}
{{- end -}}
{{- $modes := list -}}
{{- range include "fairlead.systems" . | fromJsonArray }}{{ $modes = include "fairlead.mode" (dict "root" $ "os" .) | append $modes }}{{ end -}}
{{- if and .Values.policy.auditNamespaces (not (without $modes "enforce")) -}}
{{- fail "policy.auditNamespaces needs policy.mode=audit, which audits those namespaces and enforces the others; to enforce them all, empty the list" -}}
{{- end -}}
{{- range $os := include "fairlead.systems" . | fromJsonArray -}}
{{- $system := get $.Values $os -}}
{{- range $key, $value := include "fairlead.selector" $ | fromYaml | merge (dict "app.kubernetes.io/component" $os) -}}
{{- if ne (get $system.podLabels $key | default $value) $value -}}
{{- fail (printf "%s.podLabels cannot change %s, by which the DaemonSet selects its pods" $os $key) -}}
{{- end -}}
{{- end -}}
{{- if ne (get $system.nodeSelector "kubernetes.io/os" | default $os) $os -}}
{{- fail (printf "%s.nodeSelector cannot change kubernetes.io/os" $os) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- if regexMatch "^node(-role|\\.cloudprovider)?\\.kubernetes\\.io/" .Values.startupTaint.key -}}
{{- fail "startupTaint.key names a taint of Kubernetes' own" -}}
{{- end -}}
{{- if and .Values.monitoring.podMonitor.enabled (has .Values.listen.address (list "127.0.0.1" "::1")) -}}
{{- fail "Prometheus cannot reach a loopback listen.address; leave it empty, or disable monitoring.podMonitor" -}}
{{- end -}}
{{- end -}}
