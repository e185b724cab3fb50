groups:
  - name: nodeweir
    rules:
      - alert: NodeweirDown
        expr: up{job="nodeweir"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The rules on {{ $labels.instance }} still serve, but no longer follow the cluster"
      - alert: NodeweirFeatureNotReady
        expr: nodeweir_feature_ready{job="nodeweir"} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.feature }} has a problem on {{ $labels.instance }}; run nodeweir status there"
      - alert: NodeweirApiDataStale
        expr: max without (source) (nodeweir_source_stale_seconds{job="nodeweir"}) > 60
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} gets no data from the API server, so new Services and policies have no effect there; run nodeweir status"
      - alert: NodeweirServicesStale
        expr: time() - kubeproxy_sync_proxy_rules_last_timestamp_seconds{job="nodeweir"} > 120
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has not synced its Services for minutes"
      - alert: NodeweirServiceRefused
        expr: increase(nodeweir_service_refusals_total{job="nodeweir"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A Service keeps old rules on {{ $labels.instance }}; see its Events"
      - alert: NodeweirPolicyRefused
        expr: nodeweir_refused_objects{job="nodeweir", kind="NetworkPolicy"} > 0
        labels: {severity: warning}
        annotations:
          summary: "A NetworkPolicy is past a limit on {{ $labels.instance }}, and allows nothing there; see its Events"
      - alert: NodeweirClusterPolicyRefused
        expr: nodeweir_refused_objects{job="nodeweir", kind="ClusterNetworkPolicy"} > 0
        labels: {severity: critical}
        annotations:
          summary: "A ClusterNetworkPolicy is not in force as it is written on {{ $labels.instance }}; see its Events"
      - alert: NodeweirDnsForwarderFails
        expr: rate(nodeweir_dns_forwarder_queries_total{job="nodeweir", outcome!="answered"}[5m]) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Pods with domain names in their rules lose DNS queries on {{ $labels.instance }}"
      - alert: NodeweirForgedPackets
        expr: rate(nodeweir_forged_packets_total{job="nodeweir"}[5m]) > 1
        for: 10m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} drops packets for a forged {{ $labels.kind }}"
      - alert: NodeweirEncryptionIncomplete
        expr: nodeweir_encryption_peers{job="nodeweir", state!="encrypted"} > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Pods' traffic from {{ $labels.instance }} to some Nodes is {{ $labels.state }}; run nodeweir status there"
      - alert: NodeweirWireGuardPeerSilent
        expr: >-
          time() - nodeweir_wireguard_last_handshake_seconds{job="nodeweir"} > 300
          and rate(nodeweir_wireguard_sent_bytes_total{job="nodeweir"}[3m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} gets no handshake from Node {{ $labels.peer }}"
      - alert: NodeweirTablesFoughtOver
        expr: increase(nodeweir_table_repairs_total{job="nodeweir"}[15m]) > 5
        labels: {severity: warning}
        annotations:
          summary: "Another program keeps changing table {{ $labels.table }} on {{ $labels.instance }}"
      - alert: NodeweirDnsCacheUnstable
        expr: increase(nodeweir_dns_failovers_total{job="nodeweir"}[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "The DNS cache on {{ $labels.instance }} keeps failing"
      - alert: NodeweirClaimForgesSources
        expr: rate(nodeweir_claim_dropped_packets_total{job="nodeweir"}[5m]) > 1
        for: 10m
        labels: {severity: info}
        annotations:
          summary: "Claim {{ $labels.namespace }}/{{ $labels.claim }} sends from addresses that it was not granted"
      - alert: NodeweirClaimNotReady
        expr: nodeweir_claim_ready{job="nodeweir"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The NIC of claim {{ $labels.namespace }}/{{ $labels.claim }} does not work on {{ $labels.instance }}"
