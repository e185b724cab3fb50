# Everything is on. The files in profiles/ choose less, and with it fewer privileges and rights.
image:
  repository: localhost/nodeweir
  # Empty for the chart's version.
  tag: ""
  pullPolicy: IfNotPresent

services:
  enabled: true
podNetwork:
  enabled: true
  confDir: /etc/cni/net.d
  binDir: /opt/cni/bin
networkPolicy:
  enabled: true
dns:
  enabled: true
  addresses: [169.254.20.10]
dra:
  enabled: true
  kubeletDir: /var/lib/kubelet

# Keeps other programs from flushing the tables that protect pods, on Linux 6.9 and later.
lockTables: true

apiServer:
  # Empty to take it from the kubelet's kubeconfig.
  url: ""
  # Where that is. With no url, these are mounted read-only.
  kubeletConfigDirs: [/etc/kubernetes, /var/lib/kubelet]

# A PodMonitor, alert rules and a Grafana dashboard, for the Prometheus operator.
# The metrics port then listens on all the node's addresses.
monitoring:
  enabled: false

# More flags; see docs/reference.md.
extraArgs: []
resources:
  requests:
    cpu: 50m
    memory: 48Mi
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
