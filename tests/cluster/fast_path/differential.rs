//! The same seeded packets, sent with the cache off and on, must arrive as the same bytes.
//!
//! The packets are made here, so that their checksums are complete and nothing in them depends on the moment.

use std::io::Read;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use etherparse::{IpHeaders, Ipv4Header, Ipv6Header, NetSlice, PacketBuilder, SlicedPacket, TcpHeader, TransportSlice};
use fastrand::Rng;
use nodeweir_lab::*;
use socket2::{Domain, Socket, Type};

use super::{OFF, ON, each_way};

const SEED: u64 = 0x6e77;
const PACKETS_OF_A_CONVERSATION: usize = 300;
const CLIENT_PORTS: std::ops::Range<u16> = 20_000..21_000;

/// One end of a conversation. Its host's own stack never sees the packets.
struct End {
    sender: Socket,
    tap: Socket,
    own: SocketAddr,
    peer: SocketAddr,
}

impl End {
    fn new(host: &Host, own: SocketAddr, peer: SocketAddr) -> Self {
        let ether_type = if own.is_ipv4() { libc::ETH_P_IP } else { libc::ETH_P_IPV6 } as u16;
        let open =
            |domain, protocol: i32| host.enter(|| Socket::new(domain, Type::RAW, Some(protocol.into()))).unwrap();
        let tap = open(Domain::PACKET, ether_type.to_be().into());
        tap.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
        Self { sender: open(Domain::for_address(own), libc::IPPROTO_RAW), tap, own, peer }
    }

    fn send(&self, packet: &[u8]) {
        self.sender.send_to(packet, &SocketAddr::new(self.peer.ip(), 0).into()).unwrap();
    }

    /// The next frame of the conversation, and its source.
    fn receive(&self) -> (Vec<u8>, SocketAddr) {
        let mut buffer = [0; 2000];
        loop {
            let length = (&self.tap).read(&mut buffer).expect("a packet is lost");
            let packet = SlicedPacket::from_ethernet(&buffer[..length]).unwrap();
            let ports = match packet.transport {
                Some(TransportSlice::Tcp(it)) => (it.source_port(), it.destination_port()),
                Some(TransportSlice::Udp(it)) => (it.source_port(), it.destination_port()),
                _ => continue,
            };
            let source: IpAddr = match packet.net.unwrap() {
                NetSlice::Ipv4(it) => it.header().source_addr().into(),
                NetSlice::Ipv6(it) => it.header().source_addr().into(),
                NetSlice::Arp(_) => continue,
            };
            if ports.1 == self.own.port() {
                return (buffer[..length].into(), SocketAddr::new(source, ports.0));
            }
        }
    }

    /// Mostly an ordinary packet, and now and then one with something unusual in a header.
    fn packet(&self, dice: &mut Rng, tcp: Option<TcpHeader>, payload: usize) -> Vec<u8> {
        let mut rarely = |value: u8, usual: u8| if dice.u8(..20) == 0 { value } else { usual };
        let (hops, dscp, ecn, options, unchecked) =
            (rarely(5, 64), rarely(46, 0), rarely(3, 2), rarely(4, 0), rarely(1, 0));
        let ip = match (self.own.ip(), self.peer.ip()) {
            (IpAddr::V4(own), IpAddr::V4(peer)) => {
                let mut header = Ipv4Header::new(0, hops, 0.into(), own.octets(), peer.octets()).unwrap();
                (header.dscp, header.ecn) = (dscp.try_into().unwrap(), ecn.try_into().unwrap());
                (header.identification, header.dont_fragment) = (dice.u16(1..), dice.bool());
                header.options = [1; 4][..options.into()].try_into().unwrap();
                IpHeaders::Ipv4(header, Default::default())
            }
            (IpAddr::V6(own), IpAddr::V6(peer)) => {
                let (source, destination, flow_label) =
                    (own.octets(), peer.octets(), dice.u32(..1 << 20).try_into().unwrap());
                let header = Ipv6Header {
                    source,
                    destination,
                    flow_label,
                    hop_limit: hops,
                    traffic_class: dscp << 2 | ecn,
                    ..Default::default()
                };
                IpHeaders::Ipv6(header, Default::default())
            }
            _ => unreachable!(),
        };
        let (payload, mut packet) = (Vec::from_iter((0..payload).map(|_| dice.u8(..))), Vec::new());
        let (source_port, destination_port) = (self.own.port(), self.peer.port());
        match tcp {
            Some(header) => PacketBuilder::ip(ip)
                .tcp_header(TcpHeader { source_port, destination_port, ..header })
                .write(&mut packet, &payload)
                .unwrap(),
            None => {
                PacketBuilder::ip(ip).udp(source_port, destination_port).write(&mut packet, &payload).unwrap();
                if unchecked == 1 && self.own.is_ipv4() {
                    let end = packet.len() - payload.len();
                    packet[end - 2..end].fill(0);
                }
            }
        }
        packet
    }
}

/// Its conntrack entries last through the test, so that random ports and endpoints are the same in every run.
struct Conversation {
    name: String,
    protocol: Protocol,
    ends: [End; 2],
}

impl Conversation {
    fn open(protocol: Protocol, client: &Host, port: u16, to: SocketAddr, server: &Host) -> Self {
        let (family, dice) = (Family::of(to.ip()), &mut Rng::with_seed(SEED));
        let name = format!("{} to {} at {to} over {protocol:?}", client.name, server.name);
        let ends = [End::new(client, client.at(family, port), to), End::new(server, server.at(family, PORT), to)];
        let mut this = Self { name, protocol, ends };
        for (from, syn, ack) in [(0, true, false), (1, true, true), (0, false, true)] {
            let header = TcpHeader {
                syn,
                ack,
                acknowledgment_number: ack.into(),
                ..TcpHeader::new(0, 0, (!syn).into(), u16::MAX)
            };
            this.ends[from].send(&this.ends[from].packet(dice, (protocol == Tcp).then_some(header), 0));
            this.ends[1 - from].peer = this.ends[1 - from].receive().1;
        }
        this
    }

    fn run(&self) -> Vec<Vec<u8>> {
        let (dice, mut sent) = (&mut Rng::with_seed(SEED), [1, 1]);
        // The taps have also heard the other conversations.
        for End { tap, .. } in &self.ends {
            while tap.recv_with_flags(&mut [std::mem::MaybeUninit::uninit()], libc::MSG_DONTWAIT).is_ok() {}
        }
        let step = |_| {
            let (from, payload) = (dice.usize(..2), if dice.bool() { dice.usize(..4) } else { dice.usize(..1300) });
            let window = if dice.u8(..30) == 0 { 0 } else { u16::MAX };
            let mut header = TcpHeader::new(0, 0, sent[from], window);
            (header.ack, header.psh, header.acknowledgment_number) = (true, dice.bool(), sent[1 - from]);
            sent[from] += payload as u32;
            self.ends[from].send(&self.ends[from].packet(dice, (self.protocol == Tcp).then_some(header), payload));
            self.ends[1 - from].receive().0
        };
        (0..PACKETS_OF_A_CONVERSATION).map(step).collect()
    }
}

fn compare(underlay: &str) {
    let cluster = Cluster::start();
    let flags = |switch| {
        [
            switch,
            underlay,
            "--conntrack-tcp-be-liberal",
            "--conntrack-udp-timeout=20m",
            "--conntrack-udp-timeout-stream=20m",
        ]
    };
    let [mut a, mut b] = ["a", "b"].map(|name| cluster.node_with(name, Proxy::Nodeweir, &flags(OFF)));
    let (client, near, far, outside) =
        (a.pod("client"), a.pod("near"), b.pod("far"), cluster.host("outside", Subnet::Far));
    let _server = outside.serve(PORT);
    let [of_near, of_far] =
        [&near, &far].map(|pod| cluster.service(&pod.name, json!({"spec": {"type": "NodePort"}}), &[pod]));
    let cases = |family| -> [(&Host, _, &Host); 5] {
        [
            (&client, far.at(family, PORT), &far),
            (&client, of_near.cluster_ip(family), &near),
            (&client, of_far.cluster_ip(family), &far),
            (&client, outside.at(family, PORT), &outside),
            (&outside, of_far.node_port(&a, family), &far),
        ]
    };
    Family::ALL.into_iter().flat_map(cases).for_each(|(from, to, server)| from.reaches(Udp, to, &[&server.name]));
    for host in [&client.host, &near, &far, &outside] {
        host.sh("nft 'table inet deaf { chain input { type filter hook input priority 0; meta l4proto { tcp, udp } drop; }; }'");
    }
    let all = each_way().flat_map(|(family, protocol)| cases(family).map(|case| (protocol, case))).zip(CLIENT_PORTS);
    let conversations: Vec<_> = all
        .map(|((protocol, (from, to, server)), port)| Conversation::open(protocol, from, port, to, server))
        .collect();
    let expected: Vec<_> = conversations.iter().map(Conversation::run).collect();

    // With one node on, the other's kernel also checks the outer headers that the cache writes.
    for (node, name) in [(&mut a, "a"), (&mut b, "both")] {
        node.start(Proxy::Nodeweir, &flags(ON));
        eventually("the programs are attached", || {
            node.finding("fast-path")["detail"].as_str().unwrap().starts_with("on")
        });
        for (conversation, expected) in conversations.iter().zip(&expected) {
            for (number, (found, expected)) in conversation.run().iter().zip(expected).enumerate() {
                assert_eq!(found, expected, "on {name}: packet {number} of {}", conversation.name);
            }
        }
        let [hits, misses] = ["hits", "misses"].map(|it| node.metric(&format!("nodeweir_fast_path_{it}_total")));
        assert!(hits > misses && hits > 1000.0, "on {name}: {hits} hits and {misses} misses");
    }
}

#[test]
fn routed() {
    compare("--underlay=direct");
}

#[test]
fn tunnelled() {
    compare("--underlay=vxlan");
}
