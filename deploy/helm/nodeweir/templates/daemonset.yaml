{{- if not .Values.cleanup }}
{{- $paths := (include "nodeweir.paths" . | fromYaml).paths }}
{{- $kubeletPaths := (include "nodeweir.kubeletPaths" . | fromYaml).paths | default list }}
{{- $balancesLoad := include "nodeweir.balancesLoad" . }}
{{- $hasEgressAddresses := include "nodeweir.hasEgressAddresses" . }}
{{- $hasEdge := or $balancesLoad $hasEgressAddresses }}
{{- $speaksBgp := include "nodeweir.speaksBgp" . }}
{{- $privileged := or $balancesLoad .Values.podNetwork.enabled .Values.networkPolicy.enabled .Values.dns.enabled .Values.dra.enabled }}
{{- $needsSysctls := and .Values.services.enabled (not $privileged) }}
{{- $health := ternary 10256 10276 .Values.services.enabled }}
{{- $metrics := ternary 10249 10269 .Values.services.enabled }}
{{- $exposesMetrics := or (.Values.metrics).enabled .Values.monitoring.enabled }}
{{- $encrypts := eq (toString .Values.podNetwork.encryption) "wireguard" }}
{{- if and $encrypts (not .Values.podNetwork.enabled) }}
{{- fail "podNetwork.encryption needs podNetwork.enabled" }}
{{- end }}
{{- if hasKey (.Values.podLabels | default dict) "app.kubernetes.io/name" }}
{{- fail "podLabels cannot set app.kubernetes.io/name, which the DaemonSet selects its pods by" }}
{{- end }}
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
    {{- if eq ((.Values.updateStrategy).type | default "") "OnDelete" }}
    type: OnDelete
    {{- else }}
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ ((.Values.updateStrategy).rollingUpdate).maxUnavailable | default "10%" }}}
    {{- end }}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nodeweir
        {{- with .Values.podLabels }}
        {{- include "nodeweir.strings" . | trim | nindent 8 }}
        {{- end }}
      {{- $annotations := merge (dict "kubectl.kubernetes.io/default-container" "agent") (.Values.podAnnotations | default dict) }}
      annotations: {{- include "nodeweir.strings" $annotations | trim | nindent 8 }}
    spec:
      serviceAccountName: {{ include "nodeweir.fullname" . | quote }}
      {{- include "nodeweir.placement" . | nindent 6 }}
      {{- if or $kubeletPaths $needsSysctls }}
      initContainers:
      {{- end }}
        {{- with $kubeletPaths }}
        # These folders hold secrets, so the agent gets only the address from them.
        - name: find-api-server
          {{- include "nodeweir.image" $ | nindent 10 }}
          args:
            - find-api-server
            {{- range . }}
            - {{ quote .at }}
            {{- end }}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            # The kubeconfig may belong to another user, and SELinux hides it from an ordinary container.
            capabilities: {drop: [ALL], add: [DAC_OVERRIDE]}
            seLinuxOptions: {type: spc_t}
          resources: {{- toYaml $.Values.resources | nindent 12 }}
          volumeMounts:
            - {name: api-server, mountPath: /run/api-server}
            {{- include "nodeweir.mounts" . | trim | nindent 12 }}
        {{- end }}
        {{- if $needsSysctls }}
        - name: sysctls
          {{- include "nodeweir.image" . | nindent 10 }}
          args: {{ concat (list "agent" "--init-only") .Values.extraArgs | toJson }}
          {{- include "nodeweir.env" . | nindent 10 }}
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          {{- with .Values.extraVolumeMounts }}
          volumeMounts: {{- toYaml . | nindent 12 }}
          {{- end }}
        {{- end }}
      containers:
        - name: agent
          {{- include "nodeweir.image" . | nindent 10 }}
          args:
            - agent
            - --hostname-override=$(NODE_NAME)
            {{- with .Values }}
            {{- with .clusterCidrs }}
            - {{ printf "--cluster-cidr=%s" (join "," .) | quote }}
            {{- end }}
            {{- if not .services.enabled }}
            - --services=false
            {{- else if .services.ipvsScheduler }}
            - --proxy-mode=ipvs
            - --ipvs-scheduler={{ .services.ipvsScheduler }}
            {{- end }}
            {{- if $balancesLoad }}
            - --load-balancer
            {{- end }}
            {{- if $hasEgressAddresses }}
            - --egress-addresses
            {{- end }}
            {{- if and $hasEdge (ne ((.loadBalancer).grace | default "5m") "5m") }}
            - --floating-address-grace={{ .loadBalancer.grace }}
            {{- end }}
            {{- if ne $speaksBgp $hasEdge }}
            - --bgp={{ eq $speaksBgp "yes" }}
            {{- end }}
            {{- if and $speaksBgp (ne ((.bgp).restartTime | default "2m") "2m") }}
            - --bgp-restart-time={{ .bgp.restartTime }}
            {{- end }}
            {{- if and $speaksBgp (ne $.Release.Namespace "kube-system") }}
            - --bgp-secret-namespace={{ $.Release.Namespace }}
            {{- end }}
            {{- if .podNetwork.enabled }}
            - --pod-network
            {{- if ne (toString .podNetwork.fastPath) "false" }}
            - --fast-path
            {{- end }}
            {{- if ne (.podNetwork.underlay | default "auto") "auto" }}
            - --underlay={{ .podNetwork.underlay }}
            {{- end }}
            {{- with .podNetwork.mtu }}
            - --pod-mtu={{ int . }}
            {{- end }}
            {{- if eq (toString .podNetwork.masqueradePorts) "keep" }}
            - --masquerade-ports=keep
            {{- end }}
            {{- if ne (.podNetwork.probePeriod | default "30s") "30s" }}
            - --probe-period={{ .podNetwork.probePeriod }}
            {{- end }}
            {{- if $encrypts }}
            - --encryption=wireguard
            {{- if ne (int (.podNetwork.wireguardPort | default 51820)) 51820 }}
            - --wireguard-port={{ int .podNetwork.wireguardPort }}
            {{- end }}
            {{- end }}
            {{- end }}
            {{- if .networkPolicy.enabled }}
            - --network-policy
            {{- if eq (toString .networkPolicy.allowAudit) "true" }}
            - --allow-network-policy-audit
            {{- end }}
            {{- if ne (.networkPolicy.domainNameGrace | default "30s") "30s" }}
            - --domain-name-grace={{ .networkPolicy.domainNameGrace }}
            {{- end }}
            {{- end }}
            {{- if .dns.enabled }}
            - {{ printf "--node-local-dns=%s" (join "," .dns.addresses) | quote }}
            {{- end }}
            {{- if .dra.enabled }}
            - --dra
            - {{ printf "--kubelet-dir=%s" .dra.kubeletDir | quote }}
            {{- with .dra.cdiDir }}
            - {{ printf "--cdi-dir=%s" . | quote }}
            {{- end }}
            {{- if include "nodeweir.hasNicPolicy" $ }}
            - --dra-policy
            {{- end }}
            {{- if .dra.uplink }}
            - --dra-uplink
            {{- end }}
            {{- if .dra.cniPlugin }}
            - --dra-cni-plugin
            {{- end }}
            {{- end }}
            {{- if eq (toString .lockTables) "false" }}
            - --lock-tables=false
            {{- end }}
            {{- if eq (toString .openFirewall) "false" }}
            - --open-firewall=false
            {{- end }}
            {{- if eq (toString .flowLog) "true" }}
            - --flow-log
            {{- end }}
            {{- with get (dict "debug" 4 "trace" 6) (toString .logLevel) | default .logLevel | int }}
            - --v={{ . }}
            {{- end }}
            {{- if .apiServer.url }}
            - {{ printf "--master=%s" .apiServer.url | quote }}
            {{- end }}
            {{- if $exposesMetrics }}
            - --metrics-bind-address=0.0.0.0:{{ $metrics }}
            {{- end }}
            {{- range .extraArgs }}
            - {{ quote . }}
            {{- end }}
            {{- end }}
          {{- include "nodeweir.env" . | nindent 10 }}
          {{- if $exposesMetrics }}
          ports:
            - {name: metrics, containerPort: {{ $metrics }}}
          {{- end }}
          securityContext:
            readOnlyRootFilesystem: true
            {{- if $privileged }}
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: false
            # NET_RAW is for legacy iptables.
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
            {{- include "nodeweir.mounts" $paths | trim | nindent 12 }}
            {{- if $kubeletPaths }}
            - {name: api-server, mountPath: /run/api-server, readOnly: true}
            {{- /* A flag such as --kubeconfig may name a file in the kubelet's folders. */}}
            {{- if contains "/host/" (toJson .Values.extraArgs) }}
            {{- include "nodeweir.mounts" $kubeletPaths | trim | nindent 12 }}
            {{- end }}
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        {{- include "nodeweir.volumes" (concat $paths $kubeletPaths) | trim | nindent 8 }}
        {{- if $kubeletPaths }}
        - {name: api-server, emptyDir: {}}
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
