# Made from deploy/helm/nodeweir by "make manifest".
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: "nodeweir-controller"
  labels:
    app.kubernetes.io/name: nodeweir-controller
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: "nodeweir-controller"
  labels:
    app.kubernetes.io/name: nodeweir-controller
rules:
  - {apiGroups: [""], resources: [nodes, namespaces], verbs: [list, watch]}
  - {apiGroups: [""], resources: [services], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [services/status], verbs: [patch]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
  - {apiGroups: [networking.k8s.io], resources: [servicecidrs], verbs: [list, watch]}
  - {apiGroups: [nodeweir.io], resources: [addresspools, egressaddresses], verbs: [list, watch]}
  - {apiGroups: [nodeweir.io], resources: [addresspools/status], verbs: [patch]}
  - {apiGroups: [nodeweir.io], resources: [addressleases], verbs: [list, watch, create, update, delete]}
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [addresspools.nodeweir.io, addressleases.nodeweir.io, egressaddresses.nodeweir.io]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: "nodeweir-controller"
  labels:
    app.kubernetes.io/name: nodeweir-controller
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "nodeweir-controller"}
subjects:
  - {kind: ServiceAccount, name: "nodeweir-controller", namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: "nodeweir-controller"
  labels:
    app.kubernetes.io/name: nodeweir-controller
  namespace: kube-system
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [nodeweir-controller], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: "nodeweir-controller"
  labels:
    app.kubernetes.io/name: nodeweir-controller
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "nodeweir-controller"}
subjects:
  - {kind: ServiceAccount, name: "nodeweir-controller", namespace: kube-system}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: "nodeweir-controller"
  labels:
    app.kubernetes.io/name: nodeweir-controller
  namespace: kube-system
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: nodeweir-controller
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nodeweir-controller
    spec:
      serviceAccountName: "nodeweir-controller"
      priorityClassName: system-cluster-critical
      nodeSelector: {kubernetes.io/os: linux}
      tolerations:
        - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
        - {key: CriticalAddonsOnly, operator: Exists}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: nodeweir-controller
      containers:
        - name: controller
          image: "localhost/nodeweir:0.2.0"
          imagePullPolicy: IfNotPresent
          args:
            - controller
            - --lease-namespace=kube-system
            - --metrics-bind-address=0.0.0.0:8080
          ports:
            - {name: metrics, containerPort: 8080}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            runAsGroup: 65534
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            failureThreshold: 6
