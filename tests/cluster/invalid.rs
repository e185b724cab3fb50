//! Packets that conntrack cannot place in a connection.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use nodeweir_lab::*;
use socket2::{Domain, SockRef, Socket, Type};

/// The servers here are the test's own, since it must hold both ends of a connection.
const SERVED: u16 = 8081;
const SYN_ACK: u8 = 0x12;
const ACK: u8 = 0x10;

struct StreamPair {
    client: TcpStream,
    server: TcpStream,
}

impl StreamPair {
    fn open(client: &Host, to: SocketAddr, listener: &TcpListener) -> Self {
        let patience = Duration::from_secs(20);
        let client = within(patience, || client.try_flow(Tcp, to)).0.into();
        let mut this = Self { client, server: listener.accept().unwrap().0 };
        [&this.client, &this.server].iter().for_each(|it| it.set_read_timeout(Some(patience)).unwrap());
        this.works();
        this
    }

    #[track_caller]
    fn works(&mut self) {
        for (mut from, mut to) in [(&self.client, &self.server), (&self.server, &self.client)] {
            from.write_all(b"x").and_then(|()| to.read_exact(&mut [0])).unwrap();
        }
    }
}

/// Sends bare TCP headers. Half of them are far outside any window, wherever that is, and each acknowledges data that
/// was never sent.
fn send_segments(host: &Host, from: SocketAddr, to: SocketAddr, flags: u8) {
    let [from, to] = [from, to].map(|it| SocketAddr::new(it.ip().to_canonical(), it.port()));
    let socket = host.enter(|| Socket::new(Domain::for_address(to), Type::RAW, Some(socket2::Protocol::TCP))).unwrap();
    socket.bind(&SocketAddr::new(from.ip(), 0).into()).unwrap();
    let octets = |it: SocketAddr| match it {
        SocketAddr::V4(it) => it.ip().octets().to_vec(),
        SocketAddr::V6(it) => it.ip().octets().to_vec(),
    };
    for number in (0..4_u32).map(|quarter| (quarter << 30).to_be_bytes()) {
        let ports = [from.port().to_be_bytes(), to.port().to_be_bytes()].concat();
        let mut header = [&ports[..], &number, &number, &[0x50, flags, 1, 0, 0, 0, 0, 0]].concat();
        let summed = [octets(from), octets(to), vec![0, 6, 0, 20], header.clone()].concat();
        let sum: u32 = summed.chunks(2).map(|word| u32::from(word[0]) << 8 | u32::from(word[1])).sum();
        header[16..18].copy_from_slice(&(!((sum % 0xffff) as u16)).to_be_bytes());
        // A drop on the sender's own host fails the call.
        let sent = socket.send_to(&header, &SocketAddr::new(to.ip(), 0).into()).map_err(|error| error.kind());
        assert!(matches!(sent, Ok(_) | Err(ErrorKind::PermissionDenied)), "{sent:?}");
    }
}

/// Counts the arriving packets that match, in the chain `name`.
fn tally(host: &Host, name: &str, matches: &str) {
    host.sh(&format!(
        "nft add table inet tally; nft add chain inet tally {name} '{{ type filter hook prerouting priority -400; }}'
         nft add rule inet tally {name} {matches} counter"
    ));
}

fn invalid_packets_of_services_go_nowhere(flags: &[&str]) {
    let cluster = Cluster::start();
    let node = cluster.node_with("a", Proxy::Nodeweir, flags);
    let [client, web] = ["client", "web"].map(|it| node.pod(it));
    let outside = cluster.host("outside", Subnet::Near);
    let database = cluster.host("database", Subnet::Far);
    let service = |name: &str, server: &Host, more: Value| {
        let ports = json!([{"name": "tcp", "port": 80}]);
        let service = cluster.service(name, merge(json!({"spec": {"type": "NodePort", "ports": ports}}), more), &[]);
        for family in Family::ALL {
            cluster.api.apply(&json!({
                "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": family.name(),
                "metadata": {
                    "name": format!("{name}-{}", family as u8), "namespace": "default",
                    "labels": {"kubernetes.io/service-name": name},
                },
                "ports": [{"name": "tcp", "port": SERVED}],
                "endpoints": [{"addresses": [server.address(family)], "nodeName": node.name}],
            }));
        }
        service
    };
    let external = Family::ALL.map(|family| Subnet::Far.address(family, 200));
    let of_pod = service("pod", &web, json!({"spec": {"externalIPs": external}}));
    let local = service("local", &web, json!({"spec": {"externalTrafficPolicy": "Local"}}));
    let [of_node, of_database] =
        [("node", &node.host), ("database", &database)].map(|it| service(it.0, it.1, json!({})));
    for host in [&client.host, &outside] {
        tally(host, "untranslated", &format!("tcp sport {SERVED}"));
    }
    tally(&cluster.router, "from-pods", "meta l4proto tcp ip saddr 10.244.0.0/16");
    cluster.router.sh("nft add rule inet tally from-pods meta l4proto tcp ip6 saddr fd00:244::/48 counter");

    for family in Family::ALL {
        let cases: [(&Host, _, &Host); 7] = [
            (&client, of_pod.cluster_ip(family), &web),
            (&client, SocketAddr::new(external[family as usize], 80), &web),
            (&node, of_pod.cluster_ip(family), &web),
            (&outside, of_pod.node_port(&node, family), &web),
            (&outside, local.node_port(&node, family), &web),
            (&client, of_node.cluster_ip(family), &node),
            (&client, of_database.cluster_ip(family), &database),
        ];
        for (from, to, server) in cases {
            println!("{} to {} at {to}", from.name, server.name);
            let listener = when_free(|| server.enter(|| TcpListener::bind(server.at(family, SERVED))));
            let mut connection = StreamPair::open(from, to, &listener);
            for (host, end) in [(server, &connection.server), (from, &connection.client)] {
                send_segments(host, end.local_addr().unwrap(), end.peer_addr().unwrap(), ACK);
            }
            // The second exchange comes after any reset that the segments drew.
            (0..2).for_each(|_| connection.works());

            // A delayed ACK would start a new entry.
            let ends = [&connection.client, &connection.server].map(SockRef::from);
            ends.iter().for_each(|end| end.set_tcp_quickack(true).unwrap());
            node.sh(&format!("conntrack -D -f {} -p tcp --dport {}", family.name().to_lowercase(), to.port()));
            let dropped = node.metric("nodeweir_invalid_packets_total");
            ends.iter().for_each(|end| end.shutdown(Shutdown::Write).unwrap());
            eventually("both FINs are dropped", || node.metric("nodeweir_invalid_packets_total") >= dropped + 2.0);
            // Without this they would send their FINs again, into the next case's count.
            ends.iter().for_each(|end| end.set_linger(Some(Duration::ZERO)).unwrap());
        }
    }
    assert_eq!([&client.host, &outside].map(|host| host.counted("untranslated")), [0, 0]);
    assert_eq!(cluster.router.sh("nft list chain inet tally from-pods").matches("packets 0 ").count(), 2);

    // Another program's traffic, of which the node sees only the answers, and those from an endpoint's address.
    node.ip("link add back up type veth peer name back netns outside\naddress add 172.30.0.1/24 dev back");
    outside.ip("link set back up\naddress add 172.30.0.2/24 dev back");
    cluster.router.ip(&format!("route add 172.30.0.0/24 via {}", node.address(V4)));
    tally(&outside, "asymmetric", "iifname back tcp sport 443");
    send_segments(&database, database.at(V4, 443), ([172, 30, 0, 2], 40000).into(), SYN_ACK);
    eventually_eq(|| outside.counted("asymmetric"), 4);
}

#[test]
fn with_strict_tracking() {
    invalid_packets_of_services_go_nowhere(&[]);
}

#[test]
fn with_liberal_tracking() {
    invalid_packets_of_services_go_nowhere(&["--conntrack-tcp-be-liberal"]);
}
