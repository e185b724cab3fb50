//! Enough of ipset to find a set in use, to read its ports and to destroy it. The numbers are from `ip_set.h`.

use std::io;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use nodeweir_link::netlink::{self, Attributes, Socket, attribute};

use crate::Error;
use crate::netfilter;

const DESTROY: i32 = 3;
const LIST: i32 = 7;

const PROTOCOL: u16 = 1;
const NAME: u16 = 2;
const FLAGS: u16 = 6;
const HEADER: u16 = 7;
const ENTRIES: u16 = 8;
const PORT: u16 = 4;
const REFERENCES: u16 = 25;

const HEADERS_ONLY: u32 = 1 << 2;

/// Every kernel still speaks this version.
const VERSION: u8 = 6;
const IN_USE: i32 = 4100;
const RULES_FREED_WITHIN: Duration = Duration::from_secs(5);

pub struct Ipsets(Socket);

impl Ipsets {
    pub fn open() -> Result<Self, Error> {
        netfilter::socket().map(Self)
    }

    /// The name of a set to which a rule or another set refers.
    pub fn one_in_use(&mut self) -> Result<Option<String>, Error> {
        // A request would load the module, or run modprobe in vain each time.
        if !Path::new("/sys/module/ip_set").exists() && Path::new("/sys/module").exists() {
            return Ok(None);
        }
        let mut found = None;
        let flags = attribute(FLAGS | libc::NLA_F_NET_BYTEORDER as u16, &HEADERS_ONLY.to_be_bytes());
        let listed = self.ask(LIST, libc::NLM_F_DUMP, &flags, |set| {
            if set.get(HEADER).is_some_and(|header| header.array(REFERENCES) != Some([0; 4])) {
                found = Some(set.text(NAME).unwrap_or_default().into());
            }
        });
        listed.map(|()| found).map_err(Error::during("list ipsets"))
    }

    /// A set that does not exist has none.
    pub fn ports(&mut self, set: &str) -> Result<Vec<u16>, Error> {
        let mut ports = Vec::new();
        let listed = self.ask(LIST, libc::NLM_F_DUMP, &netlink::text(NAME, set), |part| {
            let Some(entries) = part.get(ENTRIES) else { return };
            ports.extend(entries.all().filter_map(|(_, entry)| entry.array(PORT)).map(u16::from_be_bytes));
        });
        listed.map(|()| ports).map_err(Error::during(format!("read ipset {set}")))
    }

    /// A set stays if a rule uses it. The kernel frees a deleted rule only after a moment, so this waits for that.
    pub fn destroy(&mut self, sets: impl IntoIterator<Item = String>) -> Result<(), Error> {
        let deadline = Instant::now() + RULES_FREED_WITHIN;
        for set in sets {
            while let Err(error) = self.ask(DESTROY, libc::NLM_F_ACK, &netlink::text(NAME, &set), |_| ()) {
                if error.raw_os_error() != Some(IN_USE) {
                    return Err(Error::during(format!("destroy ipset {set}"))(error));
                } else if Instant::now() > deadline {
                    break;
                }
                sleep(Duration::from_millis(20));
            }
        }
        Ok(())
    }

    /// Does nothing if the set does not exist.
    fn ask(&mut self, command: i32, flags: i32, subject: &[u8], mut each: impl FnMut(Attributes)) -> io::Result<()> {
        let attributes = [&attribute(PROTOCOL, &[VERSION]), subject].concat();
        let request = netfilter::request(netfilter::kind(libc::NFNL_SUBSYS_IPSET, command), 0, flags, &attributes);
        match self.0.ask(&request, |answer| each(answer.attributes())) {
            // A kernel without ipset answers EINVAL.
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EINVAL)) => Ok(()),
            outcome => outcome,
        }
    }
}
