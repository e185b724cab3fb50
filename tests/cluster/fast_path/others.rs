//! What other programs on the node, and in the pods, see of cached flows. This depends on the kernel's version.

use nodeweir_lab::*;

use super::{ON, TRANSPORTS, cached_flow, count_stack, each_way, node, takes_the_stack, tunnelled_nodes};

/// cAdvisor reads these counters.
#[test]
fn a_pods_link_counts_what_the_pod_receives() {
    let cluster = Cluster::start();
    let node = node(&cluster, "a", &[]);
    let [client, web] = ["client", "web"].map(|name| node.pod(name));
    let received = || web.sh("ip -stats -json link show eth0 | jq .[0].stats64.rx.bytes").parse::<u64>().unwrap();
    for (family, protocol) in each_way() {
        let flow = cached_flow(&client, protocol, web.at(family, PORT), &web, &[&node]);
        let before = received();
        (0..200).for_each(|_| assert_eq!(flow.ask_with(400).label(), "web"));
        let counted = received() - before;
        assert!((200 * 400..200 * 600).contains(&counted), "{counted} bytes over {family} and {protocol:?}");
    }
}

#[test]
fn behind_a_bridge_with_netfilter_a_sidecar_gets_every_packet() {
    let cluster = Cluster::start();
    let mut node = cluster.idle_node("a", Subnet::Near);
    let [v4, v6] = Family::ALL.map(|family| node.address(family));
    let [via4, via6] = Family::ALL.map(|family| cluster.router.address(family));
    node.ip(&format!(
        "link add br0 up type bridge mcast_snooping 0 nf_call_iptables 1 nf_call_ip6tables 1
         address flush dev eth0
         link set eth0 master br0
         address add {v4}/24 dev br0
         address add {v6}/64 dev br0
         route replace default via {via4}
         route replace default via {via6}"
    ));
    // This fails unless the kernel has `br_netfilter`.
    node.sysctl("net/bridge/bridge-nf-call-iptables", 1);
    node.start(Proxy::Nodeweir, &[ON]);
    count_stack(&node);
    let outside = cluster.host("outside", Subnet::Near);
    let web = node.pod("web");
    // Only the redirection leads to the server.
    let mappings = [Tcp, Udp].map(|it| json!({"hostPort": 81, "containerPort": 81, "protocol": it.name()}));
    let meshed = node.pod_with("meshed", json!({"portMappings": mappings}));
    meshed.sh(&format!(
        "nft 'table inet mesh {{ chain inbound {{ type nat hook prerouting priority dstnat; meta l4proto {{ tcp, udp }} th dport 81 redirect to :{PORT}; }}; }}'"
    ));
    for (family, protocol) in each_way() {
        outside.reaches(protocol, node.at(family, 81), &["meshed"]);
        let flow = outside.flow(protocol, node.at(family, 81));
        (0..1000).for_each(|_| assert_eq!(flow.ask().label(), "meshed"));
        takes_the_stack(&flow, &meshed, &node);
        cached_flow(&web, protocol, meshed.at(family, 81), &meshed, &[&node]);
    }
    node.finds("fast-path", "ok", &["flows on br0 are not cached"]);
}

/// A tunnel's outer packet has the inner one's mark, and shows it to netfilter again.
#[test]
fn no_other_program_meets_the_mark() {
    let cluster = Cluster::start();
    let [a, b] = &tunnelled_nodes(&cluster, V4);
    let client = a.pod("client");
    let far = b.pod("far");
    // Another program's tunnel, which gets none of our programs.
    let aside = cluster.host("aside", Subnet::Near);
    for (host, peer, address) in [(&a.host, &aside, "198.51.100.1"), (&aside, &a.host, "198.51.100.2")] {
        host.ip(&format!(
            "link add other up type vxlan id 7 remote {} dstport 4790\naddress add {address}/24 dev other",
            peer.address(V4)
        ));
    }
    let _server = aside.serve(PORT);
    a.sh("nft 'table inet tally {
        chain saved { type filter hook postrouting priority 2000000000; meta mark & 0x1000 != 0 counter; ct mark set meta mark; }
    }'");
    let flows = TRANSPORTS.map(|protocol| {
        takes_the_stack(&client.flow(protocol, ([198, 51, 100, 2], PORT).into()), &aside, a);
        cached_flow(&client, protocol, far.at(V4, PORT), &far, &[a, b])
    });
    a.sh("nft 'table inet other { chain adding { type filter hook postrouting priority mangle; meta mark set meta mark | 0x10; }; }'");
    flows.iter().for_each(|flow| takes_the_stack(flow, &far, a));
    assert_eq!(a.counted("saved"), 0);
    let with_mark = |mark| a.sh(&format!("conntrack -L --mark {mark}/{mark}")).lines().count();
    assert!(with_mark("0x1000") == 0 && with_mark("0x10") >= 2);
}
