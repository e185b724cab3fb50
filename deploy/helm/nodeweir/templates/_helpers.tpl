{{- define "nodeweir.metadata" -}}
name: {{ .Release.Name }}
labels:
  app.kubernetes.io/name: nodeweir
{{- end }}

{{- define "nodeweir.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* The node's paths that the features need, as one list for mounts and for volumes. */}}
{{- define "nodeweir.paths" -}}
{{- with .Values -}}
paths:
  # Mounts of the agent keep claimed NICs alive, and must outlive it.
  - {name: state, path: /var/lib/nodeweir, propagation: {{ ternary "Bidirectional" "" .dra.enabled | quote }}}
{{- if or .dns.enabled .dra.enabled }}
  # So must its bpffs.
  - {name: run, path: /run/nodeweir, propagation: Bidirectional}
{{- end }}
{{- if .podNetwork.enabled }}
  - {name: cni-conf, path: {{ quote .podNetwork.confDir }}, at: /etc/cni/net.d}
  - {name: cni-bin, path: {{ quote .podNetwork.binDir }}, at: /opt/cni/bin}
{{- end }}
{{- if .services.enabled }}
  - {name: xtables-lock, path: /run/xtables.lock, type: FileOrCreate}
{{- end }}
{{- if .dra.enabled }}
  - {name: plugins, path: {{ printf "%s/plugins" .dra.kubeletDir | quote }}, propagation: HostToContainer}
  - {name: plugins-registry, path: {{ printf "%s/plugins_registry" .dra.kubeletDir | quote }}}
  - {name: nri, path: /var/run/nri}
  - {name: netns, path: /var/run/netns, propagation: HostToContainer}
{{- end }}
{{- if not .apiServer.url }}
{{- range $index, $path := .apiServer.kubeletConfigDirs }}
  # Without propagation, it would hold on to the volumes of pods that are gone.
  - {name: kubelet-config-{{ $index }}, path: {{ quote $path }}, at: {{ printf "/host%s" $path | quote }}, readOnly: true, propagation: HostToContainer}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
