//! All rules of legacy iptables at one moment. They change without an event, so only a comparison shows it.

use std::{fs, io};

use nodeweir_model::Family;

use super::layout::{SIZE, bytes_at};
use super::socket::Socket;
use crate::{Error, Unsteady};

/// Reading costs the kernel a sum over all CPUs for each rule.
const MOST_BYTES: usize = 256 << 10;

#[derive(Default)]
pub struct LegacyRules {
    tables: Vec<Table>,
    /// What each rule has counted.
    packets: Vec<u64>,
}

#[derive(PartialEq, Eq)]
struct Table {
    family: Family,
    name: String,
    info: [u32; 13],
    /// With zeros for the counters.
    entries: Vec<u8>,
}

impl LegacyRules {
    /// `None` if they are too many to read often. It takes no lock, since the kernel replaces a table in one step.
    pub fn read() -> Result<Option<Self>, Error> {
        Self::read_tables().map_err(Error::during("read iptables-legacy"))
    }

    fn read_tables() -> io::Result<Option<Self>> {
        let mut this = Self::default();
        let mut bytes = 0;
        for family in Family::ALL {
            let names = table_names(family)?;
            if names.is_empty() {
                continue;
            }
            let socket = Socket::open(family)?;
            for name in names {
                let info = socket.info(&name)?;
                bytes += info[SIZE] as usize;
                if bytes > MOST_BYTES {
                    return Ok(None);
                }
                let mut entries = socket.entries(&name, &info)?;
                let packets = take_counters(family, &mut entries);
                this.packets.extend(packets.ok_or_else(|| io::Error::other("its entries are malformed"))?);
                this.tables.push(Table { family, name, info, entries });
            }
        }
        Ok(Some(this))
    }

    /// Other bytes could look like an extension's name, which errs on the safe side.
    pub fn unsteady(&self) -> Option<Unsteady> {
        let has_name = |name: &str| {
            // The name follows the high byte of a small size.
            let pattern = [b"\0", name.as_bytes(), b"\0"].concat();
            self.tables.iter().any(|table| table.entries.windows(pattern.len()).any(|bytes| bytes == pattern))
        };
        Unsteady::EXTENSIONS.into_iter().find(|(name, _)| has_name(name)).map(|(_, cause)| cause)
    }

    /// A counter that has fallen shows a rule that was taken out and put back. Flows may have passed in between.
    pub fn have_changed_since(&self, earlier: &Self) -> bool {
        self.tables != earlier.tables || self.packets.iter().zip(&earlier.packets).any(|(now, then)| now < then)
    }
}

/// The tables that somebody has used. Asking for any other would create it.
pub fn table_names(family: Family) -> io::Result<Vec<String>> {
    let list = format!("/proc/thread-self/net/{}_tables_names", if family == Family::V4 { "ip" } else { "ip6" });
    match fs::read_to_string(list) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        names => Ok(names?.lines().map(Into::into).collect()),
    }
}

/// Returns each entry's packets, and leaves zeros.
fn take_counters(family: Family, mut entries: &mut [u8]) -> Option<Vec<u64>> {
    let length_at = if family == Family::V4 { 90 } else { 142 };
    let counters_at = if family == Family::V4 { 96 } else { 152 };
    let mut packets = Vec::new();
    while !entries.is_empty() {
        let length = u16::from_ne_bytes(bytes_at(entries, length_at)?);
        let entry = entries.split_off_mut(..usize::from(length))?;
        packets.push(u64::from_ne_bytes(bytes_at(entry, counters_at)?));
        entry.get_mut(counters_at..counters_at + 16)?.fill(0);
    }
    Some(packets)
}
