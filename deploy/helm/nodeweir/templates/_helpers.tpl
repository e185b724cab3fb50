{{/* An upgrade with --reuse-values has no defaults for newer values, so the templates must do without those. */}}

{{- define "nodeweir.fullname" -}}
{{- $suffix := .Values.nameOverride | default "" }}
{{- $name := ternary .Release.Name (printf "%s-%s" .Release.Name $suffix) (contains $suffix .Release.Name) }}
{{- .Values.fullnameOverride | default $name }}
{{- end }}

{{- define "nodeweir.metadata" -}}
name: {{ include "nodeweir.fullname" . | quote }}
labels:
  app.kubernetes.io/name: {{ .Values.nameOverride | default "nodeweir" | quote }}
{{- end }}

{{- define "nodeweir.image" -}}
{{- $digest := empty .Values.image.digest | ternary "" (print "@" .Values.image.digest) -}}
image: {{ printf "%s:%s%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) $digest | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* What the pods of all three DaemonSets share, so that they run on the same nodes. */}}
{{- define "nodeweir.placement" -}}
hostNetwork: true
{{- with .Values }}
{{- with hasKey . "priorityClassName" | ternary .priorityClassName "system-node-critical" }}
priorityClassName: {{ quote . }}
{{- end }}
nodeSelector: {{- toYaml .nodeSelector | nindent 2 }}
tolerations: {{- toYaml .tolerations | nindent 2 }}
{{- with .affinity }}
affinity: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- include "nodeweir.pullSecrets" . }}
{{- end }}

{{- define "nodeweir.pullSecrets" }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - {{ kindIs "string" . | ternary (dict "name" .) . | toJson }}
  {{- end }}
{{- end }}
{{- end }}

{{/* These two are empty for no. */}}
{{- define "nodeweir.hasController" -}}
{{- if and (or (.Values.controller).enabled (.Values.loadBalancer).addresses) (not .Values.cleanup) }}yes{{ end }}
{{- end }}

{{/* It needs privileges, which an agent that is only a Service proxy gets only together with the controller. */}}
{{- define "nodeweir.balancesLoad" -}}
{{- $isAllowed := and .Values.services.enabled (ne (toString (.Values.loadBalancer).enabled) "false") }}
{{- $hasPrivileges := or .Values.podNetwork.enabled .Values.networkPolicy.enabled .Values.dns.enabled .Values.dra.enabled }}
{{- if and $isAllowed (or $hasPrivileges (include "nodeweir.hasController" .)) }}yes{{ end }}
{{- end }}

{{- define "nodeweir.hasEgressAddresses" -}}
{{- if and .Values.podNetwork.enabled (ne (toString (.Values.egressAddresses).enabled) "false") }}yes{{ end }}
{{- end }}

{{/* There must be addresses or pod ranges to announce. */}}
{{- define "nodeweir.speaksBgp" -}}
{{- $isAllowed := ne (toString (.Values.bgp).enabled) "false" }}
{{- if and $isAllowed (or (include "nodeweir.balancesLoad" .) .Values.podNetwork.enabled) }}yes{{ end }}
{{- end }}

{{/* --set makes numbers and booleans of what must be text. */}}
{{- define "nodeweir.strings" -}}
{{- range $key, $value := . }}
{{ quote $key }}: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
{{- end }}
{{- end }}

{{- define "nodeweir.env" -}}
env:
  - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
  {{- range .Values.extraEnv }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{/* The node's paths that the features need, as one list for mounts and for volumes. */}}
{{- define "nodeweir.paths" -}}
{{- with .Values -}}
paths:
  # Mounts of the agent keep claimed NICs alive, and must outlive it.
  - {name: state, path: /var/lib/nodeweir, propagation: {{ or .cleanup .dra.enabled | ternary "Bidirectional" "" | quote }}}
  # So must its bpffs. An agent that pins nothing still removes the pins of features that were on before.
  - {name: run, path: /run/nodeweir, propagation: {{ or .cleanup .podNetwork.enabled .networkPolicy.enabled .dns.enabled .dra.enabled | ternary "Bidirectional" "" | quote }}}
{{- if or .cleanup .podNetwork.enabled (and .dra.enabled .dra.cniPlugin) }}
  - {name: cni-conf, path: {{ quote .podNetwork.confDir }}, at: /etc/cni/net.d}
  - {name: cni-bin, path: {{ quote .podNetwork.binDir }}, at: /opt/cni/bin}
{{- end }}
  # Also for an agent that only removes the chains of features that were on before.
  - {name: xtables-lock, path: /run/xtables.lock, type: FileOrCreate}
{{- if and .dra.cdiDir (or .cleanup .dra.enabled) }}
  - {name: cdi, path: {{ quote .dra.cdiDir }}}
{{- end }}
{{- if and .dra.enabled (not .cleanup) }}
  # Only our own folder, since storage drivers mount pods' volumes beside it.
  - {name: plugin, path: {{ printf "%s/plugins/dra.nodeweir.io" .dra.kubeletDir | quote }}}
  - {name: plugins-registry, path: {{ printf "%s/plugins_registry" .dra.kubeletDir | quote }}}
  - {name: nri, path: /var/run/nri}
  - {name: netns, path: /var/run/netns, propagation: HostToContainer}
{{- end }}
{{- end }}
{{- end }}

{{/* Folders, since the runtime would make a folder in the place of a file that the node lacks. */}}
{{- define "nodeweir.kubeletPaths" -}}
paths:
{{- if not .Values.apiServer.url }}
{{- range $index, $path := .Values.apiServer.kubeletConfigDirs }}
  # Without propagation, it would hold on to the volumes of pods that are gone.
  - {name: kubelet-config-{{ $index }}, path: {{ quote $path }}, at: {{ printf "/host%s" $path | quote }}, readOnly: true, propagation: HostToContainer}
{{- end }}
{{- end }}
{{- end }}

{{- define "nodeweir.mounts" -}}
{{- range . }}
- name: {{ .name }}
  mountPath: {{ .at | default .path | quote }}
  {{- if .propagation }}
  mountPropagation: {{ .propagation }}
  {{- end }}
  {{- if .readOnly }}
  readOnly: true
  {{- end }}
{{- end }}
{{- end }}

{{- define "nodeweir.volumes" -}}
{{- range . }}
- {name: {{ .name }}, hostPath: {path: {{ quote .path }}, type: {{ .type | default "DirectoryOrCreate" }}}}
{{- end }}
{{- end }}

{{- /* The values of an earlier release lack dra.policy. */}}
{{- define "nodeweir.hasNicPolicy" }}
{{- if and .Values.dra.enabled (ne (toString .Values.dra.policy) "false") }}yes{{ end }}
{{- end }}
