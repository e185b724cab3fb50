//! Enough of ipset to read the ports in a set and to destroy it. The numbers are from `ip_set.h`.

use std::io;

use crate::Error;
use crate::message::{self, Attributes, attribute};
use crate::socket::Socket;

const DESTROY: i32 = 3;
const LIST: i32 = 7;

const PROTOCOL: u16 = 1;
const NAME: u16 = 2;
const ENTRIES: u16 = 8;
const PORT: u16 = 4;

/// Every kernel still speaks this version.
const VERSION: u8 = 6;

pub struct Ipsets(Socket);

impl Ipsets {
    pub fn open() -> Result<Self, Error> {
        Socket::open().map(Self)
    }

    /// A set that does not exist has none.
    pub fn ports(&mut self, set: &str) -> Result<Vec<u16>, Error> {
        let mut ports = Vec::new();
        let listed = self.ask(LIST, libc::NLM_F_DUMP, set, |part| {
            let entries = part.get(ENTRIES).into_iter().flat_map(Attributes::all);
            ports.extend(entries.filter_map(|(_, entry)| entry.array(PORT)).map(u16::from_be_bytes));
        });
        listed.map(|_| ports).map_err(Error::during(format!("read ipset {set}")))
    }

    /// Says whether it did. A set stays if a rule uses it.
    pub fn destroy(&mut self, set: &str) -> Result<bool, Error> {
        const IN_USE: i32 = 4100;
        match self.ask(DESTROY, libc::NLM_F_ACK, set, |_| ()) {
            Err(error) if error.raw_os_error() == Some(IN_USE) => Ok(false),
            outcome => outcome.map_err(Error::during(format!("destroy ipset {set}"))),
        }
    }

    /// Says whether the set exists.
    fn ask(&mut self, command: i32, flags: i32, set: &str, mut each: impl FnMut(Attributes)) -> io::Result<bool> {
        let attributes = [attribute(PROTOCOL, &[VERSION]), message::text(NAME, set)].concat();
        let request = message::request(message::kind(libc::NFNL_SUBSYS_IPSET, command), 0, flags, &attributes);
        match self.0.ask(&request, |answer| each(answer.attributes())) {
            // A kernel without ipset answers EINVAL.
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EINVAL)) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }
}
