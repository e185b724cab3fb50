{{- if not .Values.cleanup }}
{{- $name := include "nodeweir.fullname" . | quote }}
{{- $hasEgressAddresses := include "nodeweir.hasEgressAddresses" . }}
{{- $hasNicPolicy := include "nodeweir.hasNicPolicy" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "nodeweir.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "nodeweir.metadata" . | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
  {{- if .Values.podNetwork.enabled }}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  {{- end }}
  {{- if or .Values.services.enabled .Values.dns.enabled .Values.networkPolicy.enabled $hasEgressAddresses }}
  - {apiGroups: [""], resources: [services], verbs: [list, watch]}
  {{- end }}
  {{- if or .Values.services.enabled .Values.networkPolicy.enabled }}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  {{- end }}
  {{- if or .Values.services.enabled .Values.dra.enabled }}
  - {apiGroups: [networking.k8s.io], resources: [servicecidrs], verbs: [list, watch]}
  {{- end }}
  {{- if include "nodeweir.balancesLoad" . }}
  - {apiGroups: [nodeweir.io], resources: [addresspools], verbs: [list, watch]}
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [addresspools.nodeweir.io]
    verbs: [get, list, watch]
  {{- end }}
  {{- if include "nodeweir.speaksBgp" . }}
  - {apiGroups: [nodeweir.io], resources: [bgppeers], verbs: [list, watch]}
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [bgppeers.nodeweir.io]
    verbs: [get, list, watch]
  {{- end }}
  {{- if $hasEgressAddresses }}
  - {apiGroups: [nodeweir.io], resources: [egressaddresses], verbs: [list, watch]}
  - {apiGroups: [nodeweir.io], resources: [egressaddresses/status], verbs: [patch]}
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [egressaddresses.nodeweir.io]
    verbs: [get, list, watch]
  {{- end }}
  {{- if or .Values.networkPolicy.enabled $hasEgressAddresses $hasNicPolicy }}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch]}
  {{- end }}
  {{- if .Values.networkPolicy.enabled }}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list, watch]}
  - {apiGroups: [policy.networking.k8s.io], resources: [clusternetworkpolicies], verbs: [list, watch]}
  - {apiGroups: [policy.networking.k8s.io], resources: [adminnetworkpolicies, baselineadminnetworkpolicies], verbs: [list]}
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [clusternetworkpolicies.policy.networking.k8s.io]
    verbs: [get, list, watch]
  {{- else if .Values.podNetwork.enabled }}
  # doctor warns of the policies that nothing enforces.
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list]}
  - {apiGroups: [policy.networking.k8s.io], resources: [clusternetworkpolicies], verbs: [list]}
  {{- end }}
  {{- if $hasNicPolicy }}
  - {apiGroups: [k8s.cni.cncf.io], resources: [multi-networkpolicies], verbs: [list, watch]}
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [multi-networkpolicies.k8s.cni.cncf.io]
    verbs: [get, list, watch]
  {{- else if .Values.dra.enabled }}
  # doctor warns of the policies that nothing enforces, and a PodGroup's claim does not name its pod.
  - {apiGroups: [k8s.cni.cncf.io], resources: [multi-networkpolicies], verbs: [list]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  {{- end }}
  {{- if .Values.dra.enabled }}
  - {apiGroups: [networking.k8s.io], resources: [ipaddresses], verbs: [list, watch, create, deletecollection]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims/status], verbs: [patch]}
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/driver]
    resourceNames: [dra.nodeweir.io]
    verbs: ["associated-node:patch", "associated-node:update"]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "nodeweir.metadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}
{{- /* A rule with no names would allow all Secrets. */}}
{{- $secrets := dig "secrets" (list "nodeweir-bgp") (.Values.bgp | default dict) }}
{{- if and (include "nodeweir.speaksBgp" .) $secrets }}
{{- $bgpName := printf "%s-bgp" (include "nodeweir.fullname" .) | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: {{ $bgpName }}, namespace: {{ .Release.Namespace }}}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: {{ toJson $secrets }}, verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ $bgpName }}, namespace: {{ .Release.Namespace }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $bgpName }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}
{{- end }}
{{- if eq (toString .Values.podNetwork.encryption) "wireguard" }}
---
# Encryption needs the cluster's pod range, which these two may state.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "nodeweir.metadata" . | nindent 2 }}
  namespace: kube-system
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [kubeadm-config, kube-proxy], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "nodeweir.metadata" . | nindent 2 }}
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}
{{- end }}
{{- end }}
