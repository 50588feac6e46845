# docs/reference/chart.md describes every value.

image:
  repository: localhost/fairlead
  # Empty is the chart's appVersion.
  tag: ""
  # Empty is <tag>-windows.
  windowsTag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

apiServer:
  # The address that the kubelets use, such as https://192.0.2.10:6443.
  # Empty is the one that Kubernetes gives each pod, which outside AKS needs kube-proxy.
  url: ""

policy:
  # enforce, audit or "off", which YAML needs in quotes.
  mode: enforce
  # With mode audit: audit only these namespaces, and enforce the others.
  auditNamespaces: []
  # On Linux, their pods may send from addresses that are not their own, as VPNs and virtual machines do.
  sourceCheckExemptNamespaces: []
  # For domainNames rules, on Linux: IP addresses of resolvers to trust besides kube-dns and a node-local cache.
  trustedResolvers: []
  # How long past its TTL an address from a DNS answer stays allowed. Empty means 60s.
  dnsGrace: ""

# The chained plugin holds each new pod until its rules are in force.
cni:
  enabled: true
  # Where the container runtime keeps its CNI files: standard, k3s, rke2 or gke. auto goes by the cluster's version.
  platform: auto
  # For Linux nodes. Empty is the platform's.
  binDir: ""
  confDir: ""
  exemptNamespaces: [kube-system]

# For the snat role.
snat:
  iptables: auto
  # Empty is Azure's own address.
  dnsIP: ""
  imdsIP: ""

# For the ipam role.
ipam:
  # azure, or on Linux pod-cidrs, which needs cni.enabled.
  pool: azure
  # HOST:PORT or "off", which YAML needs in quotes. Empty is as CNS's configuration says, or else Azure's own.
  wireserver: ""
  grace: 2m
  # Mounts all of the node's /var/run, the container runtime's socket included, to read azure-vnet.json.
  mountVarRun: false

startupTaint:
  # The taint that the agent removes from its Node once it enforces, such as fairlead/not-ready.
  key: ""
  # Keeps each agent's right to patch Nodes to that taint of its own Node. Needs Kubernetes 1.30.
  admissionPolicy: true

linux:
  enabled: true
  # policy, snat, ipam
  roles: [policy]
  # Empty is policy.mode.
  mode: ""
  # Azure CNS's configuration, for the ipam role: the name of a ConfigMap in the release's namespace, such as cns-config.
  cnsConfigMap: ""
  # Or its content, such as {ChannelMode: CRD, ManageEndpointState: true}.
  cnsConfig: {}
  # Ports of its own node that a pod may reach whatever its policy: [all], or such as [53/udp, 53/tcp].
  allowToNode: []
  stateDir: /var/lib/fairlead
  resources:
    requests: {cpu: 25m, memory: 64Mi}
  securityContext:
    runAsUser: 0
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    seccompProfile: {type: RuntimeDefault}
    # Under SELinux, an ordinary container may not write the node's directories. Other nodes ignore this.
    seLinuxOptions: {type: spc_t, level: s0}
    capabilities:
      drop: [ALL]
      # NET_RAW is for iptables-legacy.
      add: [NET_ADMIN, NET_RAW]
  tolerations:
    - operator: Exists
  nodeSelector: {}
  affinity: {}
  podLabels: {}
  podAnnotations: {}
  extraArgs: []
  extraEnv: []

# Experimental: it has not run on a real Windows node.
windows:
  enabled: true
  # policy, ipam
  roles: [policy]
  mode: ""
  cni:
    # Windows has the plugin only if both this and cni.enabled are true.
    enabled: true
    # Empty is the platform's.
    binDir: ""
    confDir: ""
  # Such as cns-win-config.
  cnsConfigMap: ""
  cnsConfig: {}
  allowToNode: []
  resources:
    requests: {cpu: 25m, memory: 64Mi}
  tolerations:
    - operator: Exists
  nodeSelector: {}
  affinity: {}
  podLabels: {}
  podAnnotations: {}
  extraArgs: []
  extraEnv: []

priorityClassName: system-node-critical

rollout:
  # Each agent that starts lists the cluster's pods. Above 1,000 nodes, set 10.
  maxUnavailable: 2%
  minReadySeconds: 10

# /healthz, /readyz and /metrics, in the node's network and with no authentication.
listen:
  # Empty is 127.0.0.1, or 0.0.0.0 with the PodMonitor.
  address: ""
  port: 9490

# The status and the flow record, on the node's loopback only. `fairlead flows` and `fairlead status --cluster` reach it
# by port forwarding. Empty is listen.port + 100.
queryPort: null

log:
  level: info
  format: json

monitoring:
  podMonitor:
    enabled: false
    apiVersion: monitoring.coreos.com/v1
    interval: 30s
    labels: {}
  prometheusRule:
    enabled: false
    # Names of alerts to leave out.
    without: []
    labels: {}
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"

# Replaces the agents with pods that remove their rules and files, as `helm uninstall` does. Every pod is then open.
uninstall:
  enabled: false
  keepSnat: false
  removePlugin: false
