{{- if .Values.cleanup }}
{{- $paths := (include "nodeweir.paths" . | fromYaml).paths }}
{{- $name := printf "%s-cleanup" (include "nodeweir.fullname" .) }}
# Removes what nodeweir keeps on each node. Apply it after the uninstall, and delete it when its pods are ready.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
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
      {{- include "nodeweir.placement" . | nindent 6 }}
      {{- if .Values.podNetwork.enabled }}
      serviceAccountName: {{ $name }}
      {{- else }}
      automountServiceAccountToken: false
      {{- end }}
      initContainers:
        # It fails, and is retried, while an agent still runs.
        - name: cleanup
          {{- include "nodeweir.image" . | nindent 10 }}
          args: [cleanup, --hostname-override=$(NODE_NAME){{ with .Values.dra.cdiDir }}, {{ printf "--cdi-dir=%s" . | quote }}{{ end }}]
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          volumeMounts: {{- include "nodeweir.mounts" $paths | trim | nindent 12 }}
      containers:
        - name: done
          {{- include "nodeweir.image" . | nindent 10 }}
          args: [pause]
      volumes: {{- include "nodeweir.volumes" $paths | trim | nindent 8 }}
{{- if .Values.podNetwork.enabled }}
---
# A node that has encrypted takes its key off its Node.
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ $name }}, namespace: {{ .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ $name }}}
rules:
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ $name }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}
{{- end }}
{{- end }}
