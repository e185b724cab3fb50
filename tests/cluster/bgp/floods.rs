//! A router that sends without end, reads nothing, or speaks nonsense.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicU32, Ordering};

use nodeweir_lab::bgp::Router;
use nodeweir_lab::*;

use super::{FLAGS, ips, shows, start};

const FULL_TABLE: u32 = 1_000_000;

fn message(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[0xff; 16][..], &(19 + body.len() as u16).to_be_bytes(), &[kind], body].concat()
}

/// Answers as AS 64512 with no capability and no hold time.
fn greet(listener: &TcpListener) -> TcpStream {
    let (mut stream, _) = within(std::time::Duration::from_secs(30), || listener.accept());
    stream.write_all(&[message(1, &[4, 0xfc, 0, 0, 0, 192, 0, 2, 1, 0]), message(4, &[])].concat()).unwrap();
    stream
}

/// One route with a path of its own, and a request for all of ours.
fn route(number: u32) -> Vec<u8> {
    let [_, a, b, c] = (number % FULL_TABLE + (1 << 16)).to_be_bytes();
    let update = [0, 0, 0, 18, 0x40, 1, 1, 0, 0x40, 2, 4, 2, 1, b, c, 0x40, 3, 4, 192, 0, 2, 1, 24, a, b, c];
    [message(2, &update), message(5, &[0, 1, 0, 1])].concat()
}

#[test]
fn no_router_can_grow_the_agent_or_hold_up_a_service() {
    let (cluster, _controller, client) = start();
    let router = Router::of_the_manual(&cluster.router);
    let node = cluster.node_with("a", Proxy::Nodeweir, &FLAGS);
    let web = node.pod("web");
    let rude = cluster.host("rude", Subnet::Near);
    let listener = rude.enter(|| TcpListener::bind(rude.at(V4, 179))).unwrap();
    listener.set_nonblocking(true).unwrap();
    cluster.peer("top", json!({"bfd": true}));
    cluster.peer("rude", json!({"peerAddress": rude.address(V4)}));
    let stream = greet(&listener);
    shows(&node, "top", json!({"bfd": "up"}));
    node.finds("bgp-peer/rude", "warning", &["lacks graceful restart"]);
    let come_and_go = |name| {
        let service = cluster.balancer(name, json!({}), &[&web]);
        let frontends = service.frontends();
        frontends.iter().for_each(|&to| client.reaches(Tcp, to, &["web"]));
        service.delete();
        router.routes(ips(frontends), &[]);
    };
    come_and_go("before");
    let memory = node.agent().memory("RssAnon");
    let routes = node.sh("ip route show table all | wc -l");

    let sent = AtomicU32::new(0);
    let flood = Background::start(move |_: &mut ()| {
        let first = sent.fetch_add(FULL_TABLE / 100, Ordering::Relaxed);
        (&stream).write_all(&Vec::from_iter((first..first + FULL_TABLE / 100).flat_map(route))).unwrap();
    });
    come_and_go("during");
    (0..10).for_each(|_| flood.advance(10));
    shows(&node, "rude", json!({"state": "established"}));
    let growth = node.agent().memory("RssAnon").saturating_sub(memory);
    assert!(growth < 2048, "it has grown by {growth} KiB");
    assert_eq!(node.sh("ip route show table all | wc -l"), routes);
    flood.finish();

    let mut stream = greet(&listener);
    stream.write_all(&[7; 100]).unwrap();
    node.agent().logs("a malformed message header");
    come_and_go("after");
    assert_eq!(node.metric(r#"nodeweir_bgp_session_losses_total{peer="top"}"#), 0.0);
}
