//! Lists the connections that conntrack knows, and deletes chosen ones.

use std::net::{IpAddr, SocketAddr};

use nodeweir_link::netlink::Attributes;
use nodeweir_model::Family;

use super::attributes::{
    DESTINATION, DESTINATION_PORT, ORIGINAL, PORTS, PROTOCOL, REPLY, SOURCE, SOURCE_PORT, STATUS, TIME_WAIT, address,
    end, tcp_state,
};
use super::{Conntrack, dump};
use crate::{Announcer, Error};

const MARK: u16 = 8;
const LABELS: u16 = 22;
const ASSURED: u32 = 1 << 2;
const CLOSE: u8 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The kernel drops such an entry when it needs the room.
    Unassured,
    Assured,
    /// A TCP connection that has ended.
    Ended,
}

/// One connection.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub client: IpAddr,
    pub client_port: u16,
    /// The client's address after translation.
    pub source: IpAddr,
    pub addressed_to: SocketAddr,
    /// After translation.
    pub server: SocketAddr,
    pub stage: Stage,
    /// IP's number for it.
    pub protocol: u8,
    pub mark: u32,
    pub labels: u128,
}

impl Conntrack {
    pub fn for_each(&mut self, family: Family, mut each: impl FnMut(Entry)) -> Result<(), Error> {
        dump(&mut self.reader, family, &[], |attributes| {
            if let Some(entry) = entry(attributes) {
                each(entry);
            }
            Ok(())
        })
    }

    /// Returns how many it has deleted.
    pub fn delete_where(
        &mut self,
        family: Family,
        announcer: &Announcer,
        is_unwanted: impl Fn(Entry) -> bool,
    ) -> Result<u64, Error> {
        self.delete(family, &[], announcer, |attributes| entry(attributes).is_some_and(&is_unwanted))
    }
}

fn entry(attributes: Attributes) -> Option<Entry> {
    let original = attributes.get(ORIGINAL)?;
    let stage = match tcp_state(attributes) {
        Some(TIME_WAIT | CLOSE) => Stage::Ended,
        _ if attributes.array(STATUS).map_or(0, u32::from_be_bytes) & ASSURED != 0 => Stage::Assured,
        _ => Stage::Unassured,
    };
    Some(Entry {
        stage,
        addressed_to: end(original, DESTINATION, DESTINATION_PORT)?,
        client: address(original, SOURCE)?,
        client_port: end(original, SOURCE, SOURCE_PORT)?.port(),
        source: address(attributes.get(REPLY)?, DESTINATION)?,
        mark: attributes.array(MARK).map_or(0, u32::from_be_bytes),
        server: end(attributes.get(REPLY)?, SOURCE, SOURCE_PORT)?,
        protocol: u8::from_be_bytes(original.get(PORTS)?.array(PROTOCOL)?),
        labels: attributes.array(LABELS).map_or(0, u128::from_le_bytes),
    })
}
