//! A reply is read within its bounds, to any depth.
#![no_main]

#[expect(dead_code, reason = "requests are not fuzzed")]
#[path = "../../dataplane/link/src/netlink/message.rs"]
mod message;

use message::{Attributes, Message};

fn walk(attributes: Attributes) {
    let mut read = 0;
    for (kind, value) in attributes.all() {
        read += 4 + value.0.len();
        assert!(attributes.text(kind).is_none_or(|text| text.len() < attributes.0.len()));
        walk(value);
    }
    assert!(read <= attributes.0.len());
}

libfuzzer_sys::fuzz_target!(|datagram: &[u8]| {
    for message in Message::all(datagram) {
        match message.outcome() {
            Some(outcome) => assert!(outcome.err().is_none_or(|error| error.raw_os_error() > Some(0))),
            None => walk(message.attributes()),
        }
    }
});
