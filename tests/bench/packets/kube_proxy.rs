//! What nodeweir replaces: kube-proxy in nftables mode, on nodes whose pod network is made with `ip`.

use nodeweir_lab::*;

use crate::chart;

/// Leaves room for the tunnel's headers over IPv6.
const TUNNEL_MTU: u32 = 1430;

pub fn routed_nodes(cluster: &Cluster) -> [Node; 2] {
    let [a, b] = ["routed-a", "routed-b"].map(|name| node(cluster, name));
    for (from, to) in [(&a, &b), (&b, &a)] {
        for family in Family::ALL {
            from.ip(&format!("route add {} via {}", to.ranges[family as usize], to.address(family)));
        }
    }
    [a, b]
}

pub fn tunnelled_nodes(cluster: &Cluster) -> [Node; 2] {
    let [a, b] = ["tunnelled-a", "tunnelled-b"].map(|name| node(cluster, name));
    let [mac_a, mac_b] = ["02:00:00:00:01:0a", "02:00:00:00:01:0b"];
    for family in Family::ALL {
        add_tunnel(family, (&a, mac_a), (&b, mac_b));
        add_tunnel(family, (&b, mac_b), (&a, mac_a));
    }
    [a, b]
}

/// As flannel's: a link for each family that learns nothing, with the first address of the node's range.
fn add_tunnel(family: Family, (node, mac): (&Node, &str), (peer, peer_mac): (&Node, &str)) {
    let link = format!("vxlan-{}", family.name().to_lowercase());
    let local = node.address(family);
    let own_end = node.ranges[family as usize].network();
    let peer_range = peer.ranges[family as usize];
    let peer_end = peer_range.network();
    node.ip(&format!(
        "link add {link} address {mac} up type vxlan id 1 local {local} dev eth0 dstport 8472 nolearning
         address add {own_end} dev {link}
         neighbour add {peer_end} lladdr {peer_mac} dev {link} nud permanent
         route add {peer_range} via {peer_end} dev {link} onlink"
    ));
    node.sh(&format!("bridge fdb add {peer_mac} dev {link} dst {}", peer.address(family)));
}

pub fn tunnelled_pod(node: &Node, name: &str) -> Pod {
    let pod = node.foreign_pod(name);
    pod.ip(&format!("link set eth0 mtu {TUNNEL_MTU}"));
    pod
}

/// A node of its own, so that the rule slows none of kube-proxy's other paths.
pub fn masquerading_node(cluster: &Cluster) -> Node {
    let node = node(cluster, "masquerading");
    for (kind, range) in ["ip", "ip6"].into_iter().zip(&node.ranges) {
        let rules = format!(
            "add table {kind} pods
             add chain {kind} pods outbound {{ type nat hook postrouting priority srcnat; }}
             add rule {kind} pods outbound {kind} saddr {range} {kind} daddr != {range} masquerade fully-random"
        );
        // The node's own nft, since an older one can crash on what kube-proxy has written.
        run(node.command("nft").arg(rules));
    }
    node
}

fn node(cluster: &Cluster, name: &str) -> Node {
    let mut node = chart::idle_node(cluster, name);
    node.use_fast_tools();
    node.start_kube_proxy(&["--proxy-mode=nftables"]);
    node
}
