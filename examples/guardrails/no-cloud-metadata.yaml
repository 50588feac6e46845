# No pod outside kube-system may reach the cloud's metadata service, which hands out the node's credentials.
# Leave out the namespaces whose pods get their own identity there, as on GKE. No policy covers hostNetwork pods.
apiVersion: policy.networking.k8s.io/v1alpha2
kind: ClusterNetworkPolicy
metadata:
  name: no-cloud-metadata
spec:
  tier: Admin
  # It comes before any Accept or Pass, so that not even an allowed domain name can lead there.
  priority: 10
  subject:
    namespaces:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system]}
  egress:
    - name: metadata
      action: Deny
      to:
        # The second address is AWS's for IPv6.
        - networks: [169.254.169.254/32, "fd00:ec2::254/128"]
