{{/* Values that are set but have no effect beside the others, one to a line. They are harmless, so the notes list them. */}}
{{- define "fairlead.unusedValues" -}}
{{- $values := .Values -}}
{{- $roles := list -}}
{{- range $os := include "fairlead.systems" . | fromJsonArray -}}
{{- $system := get $values $os -}}
{{- $roles = concat $roles $system.roles -}}
{{- if and (eq $os "linux") (include "fairlead.cnsMayEnable" (dict "root" $ "os" $os "key" "programsnatiptables")) -}}
{{- $roles = append $roles "snat" -}}
{{- end -}}
{{- if and $system.allowToNode (not (has "policy" $system.roles)) }}
  {{ $os }}.allowToNode needs policy in {{ $os }}.roles
{{- end -}}
{{- $mode := include "fairlead.mode" (dict "root" $ "os" $os) -}}
{{- if not (has "policy" $system.roles) -}}
{{- if $system.mode }}
  {{ $os }}.mode needs policy in {{ $os }}.roles
{{- end -}}
{{- else if and $values.policy.auditNamespaces (ne $mode "audit") }}
  policy.auditNamespaces needs the mode audit, and {{ $os }} has {{ $mode }}
{{- end -}}
{{- end -}}
{{- if and (not (has "policy" $roles)) (or (ne $values.policy.mode "enforce") $values.policy.auditNamespaces $values.policy.sourceCheckExemptNamespaces $values.policy.trustedResolvers $values.policy.dnsGrace) }}
  policy.* needs the policy role
{{- end -}}
{{- if and (not $values.cni.enabled) (not (has "ipam" $roles)) (without $values.cni.exemptNamespaces "kube-system") }}
  cni.exemptNamespaces needs cni.enabled or the ipam role
{{- end -}}
{{- if and (not (has "snat" $roles)) (or (ne $values.snat.iptables "auto") $values.snat.dnsIP $values.snat.imdsIP) }}
  snat.* needs snat in linux.roles
{{- end -}}
{{- with $values.ipam -}}
{{- if not (has "ipam" $roles) -}}
{{- if or (ne .pool "azure") .wireserver (ne .grace "2m") .mountVarRun }}
  ipam.* needs the ipam role
{{- end -}}
{{- else if and .wireserver (ne .pool "azure") }}
  ipam.wireserver needs ipam.pool=azure
{{- else if and .mountVarRun (not (and $values.linux.enabled (has "ipam" $values.linux.roles))) }}
  ipam.mountVarRun needs ipam in linux.roles
{{- end -}}
{{- end -}}
{{- if not (or $values.startupTaint.key $values.startupTaint.admissionPolicy) }}
  startupTaint.admissionPolicy needs startupTaint.key
{{- end -}}
{{- with $values.monitoring.podMonitor -}}
{{- if and (not .enabled) (or .labels (ne .interval "30s") (ne .apiVersion "monitoring.coreos.com/v1")) }}
  monitoring.podMonitor.* needs monitoring.podMonitor.enabled
{{- end -}}
{{- end -}}
{{- with $values.monitoring.prometheusRule -}}
{{- if and (not .enabled) (or .labels .without) }}
  monitoring.prometheusRule.* needs monitoring.prometheusRule.enabled
{{- end -}}
{{- end -}}
{{- with $values.monitoring.dashboard -}}
{{- if and (not .enabled) (omit .labels "grafana_dashboard") }}
  monitoring.dashboard.labels needs monitoring.dashboard.enabled
{{- end -}}
{{- end -}}
{{- if $values.uninstall.keepSnat }}
  uninstall.keepSnat needs uninstall.enabled
{{- end -}}
{{- end -}}
