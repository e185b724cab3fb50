//! The DNS forwarder: whose address it asks with, which queries it takes, and how pods share it.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::thread;
use std::time::Duration;

use hickory_proto::op::Message;
use hickory_proto::rr::{RData, Record};
use nix::sys::signal::Signal;
use nodeweir_kernel::dns_forwarder::{self, Tag};
use nodeweir_lab::policy::{app, policy};
use nodeweir_lab::*;
use nodeweir_link::packet_path;
use nodeweir_model::policy::RECORD_LIMIT;

use super::names_rig::{QUERIES, Rig, allow_names, at, site};

const POLICY: &str = "--network-policy";

fn transports() -> impl Iterator<Item = (Protocol, Family)> {
    [Udp, Tcp].into_iter().flat_map(|protocol| Family::ALL.map(|family| (protocol, family)))
}

fn cache(family: Family) -> SocketAddr {
    SocketAddr::new(dns::cache_address(family), 53)
}

/// The ingress policy of the cluster DNS.
fn admit(peers: Value) -> Value {
    policy("kube-system", "dns", json!({"podSelector": app("dns"), "ingress": [{"from": peers}]}))
}

fn pods_named(name: &str) -> Value {
    json!({"namespaceSelector": {}, "podSelector": app(name)})
}

fn seen_as(client: &Host, protocol: Protocol, server: SocketAddr) -> Option<IpAddr> {
    client.try_flow(protocol, server).ok()?.seen_as()
}

/// The cluster DNS runs on the first node, and admits only the pods `near` and `far`, which have names in their rules.
struct Scene {
    /// On the first node, and on the second.
    clients: [Pod; 2],
    nodes: [Node; 2],
    dns: [SocketAddr; 2],
    _running: (Process, Pod, Pod),
    cluster: Cluster,
}

impl Scene {
    fn new(start: impl Fn(&mut Node)) -> Self {
        let cluster = Cluster::with_cluster_policies();
        let mut nodes = ["a", "b"].map(|name| cluster.idle_node(name, Subnet::Near));
        nodes.iter_mut().for_each(start);
        let server = cluster.pod(&nodes[0], "kube-system/dns", json!({}));
        let site = cluster.pod(&nodes[0], "kube-system/site", json!({}));
        let (service, process) =
            dns::start_cluster_dns_with(&cluster, &server, &dns::records("example.org", 60, &site));
        let dns = Family::ALL.map(|family| service.cluster_ip(family));
        let clients =
            [(0, "default/near"), (1, "default/far")].map(|(node, name)| cluster.pod(&nodes[node], name, json!({})));
        clients.iter().for_each(|client| client.resolves_through(&service, "cluster"));
        cluster.api.apply(&admit(json!([pods_named("near"), pods_named("far")])));
        cluster.api.apply(&allow_names(&["example.org"]));
        eventually_eq(|| dns.map(|server| nodes[1].who(Udp, server)), ["nobody"; 2]);
        for client in &clients {
            client.becomes_blocked(Tcp, site.at(V4, PORT), (&server, site.at(V4, PORT)));
        }
        Self { clients, nodes, dns, _running: (process, server, site), cluster }
    }

    fn on_pod_network(flags: &[&str]) -> Self {
        Self::new(|node| node.start(Proxy::Nodeweir, &[&[POLICY], flags].concat()))
    }

    #[track_caller]
    fn server_sees_the_pods(&self) {
        for (client, node) in self.clients.iter().zip(&self.nodes) {
            let before = node.metric(QUERIES);
            for (protocol, family) in transports() {
                let server = self.dns[family as usize];
                assert_eq!(seen_as(client, protocol, server), Some(client.address(family)), "over {protocol:?}");
                let found = client.flow(protocol, server).look_up("example.org", family).unwrap();
                assert_eq!(client.ask(Tcp, SocketAddr::new(found[0], PORT)).label(), "site");
            }
            assert_eq!(node.metric(QUERIES), before + 8.0);
        }
    }
}

#[test]
fn the_cluster_dns_sees_each_pod_and_nobody_else_gets_its_address() {
    let scene = Scene::on_pod_network(&[]);
    let node = &scene.nodes[0];
    let client = &scene.clients[0];
    // The node's own queries will come from every port that the forwarder has just used.
    node.sysctl("net/ipv4/ip_local_port_range", "40000 40099");
    scene.server_sees_the_pods();
    for family in Family::ALL {
        let server = scene.dns[family as usize];
        for port in 40000..40100 {
            let socket = when_free(|| node.enter(|| UdpSocket::bind((family.unspecified(), port))));
            socket.connect(server).unwrap();
            socket.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
            assert_ne!(Flow(socket.into()).seen_as().unwrap(), client.address(family));
        }
    }

    // A privileged pod gives its socket another pod's tag.
    let other = scene.cluster.pod(node, "kube-system/other", json!({}));
    scene.cluster.api.apply(&admit(json!([{"namespaceSelector": {}}])));
    for family in Family::ALL {
        let last_bits = match client.address(family) {
            IpAddr::V4(address) => address.to_bits() as u16,
            IpAddr::V6(address) => address.to_bits() as u16,
        };
        let flow = other.flow(Udp, scene.dns[family as usize]);
        flow.0.set_priority(Tag::new(last_bits).priority()).unwrap();
        eventually_eq(|| flow.seen_as(), Some(other.address(family)));
    }

    node.use_fast_tools();
    for nft in ["nft", "/run/lab/a/tools/nft"] {
        for family in ["ip", "ip6"] {
            node.sh(&format!("{nft} list table {family} {} | unshare --net {nft} -f -", dns_forwarder::TABLE));
        }
    }
}

#[test]
fn the_policy_of_the_cluster_dns_can_deny_a_pod_and_admit_its_node() {
    let scene = Scene::on_pod_network(&[]);
    let nodes = ["192.168.10.0/24", "fd00:10::/64"].map(|cidr| json!({"ipBlock": {"cidr": cidr}}));
    for (admitted, denied) in [(0, 1), (1, 0)] {
        let name = &scene.clients[admitted].name;
        scene.cluster.api.apply(&admit(json!([nodes[0], nodes[1], pods_named(name)])));
        for (protocol, family) in transports() {
            let server = scene.dns[family as usize];
            eventually_eq(|| scene.clients[admitted].who(protocol, server), "cluster");
            eventually_eq(|| scene.nodes[denied].who(protocol, server), "cluster");
        }
        // Each query waits until the forwarder has given up.
        let flows = transports()
            .map(|(protocol, family)| patient_flow(&scene.clients[denied], protocol, scene.dns[family as usize]));
        let queries = Vec::from_iter(flows.map(|flow| thread::spawn(move || flow.who())));
        assert_eq!(Vec::from_iter(queries.into_iter().map(|it| it.join().unwrap())), ["nobody"; 4]);
    }
}

#[test]
fn the_cluster_dns_sees_the_pod_through_a_tunnel_and_a_scheduler() {
    let flags =
        ["--underlay=vxlan", "--cluster-cidr=10.244.0.0/16,fd00:244::/48", "--proxy-mode=ipvs", "--ipvs-scheduler=rr"];
    Scene::on_pod_network(&flags).server_sees_the_pods();
}

#[test]
#[ignore = "needs a kernel with WireGuard; `make test-matrix` runs it"]
fn the_cluster_dns_sees_the_pod_with_encryption() {
    Scene::on_pod_network(&["--encryption=wireguard", "--cluster-cidr=10.244.0.0/16,fd00:244::/48"])
        .server_sees_the_pods();
}

#[test]
fn the_cluster_dns_sees_the_pod_beside_kube_proxy() {
    let scene = Scene::new(|node| {
        node.start_kube_proxy(&["--proxy-mode=nftables", "--cluster-cidr=10.244.0.0/16,fd00:244::/48"]);
        node.start_agent(&["--pod-network", "--underlay=vxlan", "--services=false", POLICY]);
    });
    scene.server_sees_the_pods();
}

#[test]
fn beside_another_cni_the_node_asks_only_where_the_pods_address_gets_no_answer() {
    let cluster = Cluster::with_cluster_policies();
    let mut node = cluster.idle_node("a", Subnet::Near);
    node.start_agent(&[POLICY]);
    let [client, server] = ["default/client", "kube-system/dns"].map(|name| {
        let pod = node.foreign_pod(name.split_once('/').unwrap().1);
        cluster.api.apply(&merge(pod_object(&node, name), pod_status(&pod)));
        pod
    });
    let (service, _dns) = dns::start_cluster_dns(&cluster, &server);
    client.resolves_through(&service, "cluster");
    cluster.api.apply(&allow_names(&["example.org"]));
    let _server = node.serve(PORT);
    client.becomes_blocked(Tcp, node.at(V6, PORT), (&server, node.at(V6, PORT)));
    for (protocol, family) in transports() {
        assert_eq!(seen_as(&client, protocol, service.cluster_ip(family)), Some(client.address(family)));
    }
    assert_eq!(node.metric(QUERIES), 4.0);

    // As on a network that takes a pod's address only from that pod's own NIC.
    for (tool, family) in [("iptables", V4), ("ip6tables", V6)] {
        server.sh(&format!("{tool} -A INPUT -s {} -j DROP", client.address(family)));
    }
    for (protocol, family) in transports() {
        let server = service.cluster_ip(family);
        let of_node = seen_as(&node, protocol, server).unwrap();
        eventually_eq(|| seen_as(&client, protocol, server), Some(of_node));
    }
}

#[test]
fn a_pod_that_knows_the_port_and_the_id_of_the_forwarders_query_cannot_answer_it() {
    let mut rig = Rig::new(&[], "");
    rig.coredns = None;
    for family in Family::ALL {
        let endpoint = rig.server.at(family, 53);
        let server = when_free(|| rig.server.enter(|| UdpSocket::bind(endpoint)));
        server.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
        let asker = patient_flow(&rig.client, Udp, rig.dns[family as usize]);
        let lookup = thread::spawn(move || asker.look_up("api.example.com", family));
        let mut buffer = [0; 512];
        let (length, source) = server.recv_from(&mut buffer).unwrap();
        assert_eq!(source.ip(), rig.client.address(family));
        let query = Message::from_vec(&buffer[..length]).unwrap();
        let [forged, true_reply] = [1, 2].map(|number| {
            let address = RData::from(site(family, number).ip());
            let mut reply = query.clone().into_response();
            reply.add_answer(Record::from_rdata(query.queries[0].name.clone(), 60, address));
            reply.to_vec().unwrap()
        });

        rig.free.forge_socket(endpoint).send_to(&forged, source).unwrap();
        // The pod takes the same port, so that a server which echoes would answer in the forwarder's connection.
        rig.client.enter(|| UdpSocket::bind(source)).unwrap().send_to(&forged, endpoint).unwrap();
        let own = within(Duration::from_secs(10), || {
            let (length, sender) = server.recv_from(&mut buffer).unwrap();
            if buffer[..length] == forged { Ok(sender) } else { Err("another query") }
        });
        server.send_to(&forged, own).unwrap();
        server.send_to(&true_reply, source).unwrap();
        assert_eq!(lookup.join().unwrap(), Some(vec![site(family, 2).ip()]));
        rig.first_packet_passes(site(family, 2));
        rig.is_closed(site(family, 1));
    }
}

#[test]
fn the_cluster_dns_is_asked_when_the_cache_fails() {
    let rig = Rig::new(&[dns::FLAG], &(at("servfail.example.com", 60, 1) + &at("refused.example.com", 60, 2)));
    for (code, number) in [("SERVFAIL", 1), ("REFUSED", 2)] {
        let _cache = dns::start_failing_cache(&rig.node, code);
        for (protocol, family) in transports() {
            let server = rig.dns[family as usize];
            eventually_eq(|| rig.client.who(protocol, server), "cache");
            let found = rig.client.flow(protocol, server).look_up(&format!("{code}.example.com"), family);
            assert_eq!(found, Some(vec![site(family, number).ip()]));
            rig.first_packet_passes(site(family, number));
        }
    }
}

#[test]
fn a_pod_that_asks_the_cache_at_its_own_address_learns_too() {
    let records: String = (1..=6).map(|number| at(&format!("n{number}.example.com"), 60, number)).collect();
    let mut rig = Rig::new(&[dns::FLAG], &records);
    let mut rules = allow_names(&["*.example.com"]);
    let networks = Family::ALL.map(|family| ipnet::IpNet::from(dns::cache_address(family)));
    rules["spec"]["egress"][0]["to"].as_array_mut().unwrap().push(json!({"networks": networks}));
    rig.cluster.api.apply(&rules);
    let _cache = dns::start_cache(&rig.node, rig.dns[0]);
    for ((protocol, family), number) in transports().zip(1..) {
        eventually_eq(|| rig.client.who(protocol, cache(family)), "cache");
        // The socket is connected, so it takes a reply only from the address that it has asked.
        let found = rig.client.flow(protocol, cache(family)).look_up(&format!("n{number}.example.com"), family);
        assert_eq!(found, Some(vec![site(family, number).ip()]));
        rig.first_packet_passes(site(family, number));
    }
    for family in Family::ALL {
        let explain = |pod| rig.node.run(&format!("explain {} --from {pod}", cache(family))).unwrap();
        assert!(explain("default/client").contains("DNS forwarder"), "{}", explain("default/client"));
        assert!(!explain("kube-system/free").contains("DNS forwarder"));
    }

    let lasting = Family::ALL.map(|family| rig.client.flow(Udp, cache(family)));
    assert_eq!(lasting.each_ref().map(Flow::who), ["cache"; 2]);
    rig.node.agent().signal(Signal::SIGSTOP);
    eventually_eq(|| lasting.each_ref().map(Flow::who), ["cache"; 2]);
    assert_eq!(Family::ALL.map(|family| rig.client.who(Tcp, cache(family))), ["cache"; 2]);
    rig.node.agent().signal(Signal::SIGCONT);
    for (flow, to) in lasting.iter().zip([site(V4, 5), site(V6, 5)]) {
        eventually("the forwarder is back", || {
            flow.look_up("n5.example.com", Family::of(to.ip()));
            rig.client.ask(Tcp, to).label() == "outside"
        });
    }
    rig.node.agent = None;
    assert_eq!(lasting.each_ref().map(Flow::who), ["cache"; 2]);
    assert_eq!(Family::ALL.map(|family| rig.client.who(Tcp, cache(family))), ["cache"; 2]);
}

/// A flow that waits as long as a resolver does, so that only a lost query fails.
fn patient_flow(client: &Host, protocol: Protocol, server: SocketAddr) -> Flow {
    let flow = client.flow(protocol, server);
    flow.0.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
    flow
}

/// Asks 100 times, each time on a new socket and for a name that needs a commit.
#[track_caller]
fn loses_no_query(rig: &Rig, round: &str) {
    let mut lost = Vec::new();
    for number in 0..25 {
        for (protocol, family) in transports() {
            let name = format!("{round}-{number}-{protocol:?}.calm.example.com");
            let found = patient_flow(&rig.client, protocol, rig.dns[family as usize]).look_up(&name, family);
            if found != Some(vec![site(family, 1).ip()]) {
                lost.push((name, family, found));
            }
            assert!(lost.len() < 3, "{lost:?}");
        }
    }
    assert_eq!(lost, []);
}

fn framed(message: &[u8]) -> Vec<u8> {
    [&(message.len() as u16).to_be_bytes(), message].concat()
}

#[test]
fn a_pod_that_floods_the_forwarder_costs_another_no_query() {
    allow_many_files();
    let rig = Rig::new(&[], &(at("*.calm.example.com", 60, 1) + &at("*.loud.example.com", 60, 2)));
    let loud = rig.cluster.pod(&rig.node, "default/loud", json!({}));
    let query =
        |number: usize, family| dns::address_query(&format!("n{number}.loud.example.com"), family).to_vec().unwrap();

    // More names than a pod can hold, so that each answer needs a commit.
    let mut streams = Vec::new();
    for family in Family::ALL {
        let socket = loud.udp(family);
        streams.push((socket, rig.dns[family as usize], Vec::from_iter((0..3000).map(|number| query(number, family)))));
    }
    let flood = Background::<()>::start(move |()| {
        for (socket, server, queries) in &streams {
            queries.iter().for_each(|query| _ = socket.send_to(query, server));
        }
    });
    flood.advance(2);
    loses_no_query(&rig, "one-socket");
    drop(flood);

    let mut streams = Vec::new();
    for family in Family::ALL {
        let server = rig.dns[family as usize];
        streams.extend((0..500).map(|number| (loud.udp(family), server, dns::query(number, "who", 0))));
        streams.push((loud.udp(family), server, dns::query(0, "who", 60_000)));
        // A pod without names has no business with the forwarder.
        streams.push((rig.free.udp(family), packet_path::forwarder(family), dns::query(0, "who", 60_000)));
    }
    let flood = Flood::spawn(streams);
    loses_no_query(&rig, "many-sockets");
    drop(flood);

    // Each connection sends many queries at once, and reads no reply. There are at most 4,000 connections.
    let host = Host::clone(&loud);
    let servers = rig.dns;
    let queries = Family::ALL.map(|family| Vec::from_iter((0..200).flat_map(|number| framed(&query(number, family)))));
    let flood = Background::<Vec<Flow>>::start(move |open| {
        if open.len() >= 4000 {
            return thread::sleep(Duration::from_millis(10));
        }
        for (server, queries) in servers.iter().zip(&queries) {
            let Ok(flow) = host.try_flow(Tcp, *server) else { continue };
            flow.0.set_nonblocking(true).unwrap();
            let _ = flow.0.send(queries);
            open.push(flow);
        }
    });
    flood.advance(300);
    loses_no_query(&rig, "connections");
    drop(flood);
    Family::ALL.into_iter().for_each(|family| rig.first_packet_passes(site(family, 1)));
}

/// The addresses of the long answer. The first is site 1, and the last that a pod can hold is site 2.
fn many_addresses(family: Family) -> Vec<IpAddr> {
    // No more fit in a message.
    let count: u16 = if family == V4 { 3000 } else { 2100 };
    let filler = |number: u16| match family {
        V4 => IpAddr::from([198, 18, (number >> 8) as u8, number as u8]),
        V6 => IpAddr::from([0x2001, 0xdb8, 0, 0, 0, 0, 0, number]),
    };
    let mut addresses = Vec::from_iter((0..count).map(filler));
    addresses[0] = site(family, 1).ip();
    addresses[RECORD_LIMIT - 1] = site(family, 2).ip();
    addresses
}

/// Leads the question through 15 long aliases to the many addresses, which CoreDNS would not do.
fn long_answer(query: &[u8]) -> Vec<u8> {
    let family = if query.ends_with(&[0, 1, 0, 1]) { V4 } else { V6 };
    let addresses = many_addresses(family);
    let mut reply = query.to_vec();
    reply[2] |= 0x80;
    reply[6..8].copy_from_slice(&(15 + addresses.len() as u16).to_be_bytes());
    // Returns where the data starts, for the next record to point to.
    let mut add = |owner: u16, kind: u8, data: &[u8]| {
        reply.extend((0xc000 | owner).to_be_bytes());
        reply.extend([0, kind, 0, 1, 0, 0, 0, 60, 0, data.len() as u8]);
        reply.extend(data);
        (reply.len() - data.len()) as u16
    };
    let mut owner = 12;
    for letter in (b'a'..).take(15) {
        let label = [&[60][..], &[letter; 60]].concat();
        owner = add(owner, 5, &[&label.repeat(3)[..], b"\x07example\x03com\x00"].concat());
    }
    for address in addresses {
        match address {
            IpAddr::V4(address) => add(owner, 1, &address.octets()),
            IpAddr::V6(address) => add(owner, 28, &address.octets()),
        };
    }
    reply
}

fn read_message(mut stream: impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; 2];
    stream.read_exact(&mut length)?;
    let mut message = vec![0; u16::from_be_bytes(length).into()];
    stream.read_exact(&mut message).map(|()| message)
}

fn serve_long_answers(host: &Host) -> Background<()> {
    let listener = when_free(|| host.enter(|| TcpListener::bind((V6.unspecified(), 53))));
    listener.set_nonblocking(true).unwrap();
    let serve = |mut stream: TcpStream| {
        stream.set_read_timeout(Some(Duration::from_secs(10)))?;
        for _ in 0..1000 {
            let query = read_message(&stream)?;
            stream.write_all(&framed(&long_answer(&query)))?;
        }
        io::Result::Ok(())
    };
    Background::start(move |()| match listener.accept() {
        Ok((stream, _)) => drop(thread::spawn(move || serve(stream))),
        Err(_) => thread::sleep(Duration::from_millis(1)),
    })
}

#[test]
fn long_answers_take_little_memory_and_their_first_addresses_work() {
    allow_many_files();
    let mut rig = Rig::new(&[], "");
    rig.coredns = None;
    let _server = serve_long_answers(&rig.server);
    let before = rig.node.agent().memory("VmHWM");
    for family in Family::ALL {
        let server = rig.dns[family as usize];
        let query = framed(&dns::address_query("wide.example.com", family).to_vec().unwrap());
        let flows = Vec::from_iter((0..250).map(|_| patient_flow(&rig.client, Tcp, server)));
        flows.iter().for_each(|flow| (&flow.0).write_all(&query).unwrap());
        // Those that have waited too long for the pod's own earlier answers get SERVFAIL.
        let replies = Vec::from_iter(flows.iter().map(|flow| read_message(&flow.0).unwrap()));
        assert!(replies.iter().any(|reply| reply.len() > 40_000));
    }
    let growth = (rig.node.agent().memory("VmHWM") - before) / 1024;
    println!("the agent's peak has grown by {growth} MiB, from {} MiB", before / 1024);
    assert!(growth < 48, "by {growth} MiB");
    for family in Family::ALL {
        rig.first_packet_passes(site(family, 1));
        rig.first_packet_passes(site(family, 2));
    }
}
