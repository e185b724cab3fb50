//! Lists the connections that conntrack knows.

use std::net::{IpAddr, SocketAddr};

use nodeweir_model::Family;

use super::{Conntrack, ORIGINAL, PORTS, PROTOCOL, REPLY, SOURCE, SOURCE_PORT, address, dump, end};
use crate::Error;
use crate::message::Attributes;

const LABELS: u16 = 22;

/// One connection, after translation.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub client: IpAddr,
    pub server: SocketAddr,
    /// IP's number for it.
    pub protocol: u8,
    pub labels: u128,
}

impl Conntrack {
    pub fn for_each(&mut self, family: Family, mut each: impl FnMut(Entry)) -> Result<(), Error> {
        dump(&mut self.reader, family, &[], |attributes| {
            entry(attributes).into_iter().for_each(&mut each);
            Ok(())
        })
    }
}

fn entry(attributes: Attributes) -> Option<Entry> {
    let original = attributes.get(ORIGINAL)?;
    Some(Entry {
        client: address(original, SOURCE)?,
        server: end(attributes.get(REPLY)?, SOURCE, SOURCE_PORT)?,
        protocol: u8::from_be_bytes(original.get(PORTS)?.array(PROTOCOL)?),
        labels: attributes.array(LABELS).map_or(0, u128::from_le_bytes),
    })
}
