{{- if and .Values.monitoring.enabled (not .Values.cleanup) }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "nodeweir.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: In, values: [nodeweir, nodeweir-controller]}
  podMetricsEndpoints:
    # A claim's namespace must not give way to the agent's.
    - port: metrics
      honorLabels: true
      relabelings: [{action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: agent_node}]
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "nodeweir.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec: {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "nodeweir.metadata" . | nindent 2 }}
    grafana_dashboard: "1"
  namespace: {{ .Release.Namespace }}
data:
  nodeweir.json: {{ .Files.Get "monitoring/dashboard.json" | fromJson | toJson | quote }}
{{- end }}
