# For AKS, in place of Azure NPM. The snat role stays off, since the managed CNS does that job.

linux:
  # A virtual node cannot run the agent, and its pod would hold up every rollout.
  affinity: &real-nodes
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions:
              - {key: type, operator: NotIn, values: [virtual-kubelet]}

windows:
  affinity: *real-nodes
