//! Our entries in the kernel's table of IPv6 address labels (RFC 6724). No destination has our label.

use std::collections::BTreeSet;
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

pub fn labelled() -> Result<BTreeSet<Ipv6Addr>, Error> {
    let mut found = BTreeSet::new();
    let dump = request(libc::RTM_GETADDRLABEL, HEADER, libc::NLM_F_DUMP, &REST_OF_HEADER);
    let outcome = Socket::open(Bus::Route, BUFFER_BYTES).and_then(|mut socket| {
        socket.ask(&dump, |entry| {
            let attributes = Attributes(entry.attributes().0.get(REST_OF_HEADER.len()..).unwrap_or_default());
            if attributes.array(IFAL_LABEL) == Some(LABEL.to_ne_bytes()) {
                found.extend(attributes.array::<16>(IFAL_ADDRESS).map(Ipv6Addr::from));
            }
        })
    });
    outcome.map(|()| found).map_err(Error::during("list IPv6 address labels"))
}

pub fn label(address: Ipv6Addr) -> Result<(), Error> {
    change(libc::RTM_NEWADDRLABEL, address)
}

pub fn unlabel(address: Ipv6Addr) -> Result<(), Error> {
    change(libc::RTM_DELADDRLABEL, address)
}

fn change(kind: u16, address: Ipv6Addr) -> Result<(), Error> {
    let attributes = [attribute(IFAL_ADDRESS, &address.octets()), attribute(IFAL_LABEL, &LABEL.to_ne_bytes())];
    let body = [&REST_OF_HEADER[..], &attributes.concat()].concat();
    let request = request(kind, HEADER, libc::NLM_F_ACK | libc::NLM_F_REPLACE, &body);
    let outcome = Socket::open(Bus::Route, BUFFER_BYTES).and_then(|mut socket| socket.ask(&request, |_| ()));
    outcome.map_err(Error::during("change an IPv6 address label"))
}
