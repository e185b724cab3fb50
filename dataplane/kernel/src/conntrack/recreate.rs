//! Recreates the entries of masqueraded connections, so that they survive a change of link.
//!
//! The kernel ends such a connection when its packets leave on another link, or when its link goes. An entry that we
//! make ourselves, with the same translation, has no link.

use std::io;
use std::net::{IpAddr, SocketAddr};

use nodeweir_link::netlink::{Attributes, attribute, nested};
use nodeweir_model::{Family, Protocol};

use super::announcement::{Announcement, flows_of};
use super::attributes::{
    DESTINATION, DESTINATION_PORT, ORIGINAL, PORTS, PROTOCOL, PROTOCOL_INFO, REPLY, SOURCE, SOURCE_PORT, TCP_INFO,
    TCP_STATE, TIMEOUT, ZONE, end, identity, tuple,
};
use super::tcp::{self, BE_LIBERAL};
use super::{Conntrack, DELETE, GET, UPDATE};
use crate::netfilter::{self, family_number};
use crate::{Announcer, Error};

// More attributes of a flow, then those of a translation, of its ports, and of a TCP connection.
const STATUS: u16 = 3;
const NEW_SOURCE: u16 = 6;
const MARK: u16 = 8;
const NEW_DESTINATION: u16 = 13;
const LABELS: u16 = 22;
const NEW_IPV4: u16 = 1;
const NEW_PORTS: u16 = 3;
const NEW_IPV6: u16 = 4;
const FIRST_PORT: u16 = 1;

impl Conntrack {
    /// Recreates the entries of the masqueraded connections whose server `moves`, and counts them.
    ///
    /// Each has no entry for some microseconds, and a packet that comes just then can reset it.
    pub fn recreate_masqueraded(
        &mut self,
        family: Family,
        announcer: &Announcer,
        moves: impl Fn(IpAddr) -> bool,
    ) -> Result<u64, Error> {
        let family = family_number(family);
        // One datagram for both, which keeps the gap short.
        let remake = |entry: Attributes| {
            let create = libc::NLM_F_CREATE | libc::NLM_F_EXCL;
            let copy = netfilter::request(UPDATE, family, create, &copy(entry, &moves)?);
            Some(([netfilter::request(DELETE, family, 0, &identity(entry)), copy].concat(), flows_of(entry)))
        };
        // Listed first, since the dump would otherwise meet our copies too.
        let mut requests = Vec::new();
        let dump = netfilter::request(GET, family, libc::NLM_F_DUMP, &[]);
        let listed = self.reader.ask(&dump, |entry| requests.extend(remake(entry.attributes())));
        listed.map_err(Error::during("list conntrack entries"))?;
        let mut recreated = 0;
        let mut failure = Ok(());
        let mut announcement = Announcement::new(announcer);
        for (request, flows) in requests {
            announcement.note(flows);
            match self.writer.send_unacknowledged(&request) {
                Ok(()) => recreated += 1,
                // It has ended meanwhile, or a packet has made it anew.
                Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::AlreadyExists) => {}
                Err(error) => failure = Err(error),
            }
        }
        failure.map(|()| recreated).map_err(Error::during("copy a conntrack entry"))
    }
}

/// The attributes that make the entry again, if its source is translated and its server `moves`.
fn copy(entry: Attributes, moves: impl Fn(IpAddr) -> bool) -> Option<Vec<u8>> {
    let original = entry.get(ORIGINAL)?;
    let reply = entry.get(REPLY)?;
    let protocol = Protocol::from_number(u8::from_be_bytes(original.get(PORTS)?.array(PROTOCOL)?))?;
    let ends = |tuple| end(tuple, SOURCE, SOURCE_PORT).zip(end(tuple, DESTINATION, DESTINATION_PORT));
    let (client, addressed) = ends(original)?;
    let (server, seen_as) = ends(reply)?;
    if client == seen_as || !moves(server.ip()) {
        return None;
    }

    // The kernel derives the reply's tuple from the untranslated one.
    let mut copy = [nested(ORIGINAL, original.0), tuple(REPLY, protocol, addressed, client)].concat();
    copy.extend(translation(NEW_SOURCE, seen_as));
    if addressed != server {
        copy.extend(translation(NEW_DESTINATION, server));
    }
    for (kind, value) in entry.all() {
        match kind {
            STATUS | TIMEOUT | MARK | ZONE | LABELS => copy.extend(attribute(kind, value.0)),
            PROTOCOL_INFO if protocol == Protocol::Tcp => {
                let state = attribute(TCP_STATE, value.get(TCP_INFO)?.get(TCP_STATE)?.0);
                // Conntrack has lost the connection's window, and must not judge segments by it.
                let flags = tcp::flags(BE_LIBERAL, BE_LIBERAL);
                copy.extend(nested(kind, &nested(TCP_INFO, &[state, flags].concat())));
            }
            PROTOCOL_INFO => copy.extend(nested(kind, value.0)),
            _ => {}
        }
    }
    Some(copy)
}

fn translation(kind: u16, to: SocketAddr) -> Vec<u8> {
    let address = match to.ip() {
        IpAddr::V4(ip) => attribute(NEW_IPV4, &ip.octets()),
        IpAddr::V6(ip) => attribute(NEW_IPV6, &ip.octets()),
    };
    nested(kind, &[address, nested(NEW_PORTS, &attribute(FIRST_PORT, &to.port().to_be_bytes()))].concat())
}
