//! Keeps the kernel from choosing some IPv6 addresses as a source. It prefers a source whose label is that of the
//! destination (RFC 6724), and no destination has ours. In IPv4 it takes a link's first address anyway.

use std::collections::BTreeSet;
use std::io;
use std::net::Ipv6Addr;

use crate::Error;
use crate::netlink::{Attributes, BUFFER_BYTES, Bus, Socket, attribute, request};

const LABEL: u32 = 0x6e77;
// From `if_addrlabel.h`.
const HEADER: [u8; 4] = [libc::AF_INET6 as u8, 0, 128, 0];
/// It has the link and a sequence number.
const REST_OF_HEADER: [u8; 8] = [0; 8];
const IFAL_ADDRESS: u16 = 1;
const IFAL_LABEL: u16 = 2;

/// Gives just these addresses our label.
pub fn shun_sources(wanted: &BTreeSet<Ipv6Addr>) -> Result<(), Error> {
    let write = || {
        let mut socket = Socket::open(Bus::Route, BUFFER_BYTES)?;
        let present = read(&mut socket)?;
        let added = wanted.difference(&present).map(|address| (libc::RTM_NEWADDRLABEL, address));
        let deleted = present.difference(wanted).map(|address| (libc::RTM_DELADDRLABEL, address));
        added.chain(deleted).try_for_each(|(kind, address)| {
            let attributes = [attribute(IFAL_ADDRESS, &address.octets()), attribute(IFAL_LABEL, &LABEL.to_ne_bytes())];
            let body = [&REST_OF_HEADER[..], &attributes.concat()].concat();
            socket.ask(&request(kind, HEADER, libc::NLM_F_ACK | libc::NLM_F_REPLACE, &body), |_| ())
        })
    };
    write().map_err(Error::during("set IPv6 address labels"))
}

fn read(socket: &mut Socket) -> io::Result<BTreeSet<Ipv6Addr>> {
    let mut found = BTreeSet::new();
    socket.ask(&request(libc::RTM_GETADDRLABEL, HEADER, libc::NLM_F_DUMP, &REST_OF_HEADER), |entry| {
        let attributes = Attributes(entry.attributes().0.get(REST_OF_HEADER.len()..).unwrap_or_default());
        if attributes.array(IFAL_LABEL) == Some(LABEL.to_ne_bytes()) {
            found.extend(attributes.array::<16>(IFAL_ADDRESS).map(Ipv6Addr::from));
        }
    })?;
    Ok(found)
}
