//! What conntrack knows of a TCP connection's windows, and how strictly it goes by them.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use nodeweir_link::netlink::{Attributes, attribute, nested};
use nodeweir_model::{Family, Protocol};

use super::attributes::{
    DESTINATION, DESTINATION_PORT, ORIGINAL, PROTOCOL_INFO, REPLY, SOURCE, SOURCE_PORT, TCP_INFO, TIMEOUT, end, filter,
    identity, tcp_state, tuple,
};
use super::{Conntrack, ESTABLISHED, GET, UPDATE, ask_about, dump};
use crate::Error;
use crate::netfilter::{self, family_number};

// Attributes of a TCP connection, each for the original direction and then for the reply.
const SCALES: [u16; 2] = [2, 3];
const FLAGS: [u16; 2] = [4, 5];

/// Conntrack accepts segments outside the window.
pub(super) const BE_LIBERAL: u8 = 0x08;
const DATA_UNACKNOWLEDGED: u8 = 0x10;
/// Conntrack has an acknowledgement by which to judge resets.
const KNOWS_ACK: u8 = 0x20;

/// One end's packets, as they arrive on the node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Direction {
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub window_scale: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TcpConnection {
    pub client: Direction,
    pub server: Direction,
    pub is_established: bool,
    pub is_liberal: bool,
    /// Until conntrack forgets it.
    pub time_left: Duration,
}

impl TcpConnection {
    fn read(entry: Attributes) -> Option<Self> {
        let info = entry.get(PROTOCOL_INFO)?.get(TCP_INFO)?;
        let direction = |tuple, scale| {
            Some(Direction {
                source: end(entry.get(tuple)?, SOURCE, SOURCE_PORT)?,
                destination: end(entry.get(tuple)?, DESTINATION, DESTINATION_PORT)?,
                window_scale: u8::from_be_bytes(info.array(scale)?),
            })
        };
        let [flags, _mask] = info.array(FLAGS[0])?;
        Some(Self {
            client: direction(ORIGINAL, SCALES[0])?,
            server: direction(REPLY, SCALES[1])?,
            is_established: tcp_state(entry) == Some(ESTABLISHED),
            is_liberal: flags & BE_LIBERAL != 0,
            time_left: Duration::from_secs(entry.array(TIMEOUT).map_or(0, u32::from_be_bytes).into()),
        })
    }
}

/// The attributes that give the bits of `mask` these values, in both directions.
pub(super) fn flags(values: u8, mask: u8) -> Vec<u8> {
    FLAGS.map(|direction| attribute(direction, &[values, mask])).concat()
}

impl Conntrack {
    /// In zone 0. The addresses are those of either direction's packets.
    pub fn tcp_connection(
        &mut self,
        source: SocketAddr,
        destination: SocketAddr,
    ) -> Result<Option<TcpConnection>, Error> {
        let key = tuple(ORIGINAL, Protocol::Tcp, source, destination);
        let mut found = None;
        let read = |entry: Attributes| found = TcpConnection::read(entry);
        ask_about(&mut self.reader, GET, Family::of(source.ip()), &key, read)
            .map_err(Error::during("read a conntrack entry"))?;
        Ok(found)
    }

    /// Whether the entry's deletion would have an event. That is settled when an entry is made.
    pub fn reports_deletion(&mut self, connection: &TcpConnection) -> Result<bool, Error> {
        let Direction { source, destination, .. } = connection.client;
        let key = tuple(ORIGINAL, Protocol::Tcp, source, destination);
        // This update changes nothing. Its echo is an event, so only an entry that has events sends one.
        let flags = libc::NLM_F_ACK | libc::NLM_F_ECHO;
        let request = netfilter::request(UPDATE, family_number(Family::of(source.ip())), flags, &key);
        let mut is_echoed = false;
        match self.writer.ask(&request, |_| is_echoed = true) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            outcome => outcome.map(|()| is_echoed).map_err(Error::during("ask a conntrack entry for an event")),
        }
    }

    pub fn has_tcp_connection(
        &mut self,
        family: Family,
        is_wanted: impl Fn(&TcpConnection) -> bool,
    ) -> Result<bool, Error> {
        let mut is_found = false;
        dump(&mut self.reader, family, &filter(Protocol::Tcp, None), |entry| {
            is_found |= TcpConnection::read(entry).is_some_and(|it| is_wanted(&it));
            Ok(())
        })?;
        Ok(is_found)
    }

    /// Makes conntrack stop judging by their windows the connections that are `out_of_date`.
    pub fn make_liberal(&mut self, family: Family, out_of_date: impl Fn(&TcpConnection) -> bool) -> Result<(), Error> {
        let flags = flags(BE_LIBERAL, BE_LIBERAL | DATA_UNACKNOWLEDGED | KNOWS_ACK);
        let change = nested(PROTOCOL_INFO, &nested(TCP_INFO, &flags));
        dump(&mut self.reader, family, &filter(Protocol::Tcp, None), |entry| {
            if TcpConnection::read(entry).is_some_and(|it| out_of_date(&it)) {
                ask_about(&mut self.writer, UPDATE, family, &[identity(entry), change.clone()].concat(), |_| ())?;
            }
            Ok(())
        })
    }
}
