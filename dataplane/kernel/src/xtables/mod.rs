//! Enough of legacy iptables to take chains out, so that the image needs no iptables tools.

mod layout;
mod socket;

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::time::Duration;

use nodeweir_model::Family;

use self::layout::{BUILT_IN, Entry, HOOKS, NAME, POLICIES, SIZE, STARTS, bytes_at, parse};
use self::socket::{ENTRIES, INFO, Socket};
use crate::Error;

/// A name and a number, padded.
const HEADER: usize = 40;

/// An iptables chain, in either backend.
#[derive(Debug, Default)]
pub struct Chain {
    pub name: String,
    pub built_in: bool,
    pub drops_by_default: bool,
    pub jumps_to: Vec<String>,
}

pub struct LegacyTable {
    family: Family,
    name: &'static str,
    info: [u32; 13],
    entries: Vec<Entry>,
    /// The lock that iptables takes.
    _turn: Option<File>,
}

impl LegacyTable {
    /// `None` if nobody has used the table. Asking for it would create it.
    pub fn read(family: Family, name: &'static str) -> Result<Option<Self>, Error> {
        let list = format!("/proc/thread-self/net/{}_tables_names", if family == Family::V4 { "ip" } else { "ip6" });
        if !fs::read_to_string(list).is_ok_and(|names| names.lines().any(|it| it == name)) {
            return Ok(None);
        }
        let read = || {
            let (_turn, socket) = (wait_for_turn()?, Socket::open(family)?);
            let mut answer = named(name, &[0; 13]);
            socket.get(INFO, &mut answer)?;
            let info: [u32; 13] =
                std::array::from_fn(|at| u32::from_ne_bytes(bytes_at(&answer, NAME + 4 * at).unwrap_or_default()));
            let mut answer = named(name, &[info[SIZE], 0]);
            answer.resize(HEADER + info[SIZE] as usize, 0);
            socket.get(ENTRIES, &mut answer)?;
            let entries =
                parse(family, &info, &answer[HEADER..]).ok_or_else(|| io::Error::other("its entries are malformed"))?;
            Ok(Some(Self { family, name, info, entries, _turn }))
        };
        read().map_err(Error::during(format!("read iptables-legacy table {name} ({family})")))
    }

    fn target(&self, entry: &Entry) -> Option<&str> {
        let offset = u32::try_from(entry.verdict?.1).ok()?;
        Some(&self.entries[self.entries.binary_search_by_key(&offset, |it| it.offset).ok()?].chain)
    }

    pub fn chains(&self) -> Vec<Chain> {
        let chain = |entries: &[Entry]| {
            let (name, built_in) = (entries[0].chain.clone(), BUILT_IN.contains(&&*entries[0].chain));
            let jumps_to = entries
                .iter()
                .filter_map(|entry| self.target(entry))
                .filter(|to| *to != name)
                .map(Into::into)
                .collect();
            let drops_by_default = built_in && entries.iter().any(|entry| entry.refuses_all);
            Chain { name, built_in, drops_by_default, jumps_to }
        };
        self.entries.chunk_by(|a, b| a.chain == b.chain).map(chain).collect()
    }

    /// Atomically drops these chains and the jumps to them. Other rules keep their counters.
    pub fn write_without(&self, removed: &HashSet<&str>) -> Result<(), Error> {
        let stays = |entry: &Entry| {
            !removed.contains(&*entry.chain) && self.target(entry).is_none_or(|to| !removed.contains(to))
        };
        // A jump to a removed entry leads to the next entry that stays.
        let (mut moved, mut size) = (HashMap::new(), 0);
        for entry in &self.entries {
            moved.insert(entry.offset, size);
            size += if stays(entry) { entry.bytes.len() as u32 } else { 0 };
        }
        let moved = |offset: &u32| moved.get(offset).copied().unwrap_or(*offset);
        let kept: Vec<_> = self.entries.iter().enumerate().filter(|(_, entry)| stays(entry)).collect();

        let hooks = self.info[STARTS..POLICIES + 5].iter().map(moved);
        let header: Vec<_> =
            [self.info[HOOKS], kept.len() as u32, size].into_iter().chain(hooks).chain([0; 3]).collect();
        let mut request = named(self.name, &header);
        for (_, entry) in &kept {
            let start = request.len();
            request.extend(&entry.bytes);
            if let Some((at, offset @ 0..)) = entry.verdict {
                request[start + at..][..4].copy_from_slice(&moved(&(offset as u32)).to_ne_bytes());
            }
        }
        let write = || {
            let socket = Socket::open(self.family)?;
            let counters = socket.replace(request, self.entries.len())?;
            let kept_counters = kept.iter().flat_map(|&(index, _)| counters[index]);
            socket.add_counters(
                &named(self.name, &[kept.len() as u32, 0]).into_iter().chain(kept_counters).collect::<Vec<_>>(),
            )
        };
        write().map_err(Error::during(format!("write iptables-legacy table {} ({})", self.name, self.family)))
    }
}

fn wait_for_turn() -> io::Result<Option<File>> {
    let Ok(file) = File::open("/run/xtables.lock") else { return Ok(None) };
    for _ in 0..100 {
        if file.try_lock().is_ok() {
            return Ok(Some(file));
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    Err(io::Error::other("another program holds /run/xtables.lock"))
}

fn named(name: &str, numbers: &[u32]) -> Vec<u8> {
    name.bytes().chain(std::iter::repeat(0)).take(NAME).chain(numbers.iter().flat_map(|it| it.to_ne_bytes())).collect()
}
