{{- if .Values.cleanup }}
{{- $paths := (include "nodeweir.paths" . | fromYaml).paths }}
# Removes what nodeweir keeps on each node. Apply it after the uninstall, and delete it when its pods are ready.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "nodeweir.fullname" . }}-cleanup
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
      automountServiceAccountToken: false
      initContainers:
        # It fails, and is retried, while an agent still runs.
        - name: cleanup
          {{- include "nodeweir.image" . | nindent 10 }}
          args: [cleanup]
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          volumeMounts: {{- include "nodeweir.mounts" $paths | trim | nindent 12 }}
      containers:
        - name: done
          {{- include "nodeweir.image" . | nindent 10 }}
          args: [pause]
      volumes: {{- include "nodeweir.volumes" $paths | trim | nindent 8 }}
{{- end }}
