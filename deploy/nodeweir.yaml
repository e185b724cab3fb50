# Made from deploy/helm/nodeweir by "make manifest".
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: "nodeweir"
  labels:
    app.kubernetes.io/name: "nodeweir"
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: "nodeweir"
  labels:
    app.kubernetes.io/name: "nodeweir"
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [services], verbs: [list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  - {apiGroups: [networking.k8s.io], resources: [servicecidrs], verbs: [list, watch]}
  - {apiGroups: [nodeweir.io], resources: [addresspools], verbs: [list, watch]}
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [addresspools.nodeweir.io]
    verbs: [get, list, watch]
  - {apiGroups: [nodeweir.io], resources: [bgppeers], verbs: [list, watch]}
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [bgppeers.nodeweir.io]
    verbs: [get, list, watch]
  - {apiGroups: [nodeweir.io], resources: [egressaddresses], verbs: [list, watch]}
  - {apiGroups: [nodeweir.io], resources: [egressaddresses/status], verbs: [patch]}
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [egressaddresses.nodeweir.io]
    verbs: [get, list, watch]
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list, watch]}
  - {apiGroups: [policy.networking.k8s.io], resources: [clusternetworkpolicies], verbs: [list, watch]}
  - {apiGroups: [policy.networking.k8s.io], resources: [adminnetworkpolicies, baselineadminnetworkpolicies], verbs: [list]}
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [clusternetworkpolicies.policy.networking.k8s.io]
    verbs: [get, list, watch]
  - {apiGroups: [k8s.cni.cncf.io], resources: [multi-networkpolicies], verbs: [list, watch]}
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [multi-networkpolicies.k8s.cni.cncf.io]
    verbs: [get, list, watch]
  - {apiGroups: [networking.k8s.io], resources: [ipaddresses], verbs: [list, watch, create, deletecollection]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims/status], verbs: [patch]}
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/driver]
    resourceNames: [dra.nodeweir.io]
    verbs: ["associated-node:patch", "associated-node:update"]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: "nodeweir"
  labels:
    app.kubernetes.io/name: "nodeweir"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "nodeweir"}
subjects:
  - {kind: ServiceAccount, name: "nodeweir", namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: "nodeweir-bgp", namespace: kube-system}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: ["nodeweir-bgp"], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: "nodeweir-bgp", namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "nodeweir-bgp"}
subjects:
  - {kind: ServiceAccount, name: "nodeweir", namespace: kube-system}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: "nodeweir"
  labels:
    app.kubernetes.io/name: "nodeweir"
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: nodeweir
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 10%}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nodeweir
      annotations:
        "kubectl.kubernetes.io/default-container": "agent"
    spec:
      serviceAccountName: "nodeweir"
      hostNetwork: true
      priorityClassName: "system-node-critical"
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      initContainers:
        # These folders hold secrets, so the agent gets only the address from them.
        - name: find-api-server
          image: "localhost/nodeweir:0.2.0"
          imagePullPolicy: IfNotPresent
          args:
            - find-api-server
            - "/host/etc/kubernetes"
            - "/host/var/lib/kubelet"
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            # The kubeconfig may belong to another user, and SELinux hides it from an ordinary container.
            capabilities: {drop: [ALL], add: [DAC_OVERRIDE]}
            seLinuxOptions: {type: spc_t}
          resources:
            requests:
              cpu: 50m
              memory: 64Mi
          volumeMounts:
            - {name: api-server, mountPath: /run/api-server}
            - name: kubelet-config-0
              mountPath: "/host/etc/kubernetes"
              mountPropagation: HostToContainer
              readOnly: true
            - name: kubelet-config-1
              mountPath: "/host/var/lib/kubelet"
              mountPropagation: HostToContainer
              readOnly: true
      containers:
        - name: agent
          image: "localhost/nodeweir:0.2.0"
          imagePullPolicy: IfNotPresent
          args:
            - agent
            - --hostname-override=$(NODE_NAME)
            - --load-balancer
            - --egress-addresses
            - --pod-network
            - --fast-path
            - --network-policy
            - "--node-local-dns=169.254.20.10"
            - --dra
            - "--kubelet-dir=/var/lib/kubelet"
            - "--cdi-dir=/var/run/cdi"
            - --dra-policy
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          securityContext:
            readOnlyRootFilesystem: true
            privileged: true
          resources:
            requests:
              cpu: 50m
              memory: 64Mi
          livenessProbe:
            httpGet: {path: /livez, port: 10256}
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: 10256}
            periodSeconds: 2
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
            - name: plugin
              mountPath: "/var/lib/kubelet/plugins/dra.nodeweir.io"
            - name: plugins-registry
              mountPath: "/var/lib/kubelet/plugins_registry"
            - name: nri
              mountPath: "/var/run/nri"
            - name: netns
              mountPath: "/var/run/netns"
              mountPropagation: HostToContainer
            - {name: api-server, mountPath: /run/api-server, readOnly: true}
      volumes:
        - {name: state, hostPath: {path: "/var/lib/nodeweir", type: DirectoryOrCreate}}
        - {name: run, hostPath: {path: "/run/nodeweir", type: DirectoryOrCreate}}
        - {name: cni-conf, hostPath: {path: "/etc/cni/net.d", type: DirectoryOrCreate}}
        - {name: cni-bin, hostPath: {path: "/opt/cni/bin", type: DirectoryOrCreate}}
        - {name: xtables-lock, hostPath: {path: "/run/xtables.lock", type: FileOrCreate}}
        - {name: cdi, hostPath: {path: "/var/run/cdi", type: DirectoryOrCreate}}
        - {name: plugin, hostPath: {path: "/var/lib/kubelet/plugins/dra.nodeweir.io", type: DirectoryOrCreate}}
        - {name: plugins-registry, hostPath: {path: "/var/lib/kubelet/plugins_registry", type: DirectoryOrCreate}}
        - {name: nri, hostPath: {path: "/var/run/nri", type: DirectoryOrCreate}}
        - {name: netns, hostPath: {path: "/var/run/netns", type: DirectoryOrCreate}}
        - {name: kubelet-config-0, hostPath: {path: "/etc/kubernetes", type: DirectoryOrCreate}}
        - {name: kubelet-config-1, hostPath: {path: "/var/lib/kubelet", type: DirectoryOrCreate}}
        - {name: api-server, emptyDir: {}}
---
# The role allows any patch of any Node's status. This narrows it to what nodeweir writes.
# It works on every version, and needs no server: only a forbidden request matches, and it fails since the Service does
# not exist. No other user's request ever matches.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: "nodeweir"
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
          request.userInfo.username == 'system:serviceaccount:kube-system:nodeweir' && !(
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
          request.userInfo.username == 'system:serviceaccount:kube-system:nodeweir' && !(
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
