{{- include "fairlead.validate" . }}
{{- range $os := include "fairlead.systems" . | fromJsonArray }}
{{- $context := dict "root" $ "os" $os }}
{{- include "fairlead.validateIpam" $context }}
---
{{ include "fairlead.daemonSet" $context }}
{{- end }}
