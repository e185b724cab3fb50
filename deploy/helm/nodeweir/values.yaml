# Everything is on. The files in profiles/ choose less, and with it fewer privileges and rights.
image:
  repository: localhost/nodeweir
  # Empty for the chart's version.
  tag: ""
  # Such as sha256:0123…; the runtime then ignores the tag.
  digest: ""
  pullPolicy: IfNotPresent
# Such as [{name: my-registry}].
imagePullSecrets: []

# The objects are named after the release. nameOverride adds a suffix, and fullnameOverride replaces the name.
# The pods keep the label app.kubernetes.io/name=nodeweir, since a DaemonSet's selector cannot change.
nameOverride: ""
fullnameOverride: ""

# The cluster's whole pod range, at most one of each family, such as [10.244.0.0/16]. Encryption needs it, unless
# kubeadm's or kube-proxy's ConfigMap states it.
clusterCidrs: []

services:
  enabled: true
  # rr, sh or mh selects the defaults of kube-proxy's IPVS mode, with this scheduler for Services that name none.
  ipvsScheduler: ""
# Nodes answer ARP and NDP for the addresses of LoadBalancer Services. It does nothing until there is an AddressPool.
loadBalancer:
  enabled: true
  # Such as [192.168.1.240-192.168.1.250]. It makes the AddressPool "default", and turns the controller on.
  addresses: []
  # How long a node whose agent is down keeps its addresses.
  grace: 5m
# Selected pods leave the cluster with a fixed address. It needs podNetwork, and does nothing without an EgressAddress.
egressAddresses:
  enabled: true
# Nodes announce addresses and pod ranges to routers. It does nothing until there is a BGPPeer.
bgp:
  enabled: true
  # The Secrets in this namespace that a BGPPeer's passwordSecret may name. The agents can read no others.
  secrets: [nodeweir-bgp]
  # How long routers keep the routes of a node whose agent is down.
  restartTime: 2m
# Gives Services their addresses. Turn it on if you make your AddressPools yourself.
controller:
  enabled: false
  replicas: 2
podNetwork:
  enabled: true
  confDir: /etc/cni/net.d
  binDir: /opt/cni/bin
  # The path between nodes: auto, direct or vxlan.
  underlay: auto
  # The MTU of new pods, or 0 to derive it from the uplink's.
  mtu: 0
  # The source ports of masqueraded connections: random, or keep, which STUN needs.
  masqueradePorts: random
  # Forward the packets of established flows in eBPF.
  fastPath: true
  # Encrypt pods' traffic between nodes: none or wireguard.
  encryption: none
  wireguardPort: 51820
  # How often each agent pings a few other nodes for the metrics, or 0s for never.
  probePeriod: 30s
# NetworkPolicy, and ClusterNetworkPolicy where the cluster has its CRD.
networkPolicy:
  enabled: true
  # Obey nodeweir.io/mode: audit on NetworkPolicies. Whoever may annotate one can then switch it off.
  allowAudit: false
  # How long after its TTL a pod may still connect to an address that it has learnt for a domain name.
  domainNameGrace: 30s
dns:
  enabled: true
  addresses: [169.254.20.10]
  # Runs CoreDNS on each node as the cache, on those addresses.
  cache:
    enabled: false
    # Empty for upstream's CoreDNS.
    image: ""
dra:
  enabled: true
  kubeletDir: /var/lib/kubelet
  # Enforce MultiNetworkPolicy on claimed NICs, where the cluster has its CRD.
  policy: true
  # Also offer macvlan, ipvlan and VLAN children of the node's uplink.
  uplink: false
  # One of the runtime's cdi_spec_dirs, through which containers wait for their NICs and get their RDMA and metadata
  # files. Empty turns that off.
  cdiDir: /var/run/cdi
  # Installs nodeweir-nics in podNetwork.binDir, for the list of plugins of another CNI; see docs/dra.md.
  cniPlugin: false

# With the pod network or NetworkPolicy, keeps other programs from flushing nodeweir's tables, on Linux 6.9 and later.
lockTables: true
# Lets the traffic of Services and pods through a node's iptables firewall.
openFirewall: true

apiServer:
  # Empty to take it from the kubelet's kubeconfig.
  url: ""
  # Where that is; see docs/install.md. With no url, an init container mounts these read-only.
  kubeletConfigDirs: [/etc/kubernetes, /var/lib/kubelet]

# Makes the metrics port listen on all the node's addresses, and names it "metrics" in the pod.
metrics:
  enabled: false
# The same, with a PodMonitor, alert rules and a Grafana dashboard for the Prometheus operator.
monitoring:
  enabled: false

# Writes every flow, allowed ones too, to the agent's log as a line of JSON.
flowLog: false

# info, debug or trace, or a number as for -v.
logLevel: info
# More flags; see docs/reference.md.
extraArgs: []
# These three are lists as in a pod's spec.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
podAnnotations: {}
podLabels: {}
resources:
  requests:
    cpu: 50m
    memory: 64Mi
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
affinity: {}
priorityClassName: system-node-critical
updateStrategy:
  type: RollingUpdate
  # maxSurge must be 0: each kernel object has one writer, and the rules serve while no agent runs.
  rollingUpdate: {maxSurge: 0, maxUnavailable: 10%}

# Replaces everything with a DaemonSet that removes what nodeweir keeps on each node; see docs/install.md.
cleanup: false
