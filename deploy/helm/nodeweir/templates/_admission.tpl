{{/* What an agent may do to a Node, in CEL. */}}

{{- define "nodeweir.admissionMetadata" -}}
name: {{ last . | quote }}
labels:
  app.kubernetes.io/name: {{ (first .).Values.nameOverride | default "nodeweir" | quote }}
{{- end }}

{{/* It takes whether the cluster is known to be 1.30 or later. Before that, a token has neither of these two keys. */}}
{{- define "nodeweir.isOwnNode" -}}
object.metadata.name in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
{{- if not . }}
|| !request.userInfo.?extra.orValue({}).exists(key,
  key in ['authentication.kubernetes.io/node-name', 'authentication.kubernetes.io/credential-id'])
{{- end }}
{{- end }}

{{/* It goes through the keys that the objects have, and so covers the fields of later versions too. */}}
{{- define "nodeweir.isOwnFields" -}}
{{- $annotations := "['nodeweir.io/address-digest', 'nodeweir.io/on-link', 'nodeweir.io/settings', 'nodeweir.io/wireguard-key']" -}}
{{- $new := "dyn(object).?status.?conditions.orValue([])" -}}
{{- $old := "dyn(oldObject).?status.?conditions.orValue([])" -}}
{{ include "nodeweir.differsOnlyIn" (list "" "['metadata', 'status']") }}
&& {{ include "nodeweir.differsOnlyIn" (list ".metadata" "['annotations', 'managedFields']") }}
&& {{ include "nodeweir.differsOnlyIn" (list ".metadata.?annotations.orValue({})" $annotations) }}
&& {{ include "nodeweir.differsOnlyIn" (list ".?status.orValue({})" "['conditions']") }}
&& {{ $new }}.filter(it, it.type != 'NetworkUnavailable')
  == {{ $old }}.filter(it, it.type != 'NetworkUnavailable')
&& {{ $new }}.all(it,
  it.type != 'NetworkUnavailable' || it.status == 'False' || it in {{ $old }})
{{- end }}

{{/* It takes the path of a map within the Node, and the keys that may differ. */}}
{{- define "nodeweir.differsOnlyIn" -}}
[[dyn(object){{ first . }}, dyn(oldObject){{ first . }}]].all(pair,
  pair.all(side, side.all(key, key in {{ last . }}
    || key in pair[0] && key in pair[1] && pair[0][key] == pair[1][key])))
{{- end }}
