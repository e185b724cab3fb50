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
          image: "localhost/nodeweir:0.2.0"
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
          image: "localhost/nodeweir:0.2.0"
          imagePullPolicy: IfNotPresent
          args: [pause]
      volumes:
        - {name: state, hostPath: {path: "/var/lib/nodeweir", type: DirectoryOrCreate}}
        - {name: run, hostPath: {path: "/run/nodeweir", type: DirectoryOrCreate}}
        - {name: cni-conf, hostPath: {path: "/etc/cni/net.d", type: DirectoryOrCreate}}
        - {name: cni-bin, hostPath: {path: "/opt/cni/bin", type: DirectoryOrCreate}}
        - {name: xtables-lock, hostPath: {path: "/run/xtables.lock", type: FileOrCreate}}
        - {name: cdi, hostPath: {path: "/var/run/cdi", type: DirectoryOrCreate}}
---
# The role allows any patch of any Node's status. This narrows it to what nodeweir writes.
# It works on every version, and needs no server: only a forbidden request matches, and it fails since the Service does
# not exist. No other user's request ever matches.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: "nodeweir-cleanup"
  labels:
    app.kubernetes.io/name: "nodeweir"
webhooks:
  - name: an-agent-may-change-only-its-own-node.nodeweir.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    timeoutSeconds: 1
    clientConfig:
      service: {namespace: kube-system, name: nodeweir-forbids-this}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes/status]}
    matchConditions:
      - name: is-forbidden
        expression: |-
          request.userInfo.username == 'system:serviceaccount:kube-system:nodeweir-cleanup' && !(
            object.metadata.name in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
            || !request.userInfo.?extra.orValue({}).exists(key,
              key in ['authentication.kubernetes.io/node-name', 'authentication.kubernetes.io/credential-id'])
          )
  - name: an-agent-may-change-only-its-annotations-and-condition.nodeweir.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    timeoutSeconds: 1
    clientConfig:
      service: {namespace: kube-system, name: nodeweir-forbids-this}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes/status]}
    matchConditions:
      - name: is-forbidden
        expression: |-
          request.userInfo.username == 'system:serviceaccount:kube-system:nodeweir-cleanup' && !(
            [[dyn(object), dyn(oldObject)]].all(pair,
              pair.all(side, side.all(key, key in ['metadata', 'status']
                || key in pair[0] && key in pair[1] && pair[0][key] == pair[1][key])))
            && [[dyn(object).metadata, dyn(oldObject).metadata]].all(pair,
              pair.all(side, side.all(key, key in ['annotations', 'managedFields']
                || key in pair[0] && key in pair[1] && pair[0][key] == pair[1][key])))
            && [[dyn(object).metadata.?annotations.orValue({}), dyn(oldObject).metadata.?annotations.orValue({})]].all(pair,
              pair.all(side, side.all(key, key in ['nodeweir.io/address-digest', 'nodeweir.io/on-link', 'nodeweir.io/settings', 'nodeweir.io/wireguard-key']
                || key in pair[0] && key in pair[1] && pair[0][key] == pair[1][key])))
            && [[dyn(object).?status.orValue({}), dyn(oldObject).?status.orValue({})]].all(pair,
              pair.all(side, side.all(key, key in ['conditions']
                || key in pair[0] && key in pair[1] && pair[0][key] == pair[1][key])))
            && dyn(object).?status.?conditions.orValue([]).filter(it, it.type != 'NetworkUnavailable')
              == dyn(oldObject).?status.?conditions.orValue([]).filter(it, it.type != 'NetworkUnavailable')
            && dyn(object).?status.?conditions.orValue([]).all(it,
              it.type != 'NetworkUnavailable' || it.status == 'False' || it in dyn(oldObject).?status.?conditions.orValue([]))
          )
