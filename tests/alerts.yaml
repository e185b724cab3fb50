# For `promtool test rules`. In each case node a has the fault, and node b has only something like it.
rule_files: [../deploy/helm/nodeweir/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - series: 'up{job="nodeweir", instance="a"}'
        values: 1 1 0x20
      - series: 'up{job="nodeweir", instance="b"}'
        values: 1 1 0 0 0 1x20
    alert_rule_test:
      - {alertname: NodeweirDown, eval_time: 6m}
      - alertname: NodeweirDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {job: nodeweir, instance: a, severity: warning}
            exp_annotations:
              summary: The rules on a still serve, but no longer follow the cluster

  - interval: 1m
    input_series:
      - series: 'nodeweir_expected_agent{job="nodeweir", instance="c", node_name="a"}'
        values: 1x30
      - series: 'nodeweir_agent_info{job="nodeweir", instance="a", node_name="a"}'
        values: 1 1 stale
      - series: 'nodeweir_expected_agent{job="nodeweir", instance="c", node_name="b"}'
        values: 1 1 1 1 stale
      - series: 'nodeweir_agent_info{job="nodeweir", instance="b", node_name="b"}'
        values: 1 1 stale
      # An agent that is a target, but does not name its Node, is down or not upgraded yet.
      - series: 'nodeweir_expected_agent{job="nodeweir", instance="c", node_name="d"}'
        values: 1x30
      - series: 'up{job="nodeweir", instance="d", agent_node="d"}'
        values: 1x30
    alert_rule_test:
      - {alertname: NodeweirAgentMissing, eval_time: 10m}
      - alertname: NodeweirAgentMissing
        eval_time: 13m
        exp_alerts:
          - exp_labels: {node_name: a, severity: warning}
            exp_annotations:
              summary: No agent reports from Node a, so its new pods may not start

  - interval: 1m
    input_series:
      - series: 'up{job="nodeweir", instance="a"}'
        values: 1 1 stale
      - series: 'up{job="other", instance="b"}'
        values: 1x30
    alert_rule_test:
      - {alertname: NodeweirAllAgentsMissing, eval_time: 10m}
      - alertname: NodeweirAllAgentsMissing
        eval_time: 13m
        exp_alerts:
          - exp_labels: {job: nodeweir, severity: critical}
            exp_annotations:
              summary: Prometheus has no agent among its targets

  - interval: 1m
    input_series:
      - series: 'nodeweir_peer_probe_failures{job="nodeweir", instance="c", peer="a", result="unreachable"}'
        values: 1+2x10
      - series: 'nodeweir_peer_probe_failures{job="nodeweir", instance="d", peer="a", result="unreachable"}'
        values: 1+2x10
      - series: 'nodeweir_peer_probe_failures{job="nodeweir", instance="c", peer="b", result="unreachable"}'
        values: 1 3 stale
      - series: 'nodeweir_peer_probe_failures{job="nodeweir", agent_node="a", peer="b", result="unreachable"}'
        values: 1+2x10
      - series: 'nodeweir_peer_probe_failures{job="nodeweir", agent_node="d", peer="c", result="too-narrow"}'
        values: 1+2x10
    alert_rule_test:
      - {alertname: NodeweirNodeUnreachable, eval_time: 1m}
      - alertname: NodeweirNodeUnreachable
        eval_time: 3m
        exp_alerts:
          - exp_labels: {peer: a, result: unreachable, severity: critical}
            exp_annotations:
              summary: The pods' path to Node a is unreachable from 2 nodes; run kubectl nodeweir doctor
          - exp_labels: {peer: c, result: too-narrow, severity: critical}
            exp_annotations:
              summary: The pods' path to Node c is too-narrow from 1 nodes; run kubectl nodeweir doctor

  - interval: 1m
    input_series:
      - series: 'nodeweir_firewall_blocks{job="nodeweir", instance="a", traffic="answers to pods"}'
        values: 0 1x10
      - series: 'nodeweir_firewall_blocks{job="nodeweir", instance="a", traffic="the tunnel"}'
        values: 0 1x10
      - series: 'nodeweir_firewall_blocks{job="nodeweir", instance="b", traffic="the tunnel"}'
        values: 0 1 0x10
    alert_rule_test:
      - {alertname: NodeweirFirewallBlocks, eval_time: 2m}
      - alertname: NodeweirFirewallBlocks
        eval_time: 4m
        exp_alerts:
          - exp_labels: {job: nodeweir, instance: a, severity: critical}
            exp_annotations:
              summary: A firewall on a blocks the traffic of pods or Services; run kubectl nodeweir doctor

  - interval: 1m
    input_series:
      - series: 'nodeweir_conntrack_entries{job="nodeweir", instance="a"}'
        values: 750x10
      - series: 'nodeweir_conntrack_limit{job="nodeweir", instance="a"}'
        values: 1000x10
      - series: 'nodeweir_conntrack_entries{job="nodeweir", instance="b"}'
        values: 750x10
      - series: 'nodeweir_conntrack_limit{job="nodeweir", instance="b"}'
        values: 0x10
    alert_rule_test:
      - {alertname: NodeweirConntrackNearlyFull, eval_time: 4m}
      - alertname: NodeweirConntrackNearlyFull
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: nodeweir, instance: a, severity: warning}
            exp_annotations:
              summary: The conntrack table of a is 75% full

  - interval: 1m
    input_series:
      - series: 'nodeweir_pod_addresses_free{job="nodeweir", instance="a", ip_family="IPv4"}'
        values: 5x20
      - series: 'nodeweir_pod_addresses{job="nodeweir", instance="a", ip_family="IPv4"}'
        values: 253x20
      - series: 'nodeweir_pod_addresses_free{job="nodeweir", instance="b", ip_family="IPv4"}'
        values: 140x20
      - series: 'nodeweir_pod_addresses{job="nodeweir", instance="b", ip_family="IPv4"}'
        values: 253x20
    alert_rule_test:
      - {alertname: NodeweirPodAddressesLow, eval_time: 9m}
      - alertname: NodeweirPodAddressesLow
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: nodeweir, instance: a, ip_family: IPv4, severity: warning}
            exp_annotations:
              summary: a has few IPv4 addresses left for pods

  - interval: 1m
    input_series:
      - series: 'nodeweir_cni_add_failures_total{job="nodeweir", instance="a"}'
        values: 0+1x20
      - series: 'nodeweir_cni_add_failures_total{job="nodeweir", instance="b"}'
        values: 0 3 6x20
    alert_rule_test:
      - {alertname: NodeweirPodsFailToStart, eval_time: 10m}
      - alertname: NodeweirPodsFailToStart
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: nodeweir, instance: a, severity: warning}
            exp_annotations:
              summary: New pods on a get no network; see their Events

  - interval: 1m
    input_series:
      - series: 'nodeweir_feature_ready{job="nodeweir", instance="a", feature="dns"}'
        values: 0x20
      - series: 'nodeweir_feature_ready{job="nodeweir", instance="b", feature="dns"}'
        values: 0x10 1x10
    alert_rule_test:
      - {alertname: NodeweirFeatureNotReady, eval_time: 14m}
      - alertname: NodeweirFeatureNotReady
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: nodeweir, instance: a, feature: dns, severity: warning}
            exp_annotations:
              summary: dns has a problem on a; run nodeweir status there

  - interval: 1m
    input_series:
      - series: 'nodeweir_source_stale_seconds{job="nodeweir", instance="a", source="pods"}'
        values: 0+50x10
      - series: 'nodeweir_source_stale_seconds{job="nodeweir", instance="b", source="pods"}'
        values: 0 50 0 50 0
    alert_rule_test:
      - {alertname: NodeweirApiDataStale, eval_time: 1m}
      - alertname: NodeweirApiDataStale
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: nodeweir, instance: a, severity: critical}
            exp_annotations:
              summary: a gets no data from the API server, so new Services and policies have no effect there; run nodeweir status

  - interval: 1m
    input_series:
      - series: 'kubeproxy_sync_proxy_rules_last_timestamp_seconds{job="nodeweir", instance="a", ip_family="IPv4"}'
        values: 0x10
      - series: 'kubeproxy_sync_proxy_rules_last_timestamp_seconds{job="nodeweir", instance="b", ip_family="IPv4"}'
        values: 0+60x10
    alert_rule_test:
      - {alertname: NodeweirServicesStale, eval_time: 4m}
      - alertname: NodeweirServicesStale
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: nodeweir, instance: a, ip_family: IPv4, severity: critical}
            exp_annotations:
              summary: a has not synced its Services for minutes

  - interval: 1m
    input_series:
      - series: 'nodeweir_service_refusals_total{job="nodeweir", instance="a"}'
        values: 0 0 0 1x20
      - series: 'nodeweir_service_refusals_total{job="nodeweir", instance="b"}'
        values: 3x20
    alert_rule_test:
      - {alertname: NodeweirServiceRefused, eval_time: 2m}
      - alertname: NodeweirServiceRefused
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: nodeweir, instance: a, severity: warning}
            exp_annotations:
              summary: A Service keeps old rules on a; see its Events

  - interval: 1m
    input_series:
      - series: 'nodeweir_refused_objects{job="nodeweir", instance="a", kind="NetworkPolicy"}'
        values: 0 0 1x5
      - series: 'nodeweir_refused_objects{job="nodeweir", instance="b", kind="NetworkPolicy"}'
        values: 0x7
      - series: 'nodeweir_refused_objects{job="nodeweir", instance="b", kind="Service"}'
        values: 0 0 1x5
    alert_rule_test:
      - {alertname: NodeweirPolicyRefused, eval_time: 1m}
      - alertname: NodeweirPolicyRefused
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: nodeweir, instance: a, kind: NetworkPolicy, severity: warning}
            exp_annotations:
              summary: A NetworkPolicy is past a limit on a, and allows nothing there; see its Events

  - interval: 1m
    input_series:
      - series: 'nodeweir_refused_objects{job="nodeweir", instance="a", kind="ClusterNetworkPolicy"}'
        values: 0 0 1x5
      - series: 'nodeweir_refused_objects{job="nodeweir", instance="b", kind="ClusterNetworkPolicy"}'
        values: 0x7
      - series: 'nodeweir_refused_objects{job="nodeweir", instance="b", kind="NetworkPolicy"}'
        values: 0 0 1x5
    alert_rule_test:
      - {alertname: NodeweirClusterPolicyRefused, eval_time: 1m}
      - alertname: NodeweirClusterPolicyRefused
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: nodeweir, instance: a, kind: ClusterNetworkPolicy, severity: critical}
            exp_annotations:
              summary: A ClusterNetworkPolicy is not in force as it is written on a; see its Events

  - interval: 1m
    input_series:
      - series: 'nodeweir_dns_forwarder_queries_total{job="nodeweir", instance="a", outcome="failed"}'
        values: 0+600x20
      - series: 'nodeweir_dns_forwarder_queries_total{job="nodeweir", instance="b", outcome="failed"}'
        values: 0+30x20
      - series: 'nodeweir_dns_forwarder_queries_total{job="nodeweir", instance="b", outcome="answered"}'
        values: 0+600x20
    alert_rule_test:
      - {alertname: NodeweirDnsForwarderFails, eval_time: 9m}
      - alertname: NodeweirDnsForwarderFails
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: nodeweir, instance: a, outcome: failed, severity: warning}
            exp_annotations:
              summary: Pods with domain names in their rules lose DNS queries on a

  - interval: 1m
    input_series:
      - series: 'nodeweir_forged_packets_total{job="nodeweir", instance="a", kind="source"}'
        values: 0+600x20
      - series: 'nodeweir_forged_packets_total{job="nodeweir", instance="b", kind="source"}'
        values: 0+30x20
    alert_rule_test:
      - {alertname: NodeweirForgedPackets, eval_time: 9m}
      - alertname: NodeweirForgedPackets
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: nodeweir, instance: a, kind: source, severity: info}
            exp_annotations:
              summary: a drops packets for a forged source

  - interval: 1m
    input_series:
      - series: 'nodeweir_encryption_peers{job="nodeweir", instance="a", state="clear"}'
        values: 1x40
      - series: 'nodeweir_encryption_peers{job="nodeweir", instance="b", state="clear"}'
        values: 1x20 0x20
      - series: 'nodeweir_encryption_peers{job="nodeweir", instance="b", state="encrypted"}'
        values: 2x40
    alert_rule_test:
      - {alertname: NodeweirEncryptionIncomplete, eval_time: 29m}
      - alertname: NodeweirEncryptionIncomplete
        eval_time: 35m
        exp_alerts:
          - exp_labels: {job: nodeweir, instance: a, state: clear, severity: warning}
            exp_annotations:
              summary: Pods' traffic from a to some Nodes is clear; run nodeweir status there

  - interval: 1m
    input_series:
      - series: 'nodeweir_wireguard_last_handshake_seconds{job="nodeweir", instance="a", peer="blocked"}'
        values: 0x20
      - series: 'nodeweir_wireguard_sent_bytes_total{job="nodeweir", instance="a", peer="blocked"}'
        values: 0+1776x20
      - series: 'nodeweir_wireguard_last_handshake_seconds{job="nodeweir", instance="a", peer="idle"}'
        values: 0x20
      - series: 'nodeweir_wireguard_sent_bytes_total{job="nodeweir", instance="a", peer="idle"}'
        values: 0 500 1000x18
      - series: 'nodeweir_wireguard_last_handshake_seconds{job="nodeweir", instance="a", peer="busy"}'
        values: 0+60x20
      - series: 'nodeweir_wireguard_sent_bytes_total{job="nodeweir", instance="a", peer="busy"}'
        values: 0+9000x20
    alert_rule_test:
      - {alertname: NodeweirWireGuardPeerSilent, eval_time: 9m}
      - alertname: NodeweirWireGuardPeerSilent
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: nodeweir, instance: a, peer: blocked, severity: warning}
            exp_annotations:
              summary: a gets no handshake from Node blocked

  - interval: 1m
    input_series:
      - series: 'nodeweir_table_repairs_total{job="nodeweir", instance="a", table="nodeweir"}'
        values: 0+1x20
      - series: 'nodeweir_table_repairs_total{job="nodeweir", instance="b", table="nodeweir"}'
        values: 0 1 2x18
    alert_rule_test:
      - {alertname: NodeweirTablesFoughtOver, eval_time: 3m}
      - alertname: NodeweirTablesFoughtOver
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: nodeweir, instance: a, table: nodeweir, severity: warning}
            exp_annotations:
              summary: Another program keeps changing table nodeweir on a

  - interval: 1m
    input_series:
      - series: 'nodeweir_dns_failovers_total{job="nodeweir", instance="a", cause="hung"}'
        values: 0+1x20
      - series: 'nodeweir_dns_failovers_total{job="nodeweir", instance="b", cause="hung"}'
        values: 0 1 2x18
    alert_rule_test:
      - {alertname: NodeweirDnsCacheUnstable, eval_time: 2m}
      - alertname: NodeweirDnsCacheUnstable
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: nodeweir, instance: a, cause: hung, severity: warning}
            exp_annotations:
              summary: The DNS cache on a keeps failing

  - interval: 1m
    input_series:
      - series: 'nodeweir_claim_dropped_packets_total{job="nodeweir", instance="a", namespace="shop", claim="nic"}'
        values: 0+600x20
      - series: 'nodeweir_claim_dropped_packets_total{job="nodeweir", instance="b", namespace="shop", claim="nic"}'
        values: 0+30x20
    alert_rule_test:
      - {alertname: NodeweirClaimForgesSources, eval_time: 9m}
      - alertname: NodeweirClaimForgesSources
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: nodeweir, instance: a, namespace: shop, claim: nic, severity: info}
            exp_annotations:
              summary: Claim shop/nic sends from addresses that it was not granted

  - interval: 1m
    input_series:
      - series: 'nodeweir_claim_ready{job="nodeweir", instance="a", namespace="shop", claim="cut"}'
        values: 1 0x20
      - series: 'nodeweir_claim_ready{job="nodeweir", instance="a", namespace="shop", claim="starting"}'
        values: 0 0 1x20
    alert_rule_test:
      - {alertname: NodeweirClaimNotReady, eval_time: 9m}
      - alertname: NodeweirClaimNotReady
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: nodeweir, instance: a, namespace: shop, claim: cut, severity: warning}
            exp_annotations:
              summary: The NIC of claim shop/cut does not work on a

  - interval: 1m
    input_series:
      - series: 'nodeweir_load_balancer_address{job="nodeweir-controller", address="192.0.2.1"}'
        values: 1x20
      - series: 'nodeweir_load_balancer_address{job="nodeweir-controller", address="192.0.2.2"}'
        values: 1x20
      - series: 'nodeweir_floating_address_held{job="nodeweir", instance="a", address="192.0.2.2"}'
        values: 1x20
      - series: 'nodeweir_floating_address_held{job="nodeweir", instance="b", address="192.0.2.2"}'
        values: _x10 1x10
      - series: 'nodeweir_floating_addresses{job="nodeweir", instance="a", answerer="node-without-agent"}'
        values: 1x6 0x13
      - series: 'nodeweir_controller_leading{job="nodeweir-controller"}'
        values: 1 1 0x18
    alert_rule_test:
      - {alertname: NodeweirAddressUnanswered, eval_time: 6m}
      - alertname: NodeweirAddressUnanswered
        eval_time: 15m
        exp_alerts:
          - exp_labels: {address: 192.0.2.1, severity: critical}
            exp_annotations:
              summary: No node answers for 192.0.2.1; run kubectl nodeweir doctor
      - {alertname: NodeweirAddressAnsweredTwice, eval_time: 11m}
      - alertname: NodeweirAddressAnsweredTwice
        eval_time: 15m
        exp_alerts:
          - exp_labels: {address: 192.0.2.2, severity: critical}
            exp_annotations:
              summary: 2 nodes that cannot hear each other answer for 192.0.2.2
      - {alertname: NodeweirControllerMissing, eval_time: 15m}

  - interval: 1m
    input_series:
      - series: 'nodeweir_floating_addresses{job="nodeweir", instance="a", answerer="this-node"}'
        values: 1x30
      - series: 'nodeweir_controller_leading{job="nodeweir-controller"}'
        values: 1x12 0x17
      - series: 'nodeweir_load_balancer_pending_services{job="nodeweir-controller"}'
        values: 0 2x29
      - series: 'nodeweir_address_pool_ready{job="nodeweir-controller", pool="bad"}'
        values: 1 0x29
      - series: 'nodeweir_address_pool_ready{job="nodeweir-controller", pool="good"}'
        values: 1x30
    alert_rule_test:
      - {alertname: NodeweirServicePending, eval_time: 9m}
      - alertname: NodeweirServicePending
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: 2 LoadBalancer Services lack the addresses that they ask for
      - alertname: NodeweirAddressPoolInvalid
        eval_time: 15m
        exp_alerts:
          - exp_labels: {pool: bad, severity: warning}
            exp_annotations:
              summary: AddressPool bad gives out no addresses
      - {alertname: NodeweirControllerMissing, eval_time: 15m}
      - alertname: NodeweirControllerMissing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: No controller works, so new LoadBalancer Services stay pending

  - interval: 1m
    input_series:
      - series: 'nodeweir_bgp_session_up{job="nodeweir", instance="a", peer="top"}'
        values: 1 0x29
      - series: 'nodeweir_bgp_bfd_up{job="nodeweir", instance="a", peer="top"}'
        values: 1 0x29
      - series: 'nodeweir_bgp_session_up{job="nodeweir", instance="b", peer="top"}'
        values: 1x30
      - series: 'nodeweir_bgp_bfd_up{job="nodeweir", instance="b", peer="top"}'
        values: 0x30
    alert_rule_test:
      - {alertname: NodeweirBgpSessionDown, eval_time: 2m}
      - alertname: NodeweirBgpSessionDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: nodeweir, instance: a, peer: top, severity: warning}
            exp_annotations:
              summary: a has no session with BGPPeer top; run kubectl nodeweir doctor
      - alertname: NodeweirBfdDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: nodeweir, instance: b, peer: top, severity: warning}
            exp_annotations:
              summary: BGPPeer top would be slow to notice the death of b

  - interval: 1m
    input_series:
      - series: 'nodeweir_egress_addresses_unserved{job="nodeweir", instance="a"}'
        values: 0 1 0 0 1x20
      - series: 'nodeweir_egress_addresses_unserved{job="nodeweir", instance="b"}'
        values: 0x24
      - series: 'nodeweir_egress_ports_used{job="nodeweir", instance="b", name="shop", address="192.0.2.7"}'
        values: 100x4 60000x20
    alert_rule_test:
      - {alertname: NodeweirEgressAddressUnserved, eval_time: 5m}
      - {alertname: NodeweirEgressPortsLow, eval_time: 5m}
      - alertname: NodeweirEgressAddressUnserved
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: nodeweir, severity: critical}
            exp_annotations:
              summary: Some pods cannot leave the cluster; run kubectl get egressaddresses
      - alertname: NodeweirEgressPortsLow
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: nodeweir, instance: b, name: shop, address: 192.0.2.7, severity: warning}
            exp_annotations:
              summary: EgressAddress shop is running out of ports towards one destination
