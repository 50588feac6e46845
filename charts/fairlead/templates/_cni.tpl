{{/* The CNI plugin. Each of these takes a system. After --reuse-values, any value newer than 0.1.0 may be absent. */}}

{{- define "fairlead.hasPlugin" -}}
{{- $system := get .root.Values .os -}}
{{- $hasRole := or (has "policy" $system.roles) (and (eq .os "linux") (has "ipam" $system.roles)) -}}
{{- if and .root.Values.cni.enabled $hasRole (dig "cni" "enabled" true $system) }}yes{{ end -}}
{{- end -}}

{{/* An uninstall always looks there, since an earlier revision may have had the plugin. */}}
{{- define "fairlead.usesCniBinDir" -}}
{{- if or (include "fairlead.hasPlugin" .) .root.Values.uninstall.enabled }}yes{{ end -}}
{{- end -}}

{{/* These platforms mark their version, as in v1.34.1+k3s1, v1.34.1+rke2r1 and v1.34.1-gke.100. */}}
{{- define "fairlead.platform" -}}
{{- $given := .root.Values.cni.platform | default "auto" -}}
{{- $detected := regexFind "k3s|rke2|gke" .root.Capabilities.KubeVersion.Version | default "standard" -}}
{{- eq $given "auto" | ternary $detected $given -}}
{{- end -}}

{{/* It also takes a .key. An empty result leaves the directory to the agent. */}}
{{- define "fairlead.cniDir" -}}
{{- $platform := include "fairlead.platform" . -}}
{{- $given := dig "cni" .key "" (eq .os "linux" | ternary (dict "cni" .root.Values.cni) .root.Values.windows) -}}
{{- /* --reuse-values brings this former default along, and on GKE it is read-only. */ -}}
{{- if and (eq $platform "gke") (eq $given "/opt/cni/bin") }}{{ $given = "" }}{{ end -}}
{{- $given | default (.root.Files.Get "files/cni-directories.yaml" | fromYaml | dig $platform .os .key "") -}}
{{- end -}}

{{- define "fairlead.cniBinDir" -}}
{{- include "fairlead.cniDir" (merge (dict "key" "binDir") .) -}}
{{- end -}}

{{- define "fairlead.cniConfDir" -}}
{{- include "fairlead.cniDir" (merge (dict "key" "confDir") .) -}}
{{- end -}}

{{/*
Where /opt is read-only and has no cni/bin, the kubelet cannot mount that directory, and the agent would never start.
So unless the user names it, /opt is mounted, and the agent says what is wrong.
*/}}
{{- define "fairlead.cniBinMount" -}}
{{- $dir := include "fairlead.cniBinDir" . -}}
{{- and (not .root.Values.cni.binDir) (hasPrefix "/opt/" $dir) | ternary "/opt" $dir -}}
{{- end -}}
