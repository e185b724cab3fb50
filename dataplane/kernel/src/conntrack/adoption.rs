//! Makes entries for the TCP connections that were opened before conntrack was on.

use std::io;

use nodeweir_link::netlink::{attribute, nested};
use nodeweir_link::tcp_sockets::TcpEnds;
use nodeweir_model::{Family, Protocol};

use super::attributes::{
    DESTINATION, DESTINATION_PORT, ORIGINAL, PROTOCOL_INFO, REPLY, SOURCE, SOURCE_PORT, STATUS, TCP_INFO, TCP_STATE,
    TIMEOUT, end, tuple,
};
use super::tcp::{self, BE_LIBERAL};
use super::{Conntrack, DELETE, ESTABLISHED, GET, UPDATE, ask_about};
use crate::Error;
use crate::netfilter::{self, family_number};

/// The kernel's default for an established connection: five days.
const SECONDS: u32 = 432_000;
/// Seen in both directions, assured and confirmed. An unanswered entry would expire after five minutes.
const ANSWERED: u32 = 0b1110;

/// What becomes of an entry that has the client and the server the other way round.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reversed {
    /// Conntrack has seen the connection open, and knows better.
    Keep,
    Replace,
}

impl Conntrack {
    pub fn adopt(&mut self, connections: &[TcpEnds], reversed: Reversed) -> Result<(), Error> {
        let outcome = connections.iter().try_for_each(|&it| self.adopt_one(it, reversed));
        outcome.map_err(Error::during("make a conntrack entry"))
    }

    fn adopt_one(&mut self, TcpEnds { client, server }: TcpEnds, reversed: Reversed) -> io::Result<()> {
        let family = Family::of(client.ip());
        let original = tuple(ORIGINAL, Protocol::Tcp, client, server);
        let mut is_reversed = false;
        let exists = ask_about(&mut self.reader, GET, family, &original, |entry| {
            let ends = |it| end(it, SOURCE, SOURCE_PORT).zip(end(it, DESTINATION, DESTINATION_PORT));
            is_reversed = entry.get(ORIGINAL).and_then(ends) == Some((server, client));
        })?;
        if exists && !(is_reversed && reversed == Reversed::Replace) {
            return Ok(());
        }
        // Conntrack has not seen the connection's window, and must not judge segments by it.
        let state = [attribute(TCP_STATE, &[ESTABLISHED]), tcp::flags(BE_LIBERAL, BE_LIBERAL)].concat();
        let entry = [
            original.clone(),
            tuple(REPLY, Protocol::Tcp, server, client),
            attribute(STATUS, &ANSWERED.to_be_bytes()),
            attribute(TIMEOUT, &SECONDS.to_be_bytes()),
            nested(PROTOCOL_INFO, &nested(TCP_INFO, &state)),
        ];
        let family = family_number(family);
        // One datagram for both, which leaves a packet little time to make the wrong entry again.
        let mut requests = if exists { netfilter::request(DELETE, family, 0, &original) } else { Vec::new() };
        requests.extend(netfilter::request(UPDATE, family, libc::NLM_F_CREATE | libc::NLM_F_EXCL, &entry.concat()));
        match self.writer.send_unacknowledged(&requests) {
            // It has ended meanwhile, or it has an entry that is translated.
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::AlreadyExists) => Ok(()),
            outcome => outcome,
        }
    }
}
