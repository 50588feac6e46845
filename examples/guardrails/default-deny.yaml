# A pod that no NetworkPolicy isolates may ask the cluster's DNS and be called by kube-system, and nothing else.
# A NetworkPolicy replaces this default for its pods and direction, so one for egress must allow DNS again.
# Add your other system namespaces to both lists of values.
apiVersion: policy.networking.k8s.io/v1alpha2
kind: ClusterNetworkPolicy
metadata:
  name: default-deny
  annotations:
    fairlead/ignore-outside-clients: The API has no ingress peer for them. A published workload needs a NetworkPolicy.
spec:
  tier: Baseline
  priority: 1000
  subject:
    namespaces:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system]}
  ingress:
    # On AKS and GKE, the API server calls webhooks from pods of kube-system.
    - name: from-system
      action: Accept
      from:
        - namespaces:
            matchExpressions:
              - {key: kubernetes.io/metadata.name, operator: In, values: [kube-system]}
    - name: from-other-pods
      action: Deny
      from:
        - namespaces: {}
  egress:
    - name: dns
      action: Accept
      to:
        - pods:
            namespaceSelector:
              matchLabels: {kubernetes.io/metadata.name: kube-system}
            podSelector:
              matchLabels: {k8s-app: kube-dns}
      protocols:
        - udp: {destinationPort: {number: 53}}
        - tcp: {destinationPort: {number: 53}}
    # This includes the API server.
    - name: everything-else
      action: Deny
      to:
        - networks: [0.0.0.0/0, "::/0"]
