{{- if and (.Values.dns.cache).enabled (not .Values.cleanup) }}
{{- if not .Values.dns.enabled }}
{{- fail "dns.cache.enabled needs dns.enabled, which puts the cache's address on the node" }}
{{- end }}
{{- $name := printf "%s-dns-cache" (include "nodeweir.fullname" .) }}
{{- $address := first .Values.dns.addresses }}
# An optional DNS cache on each node, at the address that the agent's --node-local-dns names.
# The agent puts that address on the node, and moves queries to and from the cache by itself.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
data:
  # The node's own queries are never redirected, so the cache can ask the cluster DNS by its usual address.
  Corefile: |
    .:53 {
        bind {{ join " " .Values.dns.addresses }}
        errors
        cache 30
        forward . /etc/resolv.conf {
            force_tcp
        }
        prometheus {{ contains ":" $address | ternary (printf "[%s]" $address) $address }}:9253
        reload
    }
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: nodeweir-dns-cache
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nodeweir-dns-cache
    spec:
      {{- include "nodeweir.placement" . | nindent 6 }}
      automountServiceAccountToken: false
      # Puts the cluster DNS in resolv.conf, whatever its Service is called.
      dnsPolicy: ClusterFirstWithHostNet
      # After a reboot, CoreDNS would crash until the agent has put the address back.
      initContainers:
        - name: await-addresses
          {{- include "nodeweir.image" . | nindent 10 }}
          args: {{ prepend .Values.dns.addresses "await-addresses" | toJson }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 25m, memory: 32Mi}
      containers:
        - name: cache
          image: {{ .Values.dns.cache.image | default "registry.k8s.io/coredns/coredns:v1.12.1" | quote }}
          args: [-conf, /etc/coredns/Corefile]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {add: [NET_BIND_SERVICE], drop: [ALL]}
          resources:
            requests: {cpu: 25m, memory: 32Mi}
          livenessProbe:
            httpGet: {host: {{ quote $address }}, port: 9253, path: /metrics}
          volumeMounts:
            - {name: configuration, mountPath: /etc/coredns}
      volumes:
        - {name: configuration, configMap: {name: {{ $name }}}}
{{- end }}
