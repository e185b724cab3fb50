//! More live flows than the cache holds. The test plays both ends, since it could not open that many sockets.

use std::net::SocketAddr;
use std::time::Duration;

use etherparse::{PacketBuilder, TcpHeader};
use nodeweir_lab::*;

use super::raw::{self, Barrier, Wire};
use super::{cached_flow, node};

/// Those of five pods are more than the cache admits.
const CONNECTIONS_OF_A_POD: u16 = 6000;
const UDP_FLOWS_OF_A_POD: u16 = 1200;
/// Seven eighths of the records.
const ROOM_FOR_POOLS: f64 = 28_672.0;
const SERVER_PORT: u16 = 9000;

struct Crowd {
    clients: Vec<(Pod, Wire)>,
    server: (Pod, Wire),
    barrier: Barrier,
    /// Each end's next sequence number, which is the same on all connections.
    next: u32,
    sent: u64,
}

impl Crowd {
    fn new(node: &Node) -> Self {
        let member = |name: &str| {
            let pod = node.pod(name);
            pod.sh(&format!(
                "nft 'table inet tally {{ chain arrived {{ type filter hook input priority 0
                   meta l4proto {{ tcp, udp }} th dport {SERVER_PORT}-29999 counter drop; }}; }}'"
            ));
            let wire = Wire::new(&pod, V4);
            (pod, wire)
        };
        let clients = ["c1", "c2", "c3", "c4", "c5"].map(member).into();
        Self { clients, server: member("server"), barrier: Barrier::new(), next: 1, sent: 0 }
    }

    /// On each of `count` ports of every client, the two ends take turns to send `packets`, the client first.
    fn converse(&mut self, count: u16, packets: &[&dyn Fn(SocketAddr, SocketAddr) -> Vec<u8>]) {
        let server = (self.server.0.at(V4, SERVER_PORT), &self.server.1);
        for (pod, wire) in &self.clients {
            for port in 20_000..20_000 + count {
                let ends = [(pod.at(V4, port), wire), server];
                for (turn, packet) in packets.iter().enumerate() {
                    let [(from, wire), (to, _)] = [ends[turn % 2], ends[1 - turn % 2]];
                    wire.send(&packet(from, to), to.ip());
                    self.sent += 1;
                }
            }
        }
        self.barrier.wait();
    }

    fn connect(&mut self) {
        let syn = TcpHeader { syn: true, ..TcpHeader::new(0, 0, 0, u16::MAX) };
        let answer = TcpHeader { syn: true, ..acknowledgement(0, 1) };
        self.converse(
            CONNECTIONS_OF_A_POD,
            &[&segment(syn, &[]), &segment(answer, &[]), &segment(acknowledgement(1, 1), &[])],
        );
    }

    /// A question, an answer and its acknowledgement.
    fn use_connections(&mut self) {
        let next = self.next;
        self.next += 1;
        let question = segment(acknowledgement(next, next), b"?");
        let answer = segment(acknowledgement(next, next + 1), b"!");
        self.converse(CONNECTIONS_OF_A_POD, &[&question, &answer, &segment(acknowledgement(next + 1, next + 1), &[])]);
    }

    fn use_udp(&mut self) {
        self.converse(UDP_FLOWS_OF_A_POD, &[&datagram, &datagram, &datagram]);
    }

    fn arrived(&self) -> u64 {
        self.clients.iter().chain([&self.server]).map(|(pod, _)| pod.counted("arrived")).sum()
    }
}

fn acknowledgement(sequence: u32, acknowledgment_number: u32) -> TcpHeader {
    TcpHeader { ack: true, acknowledgment_number, ..TcpHeader::new(0, 0, sequence, u16::MAX) }
}

fn segment(header: TcpHeader, data: &'static [u8]) -> impl Fn(SocketAddr, SocketAddr) -> Vec<u8> {
    move |from, to| raw::segment(raw::ip_header(from.ip(), to.ip()), from, to, header.clone(), data)
}

fn datagram(from: SocketAddr, to: SocketAddr) -> Vec<u8> {
    let mut packet = Vec::new();
    PacketBuilder::ip(raw::ip_header(from.ip(), to.ip())).udp(from.port(), to.port()).write(&mut packet, b"x").unwrap();
    packet
}

#[test]
fn a_cache_that_is_full_of_live_flows_loses_no_packet_and_obeys_a_new_rule() {
    let cluster = Cluster::start();
    let node = node(&cluster, "a", &[]);
    node.sh("nft 'table inet tally { chain invalid { type filter hook prerouting priority -195; ct state invalid meta l4proto tcp counter; }; }'");
    let mut crowd = Crowd::new(&node);
    let metric = |name| node.metric(&format!("nodeweir_fast_path_{name}"));
    crowd.connect();
    within(Duration::from_secs(180), || {
        crowd.use_connections();
        let state = [metric("connections"), metric("entries")];
        if state[0] == ROOM_FOR_POOLS && state[1] > 55_000.0 { Ok(()) } else { Err(state) }
    });

    // These push out the flows of connections that conntrack is behind on.
    let hits = metric("hits");
    for _ in 0..2 {
        crowd.use_udp();
        crowd.use_connections();
    }
    assert!(metric("hits") > hits + 1000.0);
    assert_eq!((crowd.arrived(), node.counted("invalid")), (crowd.sent, 0));
    let (web, _) = &crowd.server;
    cached_flow(&crowd.clients[0].0, Tcp, web.at(V6, PORT), web, &[&node]);

    node.sh("nft 'table inet other { chain closed { type filter hook forward priority 5; drop; }; }'");
    eventually_eq(|| metric("entries"), 0.0);
    let before = crowd.arrived();
    crowd.use_connections();
    assert_eq!(crowd.arrived(), before);
}
