# Made from deploy/helm/nodeweir by "make manifest".
---
# An optional DNS cache on each node, at the address that the agent's --node-local-dns names.
# The agent puts that address on the node, and moves queries to and from the cache by itself.
apiVersion: v1
kind: ConfigMap
metadata:
  name: nodeweir-dns-cache
  namespace: kube-system
data:
  # The node's own queries are never redirected, so the cache can ask the cluster DNS by its usual address.
  Corefile: |
    .:53 {
        bind 169.254.20.10
        errors
        cache 30
        forward . /etc/resolv.conf {
            force_tcp
        }
        prometheus 169.254.20.10:9253
        reload
    }
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nodeweir-dns-cache
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: nodeweir-dns-cache
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nodeweir-dns-cache
    spec:
      hostNetwork: true
      priorityClassName: "system-node-critical"
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      automountServiceAccountToken: false
      # Puts the cluster DNS in resolv.conf, whatever its Service is called.
      dnsPolicy: ClusterFirstWithHostNet
      # After a reboot, CoreDNS would crash until the agent has put the address back.
      initContainers:
        - name: await-addresses
          image: "localhost/nodeweir:0.2.0"
          imagePullPolicy: IfNotPresent
          args: ["await-addresses","169.254.20.10"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 25m, memory: 32Mi}
      containers:
        - name: cache
          image: "registry.k8s.io/coredns/coredns:v1.12.1"
          args: [-conf, /etc/coredns/Corefile]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {add: [NET_BIND_SERVICE], drop: [ALL]}
          resources:
            requests: {cpu: 25m, memory: 32Mi}
          livenessProbe:
            httpGet: {host: "169.254.20.10", port: 9253, path: /metrics}
          volumeMounts:
            - {name: configuration, mountPath: /etc/coredns}
      volumes:
        - {name: configuration, configMap: {name: nodeweir-dns-cache}}
