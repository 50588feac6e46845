# What Azure's control plane publishes for node n1. SNAT takes the pod subnet and nodeIP from it.
apiVersion: acn.azure.com/v1alpha
kind: NodeNetworkConfig
metadata:
  name: n1
  namespace: kube-system
spec:
  requestedIPCount: 2
status:
  networkContainers:
    - id: 00000000-0000-4000-8000-000000000001
      version: 1
      type: vnet
      assignmentMode: dynamic
      nodeIP: 198.51.100.4
      primaryIP: 198.18.0.4
      subnetAddressSpace: 198.18.0.0/16
      defaultGateway: 198.18.0.1
      ipAssignments:
        - name: 00000000-0000-4000-8000-000000000005
          ip: 198.18.0.5
        - name: 00000000-0000-4000-8000-000000000006
          ip: 198.18.0.6
