//! Synchronous netlink sockets.

use std::fmt::Display;
use std::io;

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NetlinkBuffer, NetlinkDeserializable, NetlinkMessage,
    NetlinkPayload, NetlinkSerializable,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;
use nodeweir_model::Family;

use crate::Error;

pub(crate) const DATAGRAM: usize = 64 * 1024;
const DUMP_ATTEMPTS: usize = 20;

/// A routing socket. It stays bound to the network namespace in which it was opened.
pub struct Netlink(Connection);

impl Netlink {
    pub fn open() -> Result<Self, Error> {
        Connection::open(NETLINK_ROUTE).map(Self).map_err(Error::during("open a routing socket"))
    }

    pub(crate) fn ask(
        &mut self,
        operation: impl Display,
        request: RouteNetlinkMessage,
        flags: u16,
    ) -> Result<Vec<RouteNetlinkMessage>, Error> {
        self.0.ask(request, NLM_F_ACK | flags).map_err(Error::during(operation))
    }

    /// Restarts a dump that a concurrent change has interrupted, since entries could be missing from it.
    pub(crate) fn dump(
        &mut self,
        operation: &str,
        request: RouteNetlinkMessage,
    ) -> Result<Vec<RouteNetlinkMessage>, Error> {
        for _ in 0..DUMP_ATTEMPTS {
            if let (answers, true) = self.0.exchange(request.clone(), NLM_F_DUMP).map_err(Error::during(operation))? {
                return Ok(answers);
            }
        }
        Err(Error::during(operation)(io::Error::other("the list keeps changing")))
    }
}

pub(crate) struct Connection {
    socket: Socket,
    datagram: Vec<u8>,
}

impl Connection {
    pub fn open(protocol: isize) -> io::Result<Self> {
        Ok(Self { socket: Socket::new(protocol)?, datagram: Vec::with_capacity(DATAGRAM) })
    }

    pub fn ask<M: NetlinkSerializable + NetlinkDeserializable>(
        &mut self,
        request: M,
        flags: u16,
    ) -> io::Result<Vec<M>> {
        self.exchange(request, flags).map(|(answers, _)| answers)
    }

    /// The answers, and whether they are consistent.
    fn exchange<M: NetlinkSerializable + NetlinkDeserializable>(
        &mut self,
        request: M,
        flags: u16,
    ) -> io::Result<(Vec<M>, bool)> {
        let mut request = NetlinkMessage::new(Default::default(), NetlinkPayload::InnerMessage(request));
        request.header.flags = NLM_F_REQUEST | flags;
        request.finalize();
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
        self.socket.send(&bytes, 0)?;

        let mut answers = Vec::new();
        let mut consistent = true;
        loop {
            self.datagram.clear();
            self.socket.recv(&mut self.datagram, 0)?;
            for answer in messages(&self.datagram) {
                consistent &= answer.header.flags & NLM_F_DUMP_INTR == 0;
                match answer.payload {
                    NetlinkPayload::InnerMessage(answer) => answers.push(answer),
                    NetlinkPayload::Error(error) if error.code.is_some() => return Err(error.to_io()),
                    NetlinkPayload::Done(done) if done.code < 0 => {
                        return Err(io::Error::from_raw_os_error(-done.code));
                    }
                    _ => return Ok((answers, consistent)),
                }
            }
        }
    }
}

/// Skips what the parser does not understand, so that one exotic link does not hide the others.
pub(crate) fn messages<M: NetlinkDeserializable>(mut datagram: &[u8]) -> impl Iterator<Item = NetlinkMessage<M>> {
    let parts = std::iter::from_fn(move || {
        let length = NetlinkBuffer::new_checked(datagram).ok()?.length() as usize;
        let part = &datagram[..length];
        datagram = datagram.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(part)
    });
    parts.filter_map(|part| NetlinkMessage::deserialize(part).ok())
}

pub(crate) fn address_family(family: Family) -> AddressFamily {
    match family {
        Family::V4 => AddressFamily::Inet,
        Family::V6 => AddressFamily::Inet6,
    }
}
