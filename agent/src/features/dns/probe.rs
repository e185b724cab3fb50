//! Probes the cache, and tells the program whether queries may go there.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, UdpSocket};
use std::time::Instant;

use hickory_proto::ProtoError;
use hickory_proto::op::{Edns, Message, MessageType, OpCode, Query};
use hickory_proto::rr::{Name, RecordType};
use nodeweir_model::Family;
use nodeweir_model::watchdog::{Fault, PROBE_PERIOD, PROBE_TIMEOUT, Watchdog};
use prometheus_client::metrics::counter::Counter;
use tracing::{error, info, warn};

use super::program::Program;
use crate::runtime::metrics::By;
use crate::runtime::threads::lock;

/// `on_arrival` is called whenever a socket has begun to listen at the address.
pub fn keep_probing(cache: IpAddr, program: &Program, failovers: &By<2, Counter>, on_arrival: impl Fn()) {
    let mut was_listening = false;
    let family = Family::of(cache);
    let mut is_first_probe = true;
    let failovers = |cause| failovers.get_or_create_owned(&[("ip_family", family.name()), ("cause", cause)]);
    // Export the counters at zero, so that `rate()` sees their first increase.
    for cause in ["hung", "absent"] {
        failovers(cause);
    }
    // Until the first probe, keep the cache state that the previous agent left in the eBPF map.
    let mut watchdog = if lock(program).cache_answers(family) { Watchdog::TRUSTING } else { Watchdog::DISTRUSTING };
    loop {
        let started = Instant::now();
        let outcome = probe(cache);
        let is_listening = outcome != Err(Fault::Absent);
        if is_listening && !was_listening {
            on_arrival();
        }
        was_listening = is_listening;
        let changed = watchdog.observe(outcome);
        // Write the flag after every probe, because a change of the cluster DNS Service can reset it.
        if let Err(error) = lock(program).set_cache_answers(family, watchdog.trusts()) {
            error!("{error}");
        }
        match outcome {
            Ok(()) if changed => info!(%cache, "the DNS cache answers, and gets the pods' queries"),
            Err(fault) if changed => {
                let cause = if fault == Fault::Hung { "hung" } else { "absent" };
                warn!(%cache, cause, "the DNS cache has failed; the cluster DNS gets the pods' queries");
                failovers(cause).inc();
            }
            Err(_) if is_first_probe => {
                info!(%cache, "no DNS cache answers yet; the cluster DNS gets the pods' queries")
            }
            _ => {}
        }
        is_first_probe = false;
        std::thread::sleep(PROBE_PERIOD.saturating_sub(started.elapsed()));
    }
}

pub fn is_listening(cache: IpAddr) -> bool {
    probe(cache) != Err(Fault::Absent)
}

/// Asks a question that needs no upstream server. Any reply shows that the cache runs, so it is not parsed.
fn probe(cache: IpAddr) -> Result<(), Fault> {
    let exchange = || {
        // This fails unless the address is the node's, so a probe never leaves the node.
        let socket = UdpSocket::bind((cache, 0))?;
        socket.connect((cache, 53))?;
        socket.set_read_timeout(Some(PROBE_TIMEOUT))?;
        socket.send(&query(fastrand::u16(..)).map_err(io::Error::other)?)?;
        socket.recv(&mut [0; 512])
    };
    match exchange() {
        Ok(_) => Ok(()),
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) => Err(Fault::Hung),
        Err(_) => Err(Fault::Absent),
    }
}

/// A server must answer an unknown EDNS version itself, with BADVERS (RFC 6891, section 6.1.3).
fn query(id: u16) -> Result<Vec<u8>, ProtoError> {
    let mut edns = Edns::new();
    edns.set_version(1);
    let mut message = Message::new(id, MessageType::Query, OpCode::Query);
    message.add_query(Query::query(Name::from_ascii("localhost.")?, RecordType::A));
    message.set_edns(edns);
    message.to_vec()
}

#[test]
fn the_query_asks_for_localhost_in_edns_version_1_without_recursion() {
    let header = [0, 7, 0, 0, 0, 1, 0, 0, 0, 0, 0, 1];
    let question = b"\x09localhost\0\0\x01\0\x01";
    let edns = [0, 0, 41, 2, 0, 0, 1, 0, 0, 0, 0];
    assert_eq!(query(7).unwrap(), [&header[..], question, &edns].concat());
}
