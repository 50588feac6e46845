{{- /* The rights stay during an uninstall, for the agents that it has yet to replace. */}}
{{- range $os := include "fairlead.systems" . | fromJsonArray }}
{{- $roles := (get $.Values $os).roles }}
{{- $context := dict "root" $ "os" $os }}
{{- $fromAzure := include "fairlead.hasAzurePool" $context }}
{{- $learnsNames := and (eq $os "linux") (has "policy" $roles) }}
{{- $name := printf "%s-%s" (include "fairlead.name" $) $os }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "fairlead.labels" $ | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- include "fairlead.labels" $ | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  {{- if has "policy" $roles }}
  - {apiGroups: [""], resources: [namespaces, pods], verbs: [list, watch]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list, watch]}
  - {apiGroups: [policy.networking.k8s.io], resources: [clusternetworkpolicies], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # The agent reports policies of these kinds, which it does not enforce.
  - {apiGroups: [policy.networking.k8s.io], resources: [adminnetworkpolicies, baselineadminnetworkpolicies], verbs: [list]}
  - {apiGroups: [cilium.io], resources: [ciliumnetworkpolicies, ciliumclusterwidenetworkpolicies], verbs: [list]}
  - {apiGroups: [projectcalico.org, crd.projectcalico.org], resources: [networkpolicies, globalnetworkpolicies], verbs: [list]}
  - {apiGroups: [crd.antrea.io], resources: [networkpolicies, clusternetworkpolicies], verbs: [list]}
  - {apiGroups: [networking.k8s.aws], resources: [applicationnetworkpolicies, clusternetworkpolicies], verbs: [list]}
  - {apiGroups: [networking.gke.io], resources: [fqdnnetworkpolicies], verbs: [list]}
  - {apiGroups: [k8s.ovn.org], resources: [egressfirewalls], verbs: [list]}
  - {apiGroups: [network.openshift.io], resources: [egressnetworkpolicies], verbs: [list]}
  - {apiGroups: [k8s.cni.cncf.io], resources: [multi-networkpolicies], verbs: [list]}
  {{- else if has "ipam" $roles }}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  {{- end }}
  {{- if $.Values.startupTaint.key }}
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels: {{- include "fairlead.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace | quote }}}
{{- if or (has "snat" $roles) $fromAzure $learnsNames }}
---
# The DNS Service and every NodeNetworkConfig are in kube-system, wherever the release is.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: kube-system
  labels: {{- include "fairlead.labels" $ | nindent 4 }}
rules:
  {{- if $learnsNames }}
  - {apiGroups: [""], resources: [services], resourceNames: [kube-dns], verbs: [list, watch]}
  {{- end }}
  {{- if or (has "snat" $roles) $fromAzure }}
  - {apiGroups: [acn.azure.com], resources: [nodenetworkconfigs], verbs: [list, watch{{ if $fromAzure }}, patch{{ end }}]}
  {{- end }}
  {{- if include "fairlead.cnsMayEnable" (merge (dict "key" "enablesubnetscarcity") $context) }}
  - {apiGroups: [acn.azure.com], resources: [clustersubnetstates], verbs: [list, watch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: kube-system
  labels: {{- include "fairlead.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
{{- end }}
