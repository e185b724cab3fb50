{{- if and (.Values.loadBalancer).addresses (not .Values.cleanup) }}
{{- if not (include "nodeweir.balancesLoad" .) }}
{{- fail "loadBalancer.addresses needs loadBalancer.enabled and services.enabled" }}
{{- end }}
apiVersion: nodeweir.io/v1alpha1
kind: AddressPool
metadata:
  name: default
  labels:
    app.kubernetes.io/name: {{ .Values.nameOverride | default "nodeweir" | quote }}
spec:
  addresses: {{ toJson .Values.loadBalancer.addresses }}
{{- end }}
