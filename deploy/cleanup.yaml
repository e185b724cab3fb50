# Made from deploy/helm/nodeweir by "make manifest".
---
# Removes what nodeweir keeps on each node. Apply it after the uninstall, and delete it when its pods are ready.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nodeweir-cleanup
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: nodeweir-cleanup
  updateStrategy:
    rollingUpdate: {maxUnavailable: 100%}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nodeweir-cleanup
    spec:
      hostNetwork: true
      priorityClassName: "system-node-critical"
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      automountServiceAccountToken: false
      initContainers:
        # It fails, and is retried, while an agent still runs.
        - name: cleanup
          image: "localhost/nodeweir:0.1.0"
          imagePullPolicy: IfNotPresent
          args: [cleanup]
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          volumeMounts:
            - name: state
              mountPath: "/var/lib/nodeweir"
              mountPropagation: Bidirectional
            - name: run
              mountPath: "/run/nodeweir"
              mountPropagation: Bidirectional
            - name: cni-conf
              mountPath: "/etc/cni/net.d"
            - name: cni-bin
              mountPath: "/opt/cni/bin"
            - name: xtables-lock
              mountPath: "/run/xtables.lock"
      containers:
        - name: done
          image: "localhost/nodeweir:0.1.0"
          imagePullPolicy: IfNotPresent
          args: [pause]
      volumes:
        - {name: state, hostPath: {path: "/var/lib/nodeweir", type: DirectoryOrCreate}}
        - {name: run, hostPath: {path: "/run/nodeweir", type: DirectoryOrCreate}}
        - {name: cni-conf, hostPath: {path: "/etc/cni/net.d", type: DirectoryOrCreate}}
        - {name: cni-bin, hostPath: {path: "/opt/cni/bin", type: DirectoryOrCreate}}
        - {name: xtables-lock, hostPath: {path: "/run/xtables.lock", type: FileOrCreate}}
