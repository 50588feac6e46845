# Outside the cluster, namespaces labelled egress=restricted may reach only these hosts, and only over HTTPS.
# It needs the experimental CRD. On Windows, the names allow nothing.
apiVersion: policy.networking.k8s.io/v1alpha2
kind: ClusterNetworkPolicy
metadata:
  name: saas-allow-list
spec:
  tier: Admin
  priority: 30
  subject:
    namespaces:
      matchLabels: {egress: restricted}
  egress:
    # A name allows only the addresses that the pod has looked up. This rule covers a node-local DNS cache too.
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
    # Between pods, NetworkPolicy decides.
    - name: pods
      action: Pass
      to:
        - namespaces: {}
    - name: saas
      action: Accept
      to:
        - domainNames: [api.example.com, "*.storage.example.com"]
      protocols:
        - tcp: {destinationPort: {number: 443}}
    # This includes the nodes and the API server. Accept those above if you need them.
    - name: everything-else
      action: Deny
      to:
        - networks: [0.0.0.0/0, "::/0"]
