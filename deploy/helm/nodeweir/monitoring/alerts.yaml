groups:
  - name: nodeweir
    rules:
      - alert: NodeweirDown
        expr: up{job="nodeweir"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The rules on {{ $labels.instance }} still serve, but no longer follow the cluster"
      - alert: NodeweirAgentMissing
        expr: >-
          group by (node_name) (nodeweir_expected_agent{job="nodeweir"})
          unless on (node_name) nodeweir_agent_info{job="nodeweir"}
          unless on (node_name) label_replace(up{job="nodeweir"}, "node_name", "$1", "agent_node", "(.+)")
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "No agent reports from Node {{ $labels.node_name }}, so its new pods may not start"
      - alert: NodeweirAllAgentsMissing
        expr: absent(up{job="nodeweir"})
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Prometheus has no agent among its targets"
      - alert: NodeweirNodeUnreachable
        # A Node that is cut off also fails to reach the others, so its word alone does not count against them.
        expr: >-
          count by (peer, result) (nodeweir_peer_probe_failures{job="nodeweir"} >= 5) > 1
          or count by (peer, result) (
            nodeweir_peer_probe_failures{job="nodeweir"} >= 5
            unless on (agent_node) label_replace(
              count by (peer) (nodeweir_peer_probe_failures{job="nodeweir"}) > 1, "agent_node", "$1", "peer", "(.+)"))
        labels: {severity: critical}
        annotations:
          summary: "The pods' path to Node {{ $labels.peer }} is {{ $labels.result }} from {{ $value }} nodes; run kubectl nodeweir doctor"
      - alert: NodeweirFirewallBlocks
        expr: count without (traffic) (nodeweir_firewall_blocks{job="nodeweir"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "A firewall on {{ $labels.instance }} blocks the traffic of pods or Services; run kubectl nodeweir doctor"
      - alert: NodeweirConntrackNearlyFull
        expr: nodeweir_conntrack_entries{job="nodeweir"} / (nodeweir_conntrack_limit{job="nodeweir"} > 0) > 0.7
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The conntrack table of {{ $labels.instance }} is {{ $value | humanizePercentage }} full"
      - alert: NodeweirPodAddressesLow
        expr: nodeweir_pod_addresses_free{job="nodeweir"} / nodeweir_pod_addresses{job="nodeweir"} < 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has few {{ $labels.ip_family }} addresses left for pods"
      - alert: NodeweirPodsFailToStart
        expr: increase(nodeweir_cni_add_failures_total{job="nodeweir"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "New pods on {{ $labels.instance }} get no network; see their Events"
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
        expr: nodeweir_refused_objects{job="nodeweir", kind=~"NetworkPolicy|MultiNetworkPolicy"} > 0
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
      - alert: NodeweirAddressUnanswered
        # A node answers without its agent too, and then nothing reports which addresses it has.
        expr: >-
          group by (address) (nodeweir_load_balancer_address{job="nodeweir-controller"})
          unless on (address) nodeweir_floating_address_held{job="nodeweir"}
          unless on () nodeweir_floating_addresses{job="nodeweir", answerer="node-without-agent"} > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "No node answers for {{ $labels.address }}; run kubectl nodeweir doctor"
      - alert: NodeweirAddressAnsweredTwice
        expr: count by (address) (nodeweir_floating_address_held{job="nodeweir"}) > 1
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} nodes that cannot hear each other answer for {{ $labels.address }}"
      - alert: NodeweirServicePending
        expr: max(nodeweir_load_balancer_pending_services{job="nodeweir-controller"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} LoadBalancer Services lack the addresses that they ask for"
      - alert: NodeweirAddressPoolInvalid
        expr: max by (pool) (nodeweir_address_pool_ready{job="nodeweir-controller"}) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "AddressPool {{ $labels.pool }} gives out no addresses"
      - alert: NodeweirControllerMissing
        expr: >-
          group(nodeweir_floating_addresses{job="nodeweir"} > 0)
          unless on () nodeweir_controller_leading{job="nodeweir-controller"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "No controller works, so new LoadBalancer Services stay pending"
      - alert: NodeweirBgpSessionDown
        expr: nodeweir_bgp_session_up{job="nodeweir"} == 0
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no session with BGPPeer {{ $labels.peer }}; run kubectl nodeweir doctor"
      - alert: NodeweirBfdDown
        expr: nodeweir_bgp_bfd_up{job="nodeweir"} == 0 and nodeweir_bgp_session_up{job="nodeweir"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "BGPPeer {{ $labels.peer }} would be slow to notice the death of {{ $labels.instance }}"
      - alert: NodeweirEgressAddressUnserved
        expr: max by (job) (nodeweir_egress_addresses_unserved{job="nodeweir"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Some pods cannot leave the cluster; run kubectl get egressaddresses
      - alert: NodeweirEgressPortsLow
        expr: nodeweir_egress_ports_used{job="nodeweir"} > 50000
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "EgressAddress {{ $labels.name }} is running out of ports towards one destination"
