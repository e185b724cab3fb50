{{- if .Values.podNetwork.enabled }}
{{- $name := printf "%s%s" (include "nodeweir.fullname" .) (ternary "-cleanup" "" (not (empty .Values.cleanup))) }}
{{- $isAgent := printf "request.userInfo.username == 'system:serviceaccount:%s:%s'" .Release.Namespace $name }}
{{- /* 1.30 brings both these policies and the node's name in a pod's token. */}}
{{- $hasPolicies := .Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1/ValidatingAdmissionPolicy" }}
{{- $rules := list
  (dict "name" "an-agent-may-change-only-its-own-node" "holds" (include "nodeweir.isOwnNode" $hasPolicies))
  (dict "name" "an-agent-may-change-only-its-annotations-and-condition" "holds" (include "nodeweir.isOwnFields" .))
}}
{{- $requests := `{apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes/status]}` }}
# The role allows any patch of any Node's status. This narrows it to what nodeweir writes.
{{- if $hasPolicies }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "nodeweir.admissionMetadata" (list . $name) | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {{ $requests }}
  matchConditions:
    - name: is-agent
      expression: {{ quote $isAgent }}
  validations:
    {{- range $rules }}
    - message: {{ replace "-" " " .name }}
      reason: Forbidden
      expression: |-
        {{- .holds | nindent 8 }}
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "nodeweir.admissionMetadata" (list . $name) | nindent 2 }}
spec:
  policyName: {{ quote $name }}
  validationActions: [Deny]
{{- else }}
# It works on every version, and needs no server: only a forbidden request matches, and it fails since the Service does
# not exist. No other user's request ever matches.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  {{- include "nodeweir.admissionMetadata" (list . $name) | nindent 2 }}
webhooks:
  {{- range $rules }}
  - name: {{ .name }}.nodeweir.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    timeoutSeconds: 1
    clientConfig:
      service: {namespace: {{ $.Release.Namespace }}, name: nodeweir-forbids-this}
    rules:
      - {{ $requests }}
    matchConditions:
      - name: is-forbidden
        expression: |-
          {{ $isAgent }} && !(
            {{- .holds | nindent 12 }}
          )
  {{- end }}
{{- end }}
{{- end }}
