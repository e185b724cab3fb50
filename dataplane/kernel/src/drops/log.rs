//! Receives the packets that a table logs.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use etherparse::LaxIpSlice;
use nodeweir_link::netlink::{Attributes, Socket};
use nodeweir_model::drops::FlowEvent;
use nodeweir_model::{Family, Protocol};

use super::rules::{self, ADDRESSED, Drops, REPLY};
use crate::nft::{TableId, Value};
use crate::{Error, Nftables, nflog};

/// Enough for the IP header, some extension headers and the ports.
const COPIED_BYTES: u32 = 128;

pub struct DropLog {
    drops: Drops,
    socket: Socket,
    nftables: Nftables,
}

impl AsFd for DropLog {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl DropLog {
    pub fn open(nftables: Nftables, drops: Drops) -> Result<Self, Error> {
        Ok(Self { drops, socket: nflog::listen(drops.group, COPIED_BYTES)?, nftables })
    }

    /// Takes at most `limit` of the packets that wait, and does not wait for more.
    pub fn read(&mut self, limit: usize) -> Result<Vec<FlowEvent>, Error> {
        let mut found = Vec::new();
        let read = self.socket.receive(limit, |message| found.extend(flow_event(self.drops, message.attributes())));
        read.map_err(Error::during("read the logged packets"))?;
        for it in found.iter_mut().filter(|it| it.cause.is_some_and(|cause| cause.direction.is_some())) {
            let table = TableId { family: Family::of(it.client.ip()), name: self.drops.table };
            let key = Value::from(it.client).ip(it.server.ip()).port(it.server.port());
            it.addressed_to = self.nftables.endpoint_at(table, &ADDRESSED, key)?.unwrap_or(it.server);
        }
        Ok(found)
    }

    /// The packets that have found the backlog full since the last call.
    pub fn take_losses(&mut self) -> u32 {
        self.socket.take_losses()
    }
}

fn flow_event(drops: Drops, packet: Attributes) -> Option<FlowEvent> {
    let prefix = packet.text(libc::NFULA_PREFIX as u16)?;
    let label = prefix.trim_end_matches(REPLY);
    let cause = *drops.causes.iter().find(|&&cause| rules::label(cause) == label)?;
    let (protocol, source, destination) = ends(packet.get(libc::NFULA_PAYLOAD as u16)?.0)?;
    let (client, server) = if label == prefix { (source, destination) } else { (destination, source) };
    let [_, _, hook, _] = packet.array(libc::NFULA_PACKET_HDR as u16)?;
    Some(FlowEvent {
        cause: Some(cause),
        protocol,
        client,
        addressed_to: server,
        server,
        link: packet.array(libc::NFULA_IFINDEX_INDEV as u16).map_or(0, u32::from_be_bytes),
        is_to_node: i32::from(hook) == libc::NF_INET_LOCAL_IN,
    })
}

/// The protocol, the source and the destination.
fn ends(packet: &[u8]) -> Option<(u8, SocketAddr, SocketAddr)> {
    let (ip, _) = LaxIpSlice::from_slice(packet).ok()?;
    let payload = ip.payload();
    let protocol = ip.payload().ip_number.0;
    let has_ports = Protocol::from_number(protocol).is_some() && !payload.fragmented;
    let [a, b, c, d] = payload.payload.first_chunk().filter(|_| has_ports).copied().unwrap_or_default();
    let end = |ip, port| SocketAddr::new(ip, u16::from_be_bytes(port));
    Some((protocol, end(ip.source_addr(), [a, b]), end(ip.destination_addr(), [c, d])))
}

#[cfg(test)]
mod tests {
    use etherparse::PacketBuilder;
    use nodeweir_model::arbitrary::{noise, seeded};
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn a_packet_that_is_cut_short_keeps_its_ends(
            (from, to) in any::<([u8; 16], [u8; 16])>(),
            (from_port, to_port) in any::<(u16, u16)>(),
            payload in noise(300),
            length in 40..128_usize,
        ) {
            let mut packet = Vec::new();
            PacketBuilder::ipv6(from, to, 64).udp(from_port, to_port).write(&mut packet, &payload).unwrap();
            packet.truncate(length);
            let (from_port, to_port) = if length < 44 { (0, 0) } else { (from_port, to_port) };
            prop_assert_eq!(ends(&packet), Some((17, (from, from_port).into(), (to, to_port).into())));
        }
    }
}
