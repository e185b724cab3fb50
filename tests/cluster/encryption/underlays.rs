//! WireGuard on the networks that the other tests lack.

use std::net::{IpAddr, SocketAddr};

use nodeweir_lab::*;

use super::wire::{Chatter, Connections, Path, Wire};
use super::{ON, kubeadm_cluster, says_encrypted, sees};

/// Switches two nodes, the second of which has `address`. Returns them, still encrypting.
fn encrypts(cluster: &Cluster, mut nodes: [Node; 2], address: IpAddr, flags: &[&str]) -> [Node; 2] {
    nodes.iter_mut().for_each(|node| node.start(Proxy::Nodeweir, flags));
    let [a, b] = &nodes;
    let client = a.pod("secret-client");
    let server = b.pod("secret-server");
    let _host = b.serve(PORT);
    let spec = json!({"spec": {"type": "NodePort"}});
    let node_port = cluster.service("server", spec, &[&server]).node_port(b, Family::of(address)).port();
    let to_node =
        |name: &str, port| Path { name: name.into(), client: client.clone(), to: SocketAddr::new(address, port) };
    let paths = [
        Path::both("pod to pod", &client, |family| server.at(family, PORT)),
        Path::both("node to pod", a, |family| server.at(family, PORT)),
        [to_node("pod to node", PORT), to_node("pod to NodePort", node_port)],
    ]
    .concat();
    let wire = Wire::tap(cluster, &cluster.host("outside", Subnet::Near));
    let older = Connections::open(&paths);
    let chatter = Chatter::start(&paths);
    wire.shows(&paths);

    nodes.iter_mut().for_each(|node| node.start(Proxy::Nodeweir, &[flags, &[ON]].concat()));
    let [a, b] = &nodes;
    [(a, b), (b, a)].into_iter().for_each(|(node, other)| sees(node, other, "encrypted"));
    older.all_answer(0);
    chatter.is_answered();
    wire.look();
    [&older, &Connections::open(&paths)].into_iter().for_each(|connections| connections.all_answer(20_000));
    chatter.is_answered();
    wire.shows_nothing();
    assert!(!a.ip("link show").contains("nodeweir-vx"));
    nodes
}

#[test]
#[ignore = "needs a kernel with WireGuard; `make test-matrix` runs it"]
fn ipv6_carries_both_families_where_vxlan_is_forced() {
    let cluster = kubeadm_cluster();
    let nodes = ["secret-a", "secret-b"].map(|name| cluster.idle_node(name, Subnet::Near));
    nodes.iter().for_each(|node| cluster.set_address(node, "InternalIP", node.address(V6)));
    let address = nodes[1].address(V6);
    // The Node sees pods' own addresses.
    let flags = ["--underlay=vxlan", "--masquerade-exclude=fd00:10::/64", "--nodeport-addresses=all"];
    let [a, _b] = encrypts(&cluster, nodes, address, &flags);
    assert!(a.pod("fresh").ip("link show eth0").contains("mtu 1420 "));
}

#[test]
#[ignore = "needs a kernel with WireGuard; `make test-matrix` runs it"]
fn nodes_may_be_behind_nat() {
    let cluster = kubeadm_cluster();
    let nodes = [("secret-a", Subnet::Near), ("secret-b", Subnet::Far)].map(|it| cluster.idle_node(it.0, it.1));
    let public = [1, 2].map(|host| IpAddr::from([192, 168, 30, host]));
    nodes.iter().zip(public).for_each(|(node, public)| cluster.put_behind_nat(node, public));
    encrypts(&cluster, nodes, public[1], &["--nodeport-addresses=all"]);
}

#[test]
#[ignore = "needs a kernel with WireGuard; `make test-matrix` runs it"]
fn a_node_may_move_behind_nat_while_it_encrypts() {
    let cluster = kubeadm_cluster();
    let mut nodes = [("secret-a", Subnet::Near), ("secret-b", Subnet::Far)].map(|it| cluster.idle_node(it.0, it.1));
    nodes.iter_mut().for_each(|node| node.start(Proxy::Nodeweir, &[ON]));
    let [a, b] = &nodes;
    [(a, b), (b, a)].into_iter().for_each(|(node, other)| sees(node, other, "encrypted"));
    let client = a.pod("secret-client");
    let server = b.pod("secret-server");
    let _host = b.serve(PORT);
    let wire = Wire::tap(&cluster, &cluster.host("outside", Subnet::Near));
    let between_pods =
        Chatter::start(&[Path { name: "pod to pod".into(), client: client.clone(), to: server.at(V4, PORT) }]);
    between_pods.is_answered();

    let to = SocketAddr::from(([192, 168, 30, 2], PORT));
    cluster.put_behind_nat(b, to.ip());
    // Until the agent knows the address, it is a stranger's.
    let question = format!("explain {to} --from {}", client.address(V4));
    eventually("a encrypts to the new address", || says_encrypted(&a.run(&question).unwrap()));
    Connections::open(&[Path { name: "pod to node".into(), client: client.clone(), to }]).all_answer(20_000);
    between_pods.is_answered();
    wire.shows_nothing();
}

#[test]
#[ignore = "needs a kernel with WireGuard; `make test-matrix` runs it"]
fn a_vpn_of_1280_bytes_with_wg_quicks_mark_carries_the_nodes() {
    let cluster = kubeadm_cluster();
    let mut nodes = ["secret-a", "secret-b"].map(|name| cluster.idle_node(name, Subnet::Near));
    let in_vpn = |number: usize| IpAddr::from([100, 64, 0, number as u8 + 1]);
    let keys = nodes
        .each_ref()
        .map(|node| node.sh(&format!("umask 077; wg genkey | tee /run/lab/{}.key | wg pubkey", node.name)));
    for (own, other) in [(0, 1), (1, 0)] {
        // As wg-quick leaves it, with the last release's rule beside it.
        nodes[own].sh(&format!(
            "ip link add vpn mtu 1280 type wireguard
             wg set vpn private-key /run/lab/{}.key listen-port 51000 fwmark 51820 peer {} endpoint {} allowed-ips 0.0.0.0/0
             ip address add {}/24 dev vpn; ip link set vpn up
             sysctl -q net.ipv4.conf.all.src_valid_mark=1
             ip rule add fwmark 0x800/0x800 table 28280 priority 119
             nft 'table ip wg-quick-vpn {{
               chain premangle {{ type filter hook prerouting priority -150; meta l4proto udp meta mark set ct mark; }}
               chain postmangle {{ type filter hook postrouting priority -150; meta l4proto udp mark 51820 ct mark set mark; }}
             }}'",
            nodes[own].name,
            keys[other],
            nodes[other].at(V4, 51000),
            in_vpn(own),
        ));
        cluster.set_address(&nodes[own], "InternalIP", in_vpn(own));
    }
    nodes.iter_mut().for_each(|node| node.start(Proxy::Nodeweir, &[ON, "--nodeport-addresses=all"]));
    let [a, b] = &nodes;
    [(a, b), (b, a)].into_iter().for_each(|(node, other)| sees(node, other, "encrypted"));
    let pods @ [client, server] = &[a.pod("secret-client"), b.pod("secret-server")];
    let _host = b.serve(PORT);
    a.reaches(Tcp, SocketAddr::new(in_vpn(1), PORT), &[&b.name]);
    crate::pod_network::all_connect(&pods.each_ref());
    let service = cluster.service("server", json!({"spec": {"type": "NodePort"}}), &[server]);
    let node_port = SocketAddr::new(in_vpn(1), service.node_port(b, V4).port());
    [Tcp, Udp].into_iter().for_each(|protocol| client.reaches(protocol, node_port, &[&server.name]));

    // The second hop goes to a host, from outside and from within WireGuard.
    let _own_host = a.serve(PORT);
    let of_host = cluster.service("host", json!({"spec": {"type": "NodePort"}}), &[]);
    of_host.set_slice("main", &[json!({"addresses": [in_vpn(0)]})]);
    let node_port = of_host.node_port(b, V4);
    cluster.host("outside", Subnet::Near).reaches(Tcp, node_port, &[&a.name]);
    client.reaches(Tcp, SocketAddr::new(in_vpn(1), node_port.port()), &[&a.name]);
}
