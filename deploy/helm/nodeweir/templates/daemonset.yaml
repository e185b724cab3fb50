{{- $paths := (include "nodeweir.paths" . | fromYaml).paths }}
{{- $privileged := or .Values.podNetwork.enabled .Values.dns.enabled .Values.dra.enabled }}
{{- $health := ternary 10256 10276 .Values.services.enabled }}
{{- $metrics := ternary 10249 10269 .Values.services.enabled }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "nodeweir.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: nodeweir
  updateStrategy:
    # Each kernel object has one writer, and the rules serve while no agent runs.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 10%}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nodeweir
    spec:
      serviceAccountName: {{ .Release.Name }}
      priorityClassName: system-node-critical
      hostNetwork: true
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      {{- if and .Values.services.enabled (not $privileged) }}
      initContainers:
        - name: sysctls
          {{- include "nodeweir.image" . | nindent 10 }}
          args: {{ concat (list "agent" "--init-only") .Values.extraArgs | toJson }}
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
      {{- end }}
      containers:
        - name: agent
          {{- include "nodeweir.image" . | nindent 10 }}
          args:
            - agent
            - --hostname-override=$(NODE_NAME)
            {{- with .Values }}
            {{- if not .services.enabled }}
            - --services=false
            {{- end }}
            {{- if .podNetwork.enabled }}
            - --pod-network
            {{- end }}
            {{- if .networkPolicy.enabled }}
            - --network-policy
            {{- end }}
            {{- if .dns.enabled }}
            - {{ printf "--node-local-dns=%s" (join "," .dns.addresses) | quote }}
            {{- end }}
            {{- if .dra.enabled }}
            - --dra
            - {{ printf "--kubelet-dir=%s" .dra.kubeletDir | quote }}
            {{- end }}
            {{- if eq (toString .lockTables) "false" }}
            - --lock-tables=false
            {{- end }}
            {{- if .apiServer.url }}
            - {{ printf "--master=%s" .apiServer.url | quote }}
            {{- end }}
            {{- if .monitoring.enabled }}
            - --metrics-bind-address=0.0.0.0:{{ $metrics }}
            {{- end }}
            {{- range .extraArgs }}
            - {{ quote . }}
            {{- end }}
            {{- end }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          {{- if .Values.monitoring.enabled }}
          ports:
            - {name: metrics, containerPort: {{ $metrics }}}
          {{- end }}
          securityContext:
            readOnlyRootFilesystem: true
            {{- if $privileged }}
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: false
            # NET_RAW is for removing kube-proxy's rules from legacy iptables.
            capabilities: {drop: [ALL], add: [NET_ADMIN, NET_RAW]}
            {{- end }}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          livenessProbe:
            httpGet: {path: /livez, port: {{ $health }}}
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: {{ $health }}}
            periodSeconds: 2
          volumeMounts:
            {{- range $paths }}
            - name: {{ .name }}
              mountPath: {{ .at | default .path | quote }}
              {{- if .propagation }}
              mountPropagation: {{ .propagation }}
              {{- end }}
              {{- if .readOnly }}
              readOnly: true
              {{- end }}
            {{- end }}
      volumes:
        {{- range $paths }}
        - {name: {{ .name }}, hostPath: {path: {{ quote .path }}, type: {{ .type | default "DirectoryOrCreate" }}}}
        {{- end }}
