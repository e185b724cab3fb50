//! The client of rtnetlink. The modules for links, addresses and routes add its methods.

use std::fmt::Display;
use std::io;

use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use nodeweir_model::Family;

use super::message::Message;
use super::socket::{Bus, Consistency, Socket};
use crate::Error;

pub(crate) const BUFFER_BYTES: usize = 64 * 1024;
const DUMP_ATTEMPTS: usize = 20;

/// A routing socket. It stays bound to the network namespace in which it was opened.
pub struct Netlink(Socket);

impl Netlink {
    pub fn open() -> Result<Self, Error> {
        Socket::open(Bus::Route, BUFFER_BYTES).map(Self).map_err(Error::during("open a routing socket"))
    }

    /// Its dumps have only what matches the request's header.
    pub(crate) fn open_filtering() -> Result<Self, Error> {
        let this = Self::open()?;
        this.0.check_strictly().map_err(Error::during("ask for filtered dumps"))?;
        Ok(this)
    }

    pub(crate) fn ask(
        &mut self,
        operation: impl Display,
        request: RouteNetlinkMessage,
        flags: u16,
    ) -> Result<Vec<RouteNetlinkMessage>, Error> {
        let (answers, _) = self.exchange(request, NLM_F_ACK | flags, |_| true).map_err(Error::during(operation))?;
        Ok(answers)
    }

    /// Restarts a dump that a concurrent change has interrupted, since entries could be missing from it.
    pub(crate) fn dump(
        &mut self,
        operation: &str,
        request: RouteNetlinkMessage,
    ) -> Result<Vec<RouteNetlinkMessage>, Error> {
        self.dump_where(operation, request, |_| true)
    }

    /// Decodes only the answers that are `wanted`, since decoding is most of a dump's cost.
    pub(crate) fn dump_where(
        &mut self,
        operation: &str,
        request: RouteNetlinkMessage,
        wanted: impl Fn(Message) -> bool,
    ) -> Result<Vec<RouteNetlinkMessage>, Error> {
        for _ in 0..DUMP_ATTEMPTS {
            let (answers, consistency) =
                self.exchange(request.clone(), NLM_F_DUMP, &wanted).map_err(Error::during(operation))?;
            if consistency == Consistency::Consistent {
                return Ok(answers);
            }
        }
        Err(Error::during(operation)(io::Error::other("the list keeps changing")))
    }

    fn exchange(
        &mut self,
        request: RouteNetlinkMessage,
        flags: u16,
        wanted: impl Fn(Message) -> bool,
    ) -> io::Result<(Vec<RouteNetlinkMessage>, Consistency)> {
        let mut request = NetlinkMessage::from(request);
        request.header.flags = NLM_F_REQUEST | flags;
        request.finalize();
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);

        let mut answers = Vec::new();
        let consistency = self.0.ask_with_consistency(&bytes, |answer| {
            if wanted(answer)
                && let Some(answer) = answer.decode()
            {
                answers.push(answer);
            }
        })?;
        Ok((answers, consistency))
    }
}

pub(crate) fn address_family(family: Family) -> AddressFamily {
    match family {
        Family::V4 => AddressFamily::Inet,
        Family::V6 => AddressFamily::Inet6,
    }
}
