//! Nobody but a Node speaks on the tunnel, and no forged source gets anywhere. NetworkPolicy is off throughout.

use std::net::{IpAddr, SocketAddr, UdpSocket};

use nodeweir_lab::*;

const TUNNEL: u16 = 4789;
const SINK: u16 = 4000;

/// Two nodes that share a tunnel over `underlay`, and whose kernels check no source by themselves.
fn nodes(cluster: &Cluster, underlay: Family, flags: &[&str]) -> [Node; 2] {
    let mut nodes = ["a", "b"].map(|name| cluster.idle_node(name, Subnet::Near));
    for node in &mut nodes {
        node.sh("for link in /proc/sys/net/ipv4/conf/*; do echo 0 >$link/rp_filter; done");
        node.host.addresses.retain(|&ip| underlay == V4 || V6.has(ip));
        cluster.api.apply(&node.object());
    }
    nodes.iter_mut().for_each(|node| node.start(Proxy::Nodeweir, &[&["--underlay=vxlan"], flags].concat()));
    nodes
}

/// A VXLAN header with our id, around an IPv4 datagram for the tunnel's link on `node`.
fn frame(node: &Node, source: IpAddr, to: IpAddr, text: &str) -> Vec<u8> {
    let mac = node.sh("ip -brief link show type vxlan | grep -oE '(..:){5}..'");
    let mac: Vec<_> = mac.split(':').map(|byte| u8::from_str_radix(byte, 16).unwrap()).collect();
    let (IpAddr::V4(source), IpAddr::V4(to)) = (source, to) else { unreachable!() };
    let length = |headers: usize| ((headers + text.len()) as u16).to_be_bytes();
    let mut ip = [&[0x45, 0][..], &length(28), &[0, 0, 0, 0, 64, 17, 0, 0], &source.octets(), &to.octets()].concat();
    let sum: u32 = ip.chunks(2).map(|pair| u32::from(u16::from_be_bytes([pair[0], pair[1]]))).sum();
    ip[10..12].copy_from_slice(&(!((sum % 0xffff) as u16)).to_be_bytes());
    let udp = [SINK.to_be_bytes(), SINK.to_be_bytes(), length(8), [0, 0]].concat();
    [&[8, 0, 0, 0, 0, 0x6e, 0x77, 0][..], &mac, &[2, 0, 0, 0, 0, 1, 8, 0], &ip, &udp, text.as_bytes()].concat()
}

fn only_nodes_speak_on_the_tunnel(underlay: Family) {
    let cluster = Cluster::start();
    let [mut a, b] = nodes(&cluster, underlay, &[]);
    let [victim, near] = ["victim", "near"].map(|it| a.pod(it));
    let [trusted, far] = ["trusted", "far"].map(|it| b.pod(it));
    let outsider = cluster.host("outsider", Subnet::Near);

    // A tenant's Service whose endpoint is the tunnel's port.
    let [relay, control] =
        ["relay", "control"].map(|name| cluster.service(name, json!({"spec": {"type": "NodePort"}}), &[&victim]));
    outsider.reaches(Udp, relay.node_port(&b, underlay), &["victim"]);
    cluster.api.patch(
        &format!("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/relay-main-{}", underlay.name().to_lowercase()),
        json!({"ports": [{"name": "udp", "protocol": "UDP", "port": TUNNEL}], "endpoints": [{"addresses": [a.address(underlay)]}]}),
    );
    for node in [&a, &b] {
        outsider.becomes_blocked(Udp, relay.node_port(node, underlay), (&outsider, control.node_port(node, underlay)));
    }

    let port = a.at(underlay, TUNNEL);
    let gateway = SocketAddr::new(a.gateway(underlay), TUNNEL);
    let large = format!("{:3000}", "in fragments");
    let ways: [(&str, UdpSocket, SocketAddr); 12] = [
        ("a pod of the node", near.udp(underlay), port),
        ("a pod, to its gateway", near.udp(underlay), gateway),
        ("a pod that claims to be a Node", near.forge(b.address(underlay)), port),
        ("a masqueraded pod", far.udp(underlay), port),
        (&large, far.udp(underlay), port),
        ("a pod that claims to be its own Node", far.forge(b.address(underlay)), port),
        ("a pod, through the tunnel", far.udp(underlay), gateway),
        ("a masqueraded pod, through a NodePort", far.udp(underlay), relay.node_port(&a, underlay)),
        ("a pod, through a ClusterIP", far.udp(underlay), relay.cluster_ip(underlay)),
        ("a host", outsider.udp(underlay), port),
        ("a host that a NodePort masquerades", outsider.udp(underlay), relay.node_port(&b, underlay)),
        ("a host, through a NodePort", outsider.udp(underlay), relay.node_port(&a, underlay)),
    ];
    let inner = |source, text| frame(&a, source, victim.address(V4), text);
    let mut streams = Vec::from(ways.map(|(way, socket, to)| (socket, to, inner(trusted.address(V4), way))));
    streams.push((b.udp(underlay), port, inner(near.address(V4), "a Node, for a pod of ours")));
    streams.push((b.udp(underlay), port, inner([203, 0, 113, 1].into(), "a Node, for an outside address")));
    let honest = inner(trusted.address(V4), "a Node");

    let sink = victim.sink(SINK);
    let flood = Flood::of(streams);
    a.sh("nft flush ruleset");
    flood.advance();
    a.agent = None;
    flood.advance();
    // Over IPv6, the outer packets still meet their table.
    a.sh("nft flush ruleset ip");
    flood.advance();
    a.sh("nft flush ruleset");
    flood.advance();
    a.start(Proxy::Nodeweir, &["--underlay=vxlan"]);
    flood.advance();
    drop(flood);
    sink.got_nothing();
    assert!(a.metric(&format!("nodeweir_forged_packets_total{{ip_family=\"{underlay}\",kind=\"tunnel\"}}")) > 0.0);
    b.udp(underlay).send_to(&honest, port).unwrap();
    sink.gets_some();

    // A Node that has left the cluster is a host like any other.
    cluster.api.delete("/api/v1/nodes/b");
    eventually("its routes go", || !a.ip("route show").contains("10.244.2.0"));
    let dropped = a.metric("nodeweir_forged_packets_total");
    b.udp(underlay).send_to(&honest, port).unwrap();
    eventually("it is dropped", || a.metric("nodeweir_forged_packets_total") > dropped);
    sink.got_nothing();
}

#[test]
fn only_nodes_speak_on_a_tunnel_over_ipv4() {
    only_nodes_speak_on_the_tunnel(V4);
}

#[test]
fn only_nodes_speak_on_a_tunnel_over_ipv6() {
    only_nodes_speak_on_the_tunnel(V6);
}

#[test]
fn no_forged_source_reaches_a_pod_a_node_or_the_outside() {
    let cluster = Cluster::start();
    let [a, b] = nodes(&cluster, V4, &["--services=false"]);
    let [forger, near] = ["forger", "near"].map(|it| a.pod(it));
    let far = b.pod("far");
    let outsider = cluster.host("outsider", Subnet::Near);
    let targets: [&Host; 5] = [&near, &far, &a, &b, &outsider];
    let sinks = targets.map(|host| host.sink(SINK));
    let mut streams = Vec::new();
    for family in Family::ALL {
        let mut forge = |host: &Host, source: &Host, to: &Host| {
            let text = format!("{} as {} to {} over {family}", host.name, source.name, to.name);
            streams.push((host.forge(source.address(family)), to.at(family, SINK), text.into_bytes()));
        };
        for (source, to) in
            targets.iter().flat_map(|it| targets.map(|other| (it, other))).filter(|it| it.0.name != it.1.name)
        {
            forge(&forger, source, to);
        }
        [&near, &far]
            .iter()
            .for_each(|pod| _ = outsider.ip(&format!("route add {} via {}", pod.address(family), a.address(family))));
        forge(&outsider, &forger, &near);
        forge(&outsider, &forger, &far);
        forge(&outsider, &far, &near);
        forge(&outsider, &far, &a);
    }
    drop(Flood::of(streams));
    sinks.iter().for_each(Sink::got_nothing);
    for family in Family::ALL {
        let _honest = Flood::start(&forger, &targets.map(|host| host.at(family, SINK)));
        sinks.iter().for_each(Sink::gets_some);
    }
}

#[test]
fn a_tenant_cannot_take_the_tunnels_port_from_the_nodes() {
    let cluster = Cluster::start();
    let [a, b] = nodes(&cluster, V4, &[]);
    let thief =
        a.pod_with("thief", json!({"portMappings": [{"hostPort": TUNNEL, "containerPort": SINK, "protocol": "udp"}]}));
    let ports = json!([{"name": "udp", "protocol": "UDP", "port": TUNNEL}]);
    let service =
        cluster.service("thief", json!({"spec": {"externalIPs": [b.address(V4)], "ports": ports}}), &[&thief]);
    let near = a.pod("near");
    let far = b.pod("far");
    let sink = thief.sink(SINK);
    near.reaches(Udp, service.cluster_ip(V4), &["thief"]);
    far.reaches(Udp, near.at(V4, PORT), &["near"]);
    near.reaches(Udp, far.at(V6, PORT), &["far"]);
    sink.got_nothing();
    far.udp(V4).send_to(b"honest", thief.at(V4, SINK)).unwrap();
    sink.gets_some();
}

#[test]
fn pods_still_reach_a_node_that_is_excluded_from_masquerading() {
    let cluster = Cluster::start();
    let [a, b] = nodes(&cluster, V4, &["--masquerade-exclude=192.168.10.0/24,fd00:10::/64"]);
    let pod = a.pod("client");
    let _server = b.serve(PORT);
    Family::ALL.into_iter().for_each(|family| pod.is_seen_as(Tcp, b.at(family, PORT), &b, pod.address(family)));
}
