//! Whatever a router sends, a session answers with a few valid packets, and sets no timer that makes the agent spin.
#![no_main]

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use nodeweir_model::bfd::{Packet, Session};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut now = Instant::now();
    let mut session = Session::new(NonZeroU32::MIN, now);
    // Each packet comes after a byte that says how much time has passed.
    for step in bytes.chunks(25) {
        now += Duration::from_millis(50) * step[0].into();
        if let Some(packet) = Packet::read(&step[1..]) {
            assert_eq!(Packet::read(&packet.to_bytes()), Some(packet));
            session.receive(packet, now);
        }
        let answers = Vec::from_iter(std::iter::from_fn(|| session.advance(now, 1.0)).take(4));
        assert!(answers.len() < 4);
        for answer in answers {
            assert_eq!(Packet::read(&answer.to_bytes()), Some(answer));
            assert!(!(answer.is_poll && answer.is_final));
        }
        assert!(session.deadline().is_none_or(|deadline| deadline > now));
    }
});
