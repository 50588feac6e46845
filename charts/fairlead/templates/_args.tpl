{{/* The container's arguments, one to a line. */}}
{{- define "fairlead.args" -}}
{{- $values := .root.Values -}}
{{- $address := include "fairlead.listenAddress" .root -}}
{{- include (ternary "fairlead.uninstallArgs" "fairlead.agentArgs" $values.uninstall.enabled) . }}
--listen={{ contains ":" $address | ternary (printf "[%s]" $address) $address }}:{{ $values.listen.port }}
--log-level={{ $values.log.level }}
--log-format={{ $values.log.format }}
{{- with and (include "fairlead.usesCniBinDir" .) (include "fairlead.cniBinDir" .) }}
--cni-bin-dir={{ . }}
{{- end }}
{{- with include "fairlead.cniConfDir" . }}
--cni-conf-dir={{ . }}
{{- end }}
{{- end -}}

{{- define "fairlead.agentArgs" -}}
{{- $values := .root.Values -}}
{{- $system := get $values .os -}}
agent
--roles={{ join "," $system.roles }}
--query-address=127.0.0.1:{{ include "fairlead.queryPort" .root }}
{{- with $values.apiServer.url }}
--api-server={{ . }}
{{- end }}
{{- with $values.startupTaint.key }}
--remove-taint={{ . }}
{{- end }}
{{- if has "policy" $system.roles }}
--mode={{ include "fairlead.mode" . }}
{{- with $values.policy.auditNamespaces }}
--audit-namespaces={{ join "," . }}
{{- end }}
{{- with and (eq .os "linux") $values.policy.sourceCheckExemptNamespaces }}
--source-check-exempt-namespaces={{ join "," . }}
{{- end }}
{{- with and (eq .os "linux") $values.policy.trustedResolvers }}
--trusted-resolvers={{ join "," . }}
{{- end }}
{{- with and (eq .os "linux") $values.policy.dnsGrace }}
--dns-grace={{ . }}
{{- end }}
{{- with $system.allowToNode }}
--allow-to-node={{ has "all" . | ternary "all" (join "," .) }}
{{- end }}
{{- end }}
{{- $hasPlugin := include "fairlead.hasPlugin" . }}
{{- if not $hasPlugin }}
--install-cni=false
{{- else if and (has "ipam" $system.roles) (or (ne $values.ipam.pool "azure") (not (has "policy" $system.roles))) }}
{{- /* Only where pods get no address without the plugin may a wrong directory keep the agent unready. */}}
--install-cni
{{- end }}
{{- if or $hasPlugin (has "ipam" $system.roles) }}
--cni-exempt-namespaces={{ join "," $values.cni.exemptNamespaces }}
{{- end }}
{{- if and $hasPlugin (eq .os "linux") (ne $system.stateDir "/var/lib/fairlead") }}
--host-state-dir={{ $system.stateDir }}
{{- end }}
{{- if has "ipam" $system.roles }}
{{ include "fairlead.ipamArgs" . }}
{{- end }}
{{- $cnsMaySnat := and (eq .os "linux") (include "fairlead.cnsMayEnable" (merge (dict "key" "programsnatiptables") .)) }}
{{- if or (has "snat" $system.roles) $cnsMaySnat }}
--iptables={{ $values.snat.iptables }}
{{- with $values.snat.dnsIP }}
--dns-ip={{ . }}
{{- end }}
{{- with $values.snat.imdsIP }}
--imds-ip={{ . }}
{{- end }}
{{- end }}
{{- range $system.extraArgs }}
{{ . }}
{{- end }}
{{- end -}}

{{- define "fairlead.uninstallArgs" -}}
uninstall
--stay
{{- if and (eq .os "linux") .root.Values.uninstall.keepSnat }}
--keep-snat
{{- end }}
{{- if .root.Values.uninstall.removePlugin }}
--remove-plugin
{{- end }}
{{- end -}}
