//! Asks the cache a question that needs no upstream.

use std::io::ErrorKind;
use std::net::{IpAddr, UdpSocket};

use nodeweir_model::watchdog::{Fault, PROBE_TIMEOUT};

/// Any answer will do.
pub fn probe(cache: IpAddr) -> Result<(), Fault> {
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
