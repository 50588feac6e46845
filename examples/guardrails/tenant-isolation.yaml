# Namespaces with different values of the label `tenant` cannot reach each other, whatever their owners allow.
# Within a tenant, and with namespaces that have no such label, NetworkPolicy decides as before.
# Each tenant needs a policy of its own, and must not be able to change its namespaces' labels.
apiVersion: policy.networking.k8s.io/v1alpha2
kind: ClusterNetworkPolicy
metadata:
  name: tenant-blue
spec:
  tier: Admin
  priority: 20
  subject:
    namespaces:
      matchLabels: {tenant: blue}
  ingress:
    - name: from-other-tenants
      action: Deny
      from:
        - namespaces:
            matchExpressions:
              - {key: tenant, operator: Exists}
              - {key: tenant, operator: NotIn, values: [blue]}
  egress:
    - name: to-other-tenants
      action: Deny
      to:
        - namespaces:
            matchExpressions:
              - {key: tenant, operator: Exists}
              - {key: tenant, operator: NotIn, values: [blue]}
---
apiVersion: policy.networking.k8s.io/v1alpha2
kind: ClusterNetworkPolicy
metadata:
  name: tenant-green
spec:
  tier: Admin
  priority: 20
  subject:
    namespaces:
      matchLabels: {tenant: green}
  ingress:
    - name: from-other-tenants
      action: Deny
      from:
        - namespaces:
            matchExpressions:
              - {key: tenant, operator: Exists}
              - {key: tenant, operator: NotIn, values: [green]}
  egress:
    - name: to-other-tenants
      action: Deny
      to:
        - namespaces:
            matchExpressions:
              - {key: tenant, operator: Exists}
              - {key: tenant, operator: NotIn, values: [green]}
