{{/* The ipam role. Each of these takes a system, and a condition renders as "yes" or as nothing. */}}

{{/* Whether any system has the role. This one takes the root. */}}
{{- define "fairlead.hasIpam" -}}
{{- range include "fairlead.systems" . | fromJsonArray }}{{ if has "ipam" (get $.Values .).roles }}yes{{ end }}{{ end -}}
{{- end -}}

{{- define "fairlead.hasAzurePool" -}}
{{- if and (has "ipam" (get .root.Values .os).roles) (eq .root.Values.ipam.pool "azure") }}yes{{ end -}}
{{- end -}}

{{/* The name of the ConfigMap that holds CNS's configuration, if there is one. */}}
{{- define "fairlead.cnsConfigMap" -}}
{{- $system := get .root.Values .os -}}
{{- if $system.cnsConfig }}{{ include "fairlead.name" .root }}-{{ .os }}-cns{{ else }}{{ $system.cnsConfigMap | default "" }}{{ end -}}
{{- end -}}

{{/* The inline configuration's value for .key, which is in lower case: CNS ignores the case of keys. */}}
{{- define "fairlead.cnsSetting" -}}
{{- range $key, $value := (get .root.Values .os).cnsConfig }}{{ if and (eq (lower $key) $.key) $value }}{{ $value }}{{ end }}{{ end -}}
{{- end -}}

{{/* The chart cannot see into another's ConfigMap, so that may turn on any switch. */}}
{{- define "fairlead.cnsMayEnable" -}}
{{- if or (get .root.Values .os).cnsConfigMap (include "fairlead.cnsSetting" .) }}yes{{ end -}}
{{- end -}}

{{- define "fairlead.ipamArgs" -}}
{{- $ipam := .root.Values.ipam -}}
--ipam-pool={{ $ipam.pool }}
--ipam-grace={{ $ipam.grace }}
{{- with $ipam.wireserver }}
--wireserver={{ . }}
{{- end }}
{{- if include "fairlead.cnsConfigMap" . }}
--cns-config={{ eq .os "windows" | ternary "%CONTAINER_SANDBOX_MOUNT_POINT%" "" }}/etc/azure-cns/cns_config.json
{{- end }}
{{- if and (eq .os "linux") $ipam.mountVarRun }}
--azure-vnet-file=/host/run/azure-vnet.json
{{- end }}
{{- end -}}

{{- define "fairlead.validateIpam" -}}
{{- $values := .root.Values -}}
{{- $system := get $values .os -}}
{{- if and (has "ipam" $system.roles) (not $values.ipam) -}}
{{- fail "the ipam role needs the values under ipam; upgrade with --reset-then-reuse-values" -}}
{{- end -}}
{{- $fromAzure := include "fairlead.hasAzurePool" . -}}
{{- if and $system.cnsConfig $system.cnsConfigMap -}}
{{- fail (printf "set %s.cnsConfig or %s.cnsConfigMap, not both" .os .os) -}}
{{- end -}}
{{- if and (include "fairlead.cnsConfigMap" .) (not $fromAzure) -}}
{{- fail (printf "CNS's configuration needs ipam in %s.roles, and ipam.pool=azure" .os) -}}
{{- end -}}
{{- if and $system.cnsConfig (ne (include "fairlead.cnsSetting" (merge (dict "key" "channelmode") .)) "CRD") -}}
{{- fail (printf "%s.cnsConfig needs ChannelMode: CRD, the only mode that fairlead has" .os) -}}
{{- end -}}
{{- if and (eq .os "linux") (include "fairlead.cnsSetting" (merge (dict "key" "enablecniconflistgeneration") .)) -}}
{{- if ne (include "fairlead.cnsSetting" (merge (dict "key" "cniconflistfilepath") .) | dir) (include "fairlead.cniConfDir" . | clean) -}}
{{- fail "linux.cnsConfig needs a CNIConflistFilepath in cni.confDir" -}}
{{- end -}}
{{- end -}}
{{- if and (has "ipam" $system.roles) (not $fromAzure) -}}
{{- if eq .os "windows" -}}
{{- fail "ipam.pool=pod-cidrs is for Linux; leave ipam out of windows.roles" -}}
{{- else if not $values.cni.enabled -}}
{{- fail "ipam.pool=pod-cidrs needs cni.enabled, which installs the plugin that asks for the addresses" -}}
{{- else if $values.ipam.mountVarRun -}}
{{- fail "ipam.mountVarRun is for ipam.pool=azure" -}}
{{- end -}}
{{- end -}}
{{- end -}}
