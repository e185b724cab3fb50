//! From another CNI to nodeweir, node by node. The lab builds the links, routes and rules that each plugin's agent
//! would, and the reference plugins add the pods.

use nodeweir_lab::*;

use crate::pod_network::{all_connect, pods};

/// Nodes with only an IPv4 range. `c` is behind a router.
fn three_nodes(cluster: &Cluster) -> [Node; 3] {
    [("a", Subnet::Near), ("b", Subnet::Near), ("c", Subnet::Far)].map(|(name, subnet)| {
        let mut node = cluster.idle_node(name, subnet);
        node.ranges.truncate(1);
        cluster.api.delete(&Api::path(&node.object()));
        cluster.api.apply(&node.object());
        node
    })
}

/// Another plugin's VXLAN network. Node number `n` has the range `{network}.n.0/24`, and its link the first address.
struct Overlay {
    link: &'static str,
    settings: &'static str,
    network: &'static str,
    route_protocol: &'static str,
}

impl Overlay {
    fn create(&self, nodes: &[Node]) {
        let Self { link, settings, network, .. } = self;
        for (node, number) in nodes.iter().zip(1..) {
            node.sysctl("net/ipv4/ip_forward", 1);
            node.ip(&format!(
                "link add {link} address 02:00:00:00:01:0{number} mtu 1450 up type vxlan {settings} local {} nolearning
                 address add {network}.{number}.0/32 dev {link}",
                node.address(V4)
            ));
        }
        nodes.iter().for_each(|node| self.write_routes(node, nodes));
    }

    /// What the plugin's agent does each time that it starts.
    fn write_routes(&self, node: &Node, nodes: &[Node]) {
        let Self { link, network, route_protocol, .. } = self;
        for (peer, number) in nodes.iter().zip(1..).filter(|(peer, _)| peer.name != node.name) {
            let gateway = format!("{network}.{number}.0");
            let mac = format!("02:00:00:00:01:0{number}");
            node.sh(&format!(
                "ip neighbour replace {gateway} lladdr {mac} dev {link}
                 bridge fdb replace {mac} dev {link} dst {}
                 ip route replace {gateway}/24 via {gateway} dev {link} onlink proto {route_protocol}",
                peer.address(V4)
            ));
        }
    }

    /// A pod of a reference plugin, on the node with this number.
    fn pod(&self, node: &Node, number: usize, plugin: &str) -> Pod {
        let ipam = json!({
            "type": "host-local", "subnet": format!("{}.{number}.0/24", self.network),
            "routes": [{"dst": "0.0.0.0/0"}], "dataDir": node.folder("host-local"),
        });
        let settings = json!({"bridge": "cni0", "isGateway": true, "mtu": 1450, "ipam": ipam});
        node.attach(&format!("old-{}", node.name), |host| Call::new(node, host, json!({})).reference(plugin, settings))
    }
}

fn set_network_unavailable(cluster: &Cluster, node: &Node, reason: &str) {
    let unavailable = json!({"type": "NetworkUnavailable", "status": "True", "reason": reason});
    let conditions = json!([{"type": "Ready", "status": "True"}, unavailable]);
    cluster.api.patch(&(Api::path(&node.object()) + "/status"), json!({"status": {"conditions": conditions}}));
}

/// The values of NetworkUnavailable and Ready.
fn conditions(cluster: &Cluster, node: &Node) -> [Value; 2] {
    let all = cluster.api.get(&Api::path(&node.object()))["status"]["conditions"].take();
    let value = |kind| all.as_array().unwrap().iter().find(|it| it["type"] == kind).unwrap()["status"].clone();
    ["NetworkUnavailable", "Ready"].map(value)
}

#[track_caller]
fn names_leftovers(node: &Node, result: &str, things: &[&str]) {
    let finding = node.finding("cni-leftovers");
    let detail = finding["detail"].as_str().unwrap();
    assert!(finding["result"] == result && things.iter().all(|thing| detail.contains(thing)), "{finding}");
}

#[test]
fn from_flannel_pods_of_moved_and_unmoved_nodes_talk_throughout() {
    let flannel =
        Overlay { link: "flannel.1", settings: "id 1 dstport 8472", network: "10.244", route_protocol: "boot" };
    let cluster = Cluster::start();
    let mut nodes = three_nodes(&cluster);
    flannel.create(&nodes);
    for (node, iptables) in nodes.iter().zip(["iptables-nft", "iptables-legacy", "iptables-nft"]) {
        node.sh(&format!(
            "nat() {{ {iptables} -t nat \"$@\"; }}
             nat -N FLANNEL-POSTRTG; nat -A POSTROUTING -j FLANNEL-POSTRTG
             nat -A FLANNEL-POSTRTG -d {} -j RETURN
             nat -A FLANNEL-POSTRTG -s 10.244.0.0/16 ! -d 10.244.0.0/16 -j MASQUERADE
             nat -A FLANNEL-POSTRTG ! -s 10.244.0.0/16 -d 10.244.0.0/16 -j MASQUERADE",
            node.ranges[0]
        ));
    }
    let mut pods: Vec<_> = nodes.iter().zip(1..).map(|(node, number)| flannel.pod(node, number, "bridge")).collect();
    all_connect(&Vec::from_iter(&pods));

    for (moving, backend) in ["iptables-nft", "iptables-legacy", "iptables-nft"].into_iter().enumerate() {
        let node = &mut nodes[moving];
        set_network_unavailable(&cluster, node, "NoRouteCreated");
        node.start(Proxy::Nodeweir, &[]);
        eventually_eq(|| conditions(&cluster, node), ["False", "True"]);
        names_leftovers(node, "fault", &["pods on cni0", "link flannel.1", "link cni0", backend]);
        pods.remove(moving).remove();
        node.ip("link delete cni0");
        names_leftovers(node, "warning", &["link flannel.1"]);
        pods.insert(moving, node.pod(&format!("new-{}", node.name)));
        all_connect(&Vec::from_iter(&pods));

        // After a reboot the agent may write its routes before flannel does.
        nodes[moving].ip("route flush dev flannel.1");
        eventually_eq(|| nodes[moving].ip("route show proto 119").lines().count(), nodes.len());
        nodes.iter().for_each(|node| flannel.write_routes(node, &nodes));
        for (node, moved) in nodes[..=moving].iter().flat_map(|node| nodes[..=moving].iter().map(move |it| (node, it)))
        {
            eventually("the route is ours again", || {
                node.ip("route show proto 119").contains(&moved.ranges[0].to_string())
            });
        }
        all_connect(&Vec::from_iter(&pods));
        let spec = json!({"spec": {"type": "NodePort", "ipFamilyPolicy": "SingleStack"}});
        let service = cluster.service(&format!("web-{moving}"), spec, &[&pods[2]]);
        pods[0].reaches(Tcp, service.cluster_ip(V4), &[&pods[2].name]);
        cluster.router.reaches(Tcp, service.node_port(&nodes[0], V4), &[&pods[2].name]);
        for (node, pod) in nodes.iter().flat_map(|node| pods.iter().map(move |pod| (node, pod))) {
            node.reaches(Tcp, pod.at(V4, PORT), &[&pod.name]);
        }
    }

    nodes.iter().for_each(|node| drop(node.ip("link delete flannel.1")));
    all_connect(&Vec::from_iter(&pods));
    nodes[0].sh("nft delete table ip nat; nft 'add table ip flannel-ipv4; add chain ip flannel-ipv4 postrtg'");
    names_leftovers(&nodes[0], "warning", &["nftables table flannel-ipv4"]);
    // A container runtime's bridge is none of flannel's.
    nodes[0].sh("nft delete table ip flannel-ipv4; ip link add cni0 type bridge; ip address add 10.85.0.1/16 dev cni0");
    names_leftovers(&nodes[0], "ok", &[]);
}

#[test]
fn from_calico_old_and_new_pods_talk_through_masquerading() {
    let calico =
        Overlay { link: "vxlan.calico", settings: "id 4096 dstport 4789", network: "172.16", route_protocol: "80" };
    let cluster = Cluster::start();
    let mut nodes = three_nodes(&cluster);
    calico.create(&nodes);
    let old: Vec<_> = nodes.iter().zip(1..).map(|(node, number)| calico.pod(node, number, "ptp")).collect();
    for node in &nodes {
        node.sh("ip link set $(ip -oneline link | grep -o 'veth[0-9a-f]*') name cali0123456789a
                 iptables -t nat -N cali-nat-outgoing; iptables -t nat -A POSTROUTING -j cali-nat-outgoing
                 iptables -t nat -A cali-nat-outgoing -s 172.16.0.0/16 ! -d 172.16.0.0/16 -j MASQUERADE");
    }
    nodes.iter_mut().for_each(|node| node.start(Proxy::Nodeweir, &[]));
    let new = pods(&nodes);
    all_connect(&Vec::from_iter(&old));
    all_connect(&new.each_ref());
    for (old, new) in old.iter().flat_map(|old| new.iter().map(move |new| (old, new))) {
        old.reaches(Tcp, new.at(V4, PORT), &[&new.name]);
        new.reaches(Tcp, old.at(V4, PORT), &[&old.name]);
    }
    let things = ["link vxlan.calico", "cali* (1)", "protocol 80 (2)", "chains cali-* in iptables-nft table nat"];
    names_leftovers(&nodes[0], "warning", &things);

    // Calico sets the condition when its agent stops.
    set_network_unavailable(&cluster, &nodes[0], "CalicoIsDown");
    eventually_eq(|| conditions(&cluster, &nodes[0]), ["False", "True"]);

    // With direct routes only the cloud can make its own route. The new annotation shows that the agent has written.
    nodes[0].agent = None;
    set_network_unavailable(&cluster, &nodes[0], "NoRouteCreated");
    cluster.api.patch("/api/v1/nodes/a", json!({"metadata": {"annotations": null}}));
    nodes[0].start(Proxy::Nodeweir, &["--underlay=direct"]);
    eventually("it publishes", || cluster.api.get("/api/v1/nodes/a")["metadata"]["annotations"].is_object());
    assert_eq!(conditions(&cluster, &nodes[0]), ["True", "True"]);
}

#[test]
fn doctor_names_what_cilium_has_left() {
    let cluster = Cluster::start();
    let node = cluster.node("a", Proxy::Nodeweir);
    node.ip("link add lxcbr0 type bridge");
    node.finds("cni-leftovers", "ok", &[]);
    node.ip("link add cilium_host type veth peer name cilium_net\nlink add lxc_health type veth peer name health");
    node.sh("iptables -t nat -N CILIUM_POST_nat");
    node.finds("cni-leftovers", "warning", &["Cilium has left", "link cilium_host", "chains CILIUM_*", "lxc* (1)"]);
}
