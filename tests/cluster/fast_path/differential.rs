//! The same seeded packets, sent with the cache off and on, must arrive as the same bytes.
//!
//! The packets are made here, so that their checksums are complete and nothing in them depends on the moment.

use std::net::SocketAddr;
use std::time::Duration;

use etherparse::{IpHeaders, PacketBuilder, TcpHeader};
use fastrand::Rng;
use nix::sys::signal::Signal;
use nodeweir_lab::*;

use super::raw::{self, Arrival, Wire};
use super::{OFF, ON, each_way};

const SEED: u64 = 0x6e77;
const PACKETS_OF_A_CONVERSATION: usize = 300;
const CLIENT_PORTS: std::ops::Range<u16> = 20_000..21_000;

/// One end of a conversation. Its host's own stack never sees the packets.
struct End {
    wire: Wire,
    own: SocketAddr,
    peer: SocketAddr,
}

impl End {
    fn new(host: &Host, own: SocketAddr, peer: SocketAddr) -> Self {
        Self { wire: Wire::new(host, Family::of(own.ip())), own, peer }
    }

    fn send(&self, packet: &[u8]) {
        self.wire.send(packet, self.peer.ip());
    }

    /// The next packet of the conversation.
    fn receive(&self) -> Arrival {
        std::iter::repeat_with(|| self.wire.receive()).find(|it| it.destination.port() == self.own.port()).unwrap()
    }

    /// Mostly an ordinary packet, and now and then one with something unusual in a header.
    fn packet(&self, dice: &mut Rng, tcp: Option<TcpHeader>, payload: usize, may_have_options: bool) -> Vec<u8> {
        let mut rarely = |value: u8, usual: u8| if dice.u8(..50) == 0 { value } else { usual };
        let hops = rarely(5, 64);
        let dscp = rarely(46, 0);
        let ecn = rarely(3, 2);
        let options = rarely(4 * u8::from(may_have_options), 0);
        let unchecked = rarely(1, 0);
        let mut ip = raw::ip_header(self.own.ip(), self.peer.ip());
        match &mut ip {
            IpHeaders::Ipv4(header, _) => {
                header.dscp = dscp.try_into().unwrap();
                header.ecn = ecn.try_into().unwrap();
                header.identification = dice.u16(1..);
                header.dont_fragment = dice.bool();
                header.time_to_live = hops;
                header.options = [1; 4][..options.into()].try_into().unwrap();
            }
            IpHeaders::Ipv6(header, _) => {
                header.flow_label = dice.u32(..1 << 20).try_into().unwrap();
                header.hop_limit = hops;
                header.traffic_class = dscp << 2 | ecn;
            }
        }
        let payload = Vec::from_iter((0..payload).map(|_| dice.u8(..)));
        if let Some(header) = tcp {
            return raw::segment(ip, self.own, self.peer, header, &payload);
        }
        let mut packet = Vec::new();
        PacketBuilder::ip(ip).udp(self.own.port(), self.peer.port()).write(&mut packet, &payload).unwrap();
        if unchecked == 1 && self.own.is_ipv4() {
            let end = packet.len() - payload.len();
            packet[end - 2..end].fill(0);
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
        let family = Family::of(to.ip());
        let dice = &mut Rng::with_seed(SEED);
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
            this.ends[from].send(&this.ends[from].packet(dice, (protocol == Tcp).then_some(header), 0, false));
            this.ends[1 - from].peer = this.ends[1 - from].receive().source;
        }
        this
    }

    /// Repeats the handshake's last segment, so that the agents admit the connection.
    fn warm_up(&self) {
        let header = TcpHeader { ack: true, acknowledgment_number: 1, ..TcpHeader::new(0, 0, 1, u16::MAX) };
        for End { wire, own, peer } in self.ends.iter().cycle().take(20) {
            wire.send(&raw::segment(raw::ip_header(own.ip(), peer.ip()), *own, *peer, header.clone(), &[]), peer.ip());
        }
    }

    fn run(&self) -> Vec<Vec<u8>> {
        let dice = &mut Rng::with_seed(SEED);
        let mut sent = [1, 1];
        // The taps have also heard the other conversations.
        self.ends.iter().for_each(|end| drop(end.wire.take()));
        let step = |number| {
            let from = dice.usize(..2);
            let payload = if dice.bool() { dice.usize(..4) } else { dice.usize(..1300) };
            let window = if dice.u8(..200) == 0 { 0 } else { u16::MAX };
            let mut header = TcpHeader::new(0, 0, sent[from], window);
            header.ack = true;
            header.psh = dice.bool();
            header.acknowledgment_number = sent[1 - from];
            let tcp = (self.protocol == Tcp).then_some(header);
            // The cache steps back after a segment that says nothing new, and gives up after one with IP options.
            let payload = payload.max(tcp.is_some().into());
            let may_have_options = tcp.is_none() || number > PACKETS_OF_A_CONVERSATION - 40;
            sent[from] += payload as u32;
            self.ends[from].send(&self.ends[from].packet(dice, tcp, payload, may_have_options));
            self.ends[1 - from].receive().frame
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
    let [a, b] = ["a", "b"].map(|name| cluster.node_with(name, Proxy::Nodeweir, &flags(OFF)));
    let client = a.pod("client");
    let near = a.pod("near");
    let far = b.pod("far");
    let outside = cluster.host("outside", Subnet::Far);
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
    [&client.host, &near, &far, &outside].into_iter().for_each(raw::deafen);
    let all = each_way().flat_map(|(family, protocol)| cases(family).map(|case| (protocol, case))).zip(CLIENT_PORTS);
    let conversations: Vec<_> = all
        .map(|((protocol, (from, to, server)), port)| Conversation::open(protocol, from, port, to, server))
        .collect();
    let expected: Vec<_> = conversations.iter().map(Conversation::run).collect();

    // With one node on, the other's kernel also checks the outer headers that the cache writes.
    let mut nodes = [a, b];
    // All five cases of both families cross the first node, and three of them cross the second.
    for (name, count, connections) in [("a", 1, 10.0), ("both", 2, 16.0)] {
        let nodes = &mut nodes[..count];
        for node in &mut *nodes {
            // It hands its connections back, so that they can start from the same numbers again.
            node.agent().signal(Signal::SIGTERM);
            node.agent.as_mut().unwrap().exit();
            node.start(Proxy::Nodeweir, &flags(ON));
        }
        let metric = |name| nodes.iter().map(|it| it.metric(&format!("nodeweir_fast_path_{name}"))).sum::<f64>();
        for protocol in [Tcp, Udp] {
            let chosen = || conversations.iter().zip(&expected).filter(|(it, _)| it.protocol == protocol);
            within(Duration::from_secs(20), || {
                chosen().filter(|_| protocol == Tcp).for_each(|(it, _)| it.warm_up());
                Some(metric("connections")).filter(|&it| protocol == Udp || it == connections).ok_or("not admitted")
            });
            let before = metric("hits");
            for (conversation, expected) in chosen() {
                for (number, (found, expected)) in conversation.run().iter().zip(expected).enumerate() {
                    assert_eq!(found, expected, "on {name}: packet {number} of {}", conversation.name);
                }
            }
            let hits = metric("hits") - before;
            let passages = connections * PACKETS_OF_A_CONVERSATION as f64;
            assert!(hits > passages / 4.0, "on {name}: {hits} hits of {passages} over {protocol:?}");
        }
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
