# Where each platform's container runtime keeps its CNI files. With no entry for Windows, the agent's defaults apply,
# which are those of AKS.
standard:
  linux: {binDir: /opt/cni/bin, confDir: /etc/cni/net.d}
# With its own Flannel, from v1.31.2. Under another network plugin, k3s has the standard directories.
k3s:
  linux: {binDir: /var/lib/rancher/k3s/data/cni, confDir: /var/lib/rancher/k3s/agent/etc/cni/net.d}
rke2:
  linux: {binDir: /opt/cni/bin, confDir: /etc/cni/net.d}
  windows: {binDir: 'C:\var\lib\rancher\rke2\bin', confDir: 'C:\var\lib\rancher\rke2\agent\etc\cni'}
gke:
  linux: {binDir: /home/kubernetes/bin, confDir: /etc/cni/net.d}
  windows: {binDir: 'C:\etc\kubernetes\cni', confDir: 'C:\etc\kubernetes\cni\config'}
