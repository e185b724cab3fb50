{{- if include "nodeweir.hasController" . }}
{{- if and .Release.IsUpgrade (not (.Capabilities.APIVersions.Has "nodeweir.io/v1alpha1/AddressPool")) }}
{{- fail "helm upgrade installs no CRDs, so run this first: kubectl apply -f deploy/crds.yaml" }}
{{- end }}
{{- $name := printf "%s-controller" (include "nodeweir.fullname" .) | quote }}
{{- $metadata := printf "name: %s\nlabels:\n  app.kubernetes.io/name: nodeweir-controller" $name }}
{{- $subject := printf "{kind: ServiceAccount, name: %s, namespace: %s}" $name .Release.Namespace }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- $metadata | nindent 2 }}
  namespace: {{ .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- $metadata | nindent 2 }}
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
  {{- $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {{ $subject }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- $metadata | nindent 2 }}
  namespace: {{ .Release.Namespace }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [nodeweir-controller], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- $metadata | nindent 2 }}
  namespace: {{ .Release.Namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {{ $subject }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- $metadata | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  replicas: {{ (.Values.controller).replicas | default 2 }}
  selector:
    matchLabels:
      app.kubernetes.io/name: nodeweir-controller
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nodeweir-controller
    spec:
      serviceAccountName: {{ $name }}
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
      {{- with include "nodeweir.pullSecrets" . }}
      {{- . | trim | nindent 6 }}
      {{- end }}
      containers:
        - name: controller
          {{- include "nodeweir.image" . | nindent 10 }}
          args:
            - controller
            - --lease-namespace={{ .Release.Namespace }}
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
{{- end }}
