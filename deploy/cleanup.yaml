# Made from deploy/helm/nodeweir by "make manifest".
---
# A node that has encrypted takes its key off its Node.
apiVersion: v1
kind: ServiceAccount
metadata: {name: nodeweir-cleanup, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: nodeweir-cleanup}
rules:
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: nodeweir-cleanup}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nodeweir-cleanup}
subjects:
  - {kind: ServiceAccount, name: nodeweir-cleanup, namespace: kube-system}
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
      serviceAccountName: nodeweir-cleanup
      initContainers:
        # It fails, and is retried, while an agent still runs.
        - name: cleanup
          image: "localhost/nodeweir:0.1.0"
          imagePullPolicy: IfNotPresent
          args: [cleanup, --hostname-override=$(NODE_NAME), "--cdi-dir=/var/run/cdi"]
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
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
            - name: cdi
              mountPath: "/var/run/cdi"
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
        - {name: cdi, hostPath: {path: "/var/run/cdi", type: DirectoryOrCreate}}
