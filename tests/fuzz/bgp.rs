//! Whatever a router sends, and in whatever pieces, a session comes to the same end and has little to say.
#![no_main]

use std::sync::Arc;
use std::time::{Duration, Instant};

use nodeweir_model::bgp::{Introduction, NextHops, Offer, Peer, Phase, Router, Session};

fn outcome(pieces: std::slice::Chunks<u8>) -> Phase {
    let own = [192, 0, 2, 2].into();
    let peer = Peer {
        router: Router::Address([192, 0, 2, 1].into()),
        port: 179,
        source: None,
        own_asn: 4_200_000_000,
        router_asn: 64512,
        hold_seconds: 30,
        is_multihop: false,
        uses_bfd: false,
        password: None,
    };
    let routes = ["203.0.113.1/32", "2001:db8::1/128"].map(|prefix| (prefix.parse().unwrap(), Arc::default()));
    let offer = Offer { routes: Arc::new(routes.into()), is_complete: true };
    let hops = NextHops { v4: Some(own), v6: "2001:db8:1::2".parse().ok(), can_extend: true };
    let now = Instant::now();
    let mut session = Session::new(peer, Introduction { identifier: own, restart_seconds: 120 }, hops, &offer, now);
    let mut sent = 0;
    for piece in pieces.chain([&[][..]; 2]) {
        session.receive(piece, now);
        session.advance(&offer, now);
        sent += session.unsent().len();
        session.note_sent(session.unsent().len(), now);
    }
    assert!(sent < 1000);
    // No timer is so short that the agent would spin.
    assert!(session.deadline().is_none_or(|deadline| deadline >= now + Duration::from_secs(1)));
    session.phase()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    assert_eq!(outcome(bytes.chunks(usize::MAX)), outcome(bytes.chunks(7)));
});
