{{/* What the container mounts, for `fromYamlArray`: each has a name, a mountPath, and a volume's source. */}}
{{- define "fairlead.volumes" -}}
{{- $values := .root.Values -}}
{{- $isAgent := not $values.uninstall.enabled -}}
{{- if eq .os "linux" }}
- {name: state, mountPath: /var/lib/fairlead, hostPath: {path: {{ quote $values.linux.stateDir }}, type: DirectoryOrCreate}}
# Even without cni.enabled: the plugin of an earlier revision must still find the agent.
- {name: socket, {{ include "fairlead.hostFolder" "/run/fairlead" }}}
- {name: xtables-lock, mountPath: /run/xtables.lock, hostPath: {path: /run/xtables.lock, type: FileOrCreate}}
# Even without the plugin: the agent then removes the conflist of an earlier revision.
- {name: cni-conf, {{ include "fairlead.hostFolder" (include "fairlead.cniConfDir" .) }}}
{{- if include "fairlead.usesCniBinDir" . }}
- {name: cni-bin, {{ include "fairlead.hostFolder" (include "fairlead.cniBinMount" .) }}}
{{- end }}
{{- if not $isAgent }}
# It shows whether a running pod still needs the plugin's binary.
- {name: cni-cache, readOnly: true, {{ include "fairlead.hostFolder" "/var/lib/cni" }}}
{{- else if include "fairlead.hasAzurePool" . }}
- {name: cns-state, {{ include "fairlead.hostFolder" "/var/run/azure-cns" }}}
- {name: async-deletes, {{ include "fairlead.hostFolder" "/var/run/azure-vnet/deleteIDs" }}}
{{- if $values.ipam.mountVarRun }}
# azure-vnet replaces its file by a rename, which a mount of the file alone would not follow.
- {name: var-run, mountPath: /host/run, readOnly: true, hostPath: {path: /var/run, type: Directory}}
{{- end }}
{{- end }}
{{- end }}
{{- with and $isAgent (include "fairlead.cnsConfigMap" .) }}
- {name: cns-config, mountPath: /etc/azure-cns, readOnly: true, configMap: {name: {{ quote . }}}}
{{- end }}
{{- end -}}

{{- define "fairlead.hostFolder" -}}
mountPath: {{ quote . }}, hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}
{{- end -}}
