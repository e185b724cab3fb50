//! Probes the cache, and tells the program whether queries may go there.

use std::io::ErrorKind;
use std::net::{IpAddr, UdpSocket};
use std::time::Instant;

use nodeweir_model::Family;
use nodeweir_model::watchdog::{Fault, PROBE_PERIOD, PROBE_TIMEOUT, Watchdog};
use prometheus_client::metrics::counter::Counter;
use tracing::{error, info, warn};

use super::program::Program;
use crate::runtime::metrics::By;
use crate::runtime::threads::lock;

pub fn keep_probing(cache: IpAddr, program: &Program, failovers: &By<2, Counter>) {
    let family = Family::of(cache);
    let mut first = true;
    let failovers = |cause| failovers.get_or_create_owned(&[("ip_family", family.name()), ("cause", cause)]);
    // Export the counters at zero, so that `rate()` sees their first increase.
    let _ = ["hung", "absent"].map(failovers);
    // Until the first probe, keep the cache state that the previous agent left in the eBPF map.
    let mut watchdog = Watchdog::new(lock(program).cache_answers(family));
    loop {
        let started = Instant::now();
        let outcome = probe(cache);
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
            Err(_) if first => info!(%cache, "no DNS cache answers yet; the cluster DNS gets the pods' queries"),
            _ => {}
        }
        first = false;
        std::thread::sleep(PROBE_PERIOD.saturating_sub(started.elapsed()));
    }
}

/// Asks a question that needs no upstream server. Any answer will do.
fn probe(cache: IpAddr) -> Result<(), Fault> {
    let exchange = || {
        // This fails unless the address is the node's, so a probe never leaves the node.
        let socket = UdpSocket::bind((cache, 0))?;
        socket.connect((cache, 53))?;
        socket.set_read_timeout(Some(PROBE_TIMEOUT))?;
        socket.send(&query(fastrand::u16(..)))?;
        socket.recv(&mut [0; 512])
    };
    exchange().map(drop).map_err(|error| match error.kind() {
        ErrorKind::WouldBlock | ErrorKind::TimedOut => Fault::Hung,
        _ => Fault::Absent,
    })
}

/// A server must answer an unknown EDNS version itself, with BADVERS (RFC 6891, section 6.1.3).
fn query(id: u16) -> Vec<u8> {
    let header = [0, 0, 0, 1, 0, 0, 0, 0, 0, 1];
    let address_of_localhost = b"\x09localhost\0\0\x01\0\x01";
    let edns_version_1 = [0, 0, 41, 2, 0, 0, 1, 0, 0, 0, 0];
    [&id.to_be_bytes()[..], &header, address_of_localhost, &edns_version_1].concat()
}
