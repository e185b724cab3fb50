//! Enough of legacy iptables to read it and to put chains in and take them out, so that the image needs no iptables tools.

mod extension;
mod layout;
mod recent;
mod rule;
mod snapshot;
mod socket;

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::time::Duration;

use nodeweir_model::Family;
use nodeweir_model::firewall::{Action, Condition, FirewallChain, FirewallRule, Hook, Opening, OpeningChain, Ruleset};

pub use self::extension::Extension;
use self::layout::{BUILT_IN, Entry, HOOKS, POLICIES, STARTS, parse};
pub use self::recent::recent_list;
pub use self::snapshot::LegacyRules;
use self::snapshot::table_names;
use self::socket::{Socket, named};
use crate::Error;

/// An iptables chain, in either backend.
#[derive(Debug, Default)]
pub struct ChainSummary {
    pub name: String,
    pub built_in: bool,
    pub drops_by_default: bool,
    pub jumps_to: Vec<String>,
}

/// An entry to be written.
struct Row<'a> {
    chain: &'a str,
    bytes: Vec<u8>,
    /// Where it has the offset to go on at, and the chain that this leads to. With none, it leads to the next entry.
    jump: Option<(usize, Option<&'a str>)>,
    /// Its index in the old table, where its counters are.
    old_index: Option<usize>,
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
        if !table_names(family).is_ok_and(|names| names.iter().any(|it| it == name)) {
            return Ok(None);
        }
        let read = || {
            let _turn = wait_for_turn()?;
            let socket = Socket::open(family)?;
            let info = socket.info(name)?;
            let entries = parse(family, &info, &socket.entries(name, &info)?)
                .ok_or_else(|| io::Error::other("its entries are malformed"))?;
            Ok(Some(Self { family, name, info, entries, _turn }))
        };
        read().map_err(Error::during(format!("read iptables-legacy table {name} ({family})")))
    }

    /// The other chain that the entry jumps to.
    fn target(&self, entry: &Entry) -> Option<&str> {
        let offset = u32::try_from(entry.verdict?.1).ok()?;
        let chain = &self.entries[self.entries.binary_search_by_key(&offset, |it| it.offset).ok()?].chain;
        (*chain != entry.chain).then_some(chain)
    }

    pub fn chains(&self) -> Vec<ChainSummary> {
        let chain = |entries: &[Entry]| {
            let name = entries[0].chain.clone();
            let built_in = BUILT_IN.contains(&&*entries[0].chain);
            let jumps_to = entries.iter().filter_map(|entry| self.target(entry)).map(Into::into).collect();
            let drops_by_default = built_in && entries.iter().any(|entry| entry.refuses_all);
            ChainSummary { name, built_in, drops_by_default, jumps_to }
        };
        self.entries.chunk_by(|a, b| a.chain == b.chain).map(chain).collect()
    }

    pub fn ruleset(&self) -> Ruleset {
        let decode = |entry| {
            rule::decode(self.family, entry, self.target(entry)).unwrap_or((vec![Condition::Unknown], Action::Accept))
        };
        // A chain ends with its policy, and a user's chain starts with its name.
        let chains = self.entries.chunk_by(|a, b| a.chain == b.chain).filter_map(|entries| {
            let (policy, entries) = entries.split_last()?;
            let rules = entries.get(usize::from(!BUILT_IN.contains(&&*policy.chain))..)?.iter().map(decode);
            let chain = FirewallChain {
                hook: [Hook::Input, Hook::Forward].into_iter().find(|hook| hook.built_in() == policy.chain),
                drops_by_policy: policy.refuses_all,
                rules: (1..)
                    .zip(rules)
                    .map(|(id, (conditions, action))| FirewallRule { id, conditions, action })
                    .collect(),
            };
            Some((policy.chain.clone(), chain))
        });
        Ruleset { chains: chains.collect() }
    }

    /// Atomically drops these chains and the jumps to them.
    pub fn write_without(&self, removed: &HashSet<&str>) -> Result<(), Error> {
        self.write(self.rows_without(removed))
    }

    /// Atomically writes the chain anew, with a jump to it before the built-in chain's rule with the index `jump_at`.
    pub fn write_with(&self, chain: OpeningChain, openings: &[Opening], jump_at: usize) -> Result<(), Error> {
        let mut rows = self.rows_without(&[chain.name].into());
        let built_in = chain.hook.built_in();
        let next = self.entries.iter().position(|entry| entry.chain == built_in).map(|first| first + jump_at);
        let (bytes, verdict_at) = rule::jump(self.family);
        let jump = Row { chain: built_in, bytes, jump: Some((verdict_at, Some(chain.name))), old_index: None };
        rows.insert(rows.partition_point(|row| row.old_index < next), jump);
        // The last entry ends the table.
        let end = rows.pop();
        let row = |bytes| Row { chain: chain.name, bytes, jump: None, old_index: None };
        rows.extend(rule::chain(self.family, chain.name, openings).into_iter().map(row).chain(end));
        self.write(rows)
    }

    fn rows_without(&self, removed: &HashSet<&str>) -> Vec<Row<'_>> {
        let stays = |entry: &Entry| {
            !removed.contains(&*entry.chain) && self.target(entry).is_none_or(|to| !removed.contains(to))
        };
        let rows = self.entries.iter().enumerate().filter(|(_, entry)| stays(entry)).map(|(index, entry)| Row {
            chain: &entry.chain,
            bytes: entry.bytes.clone(),
            jump: entry.verdict.filter(|&(_, verdict)| verdict >= 0).map(|(at, _)| (at, self.target(entry))),
            old_index: Some(index),
        });
        rows.collect()
    }

    /// The old rules keep their counters.
    fn write(&self, rows: Vec<Row>) -> Result<(), Error> {
        // For each chain, the offsets of its entries.
        let mut offsets = HashMap::<_, Vec<u32>>::new();
        let mut size = 0;
        for row in &rows {
            offsets.entry(row.chain).or_default().push(size);
            size += row.bytes.len() as u32;
        }
        let mut info = self.info;
        for (hook, own) in BUILT_IN.iter().enumerate().filter_map(|(hook, name)| Some((hook, offsets.get(name)?))) {
            info[STARTS + hook] = own[0];
            info[POLICIES + hook] = own[own.len() - 1];
        }
        let header = [&[info[HOOKS], rows.len() as u32, size], &info[STARTS..POLICIES + 5], &[0; 3]].concat();
        let mut request = named(self.name, &header);
        let mut next = 0;
        for Row { bytes, jump, .. } in &rows {
            let start = request.len();
            request.extend(bytes);
            next += bytes.len() as u32;
            if let Some((at, chain)) = jump {
                let to = chain.and_then(|chain| offsets.get(chain)?.get(1).copied()).unwrap_or(next);
                request[start + at..][..4].copy_from_slice(&to.to_ne_bytes());
            }
        }
        let write = || {
            let socket = Socket::open(self.family)?;
            let counters = socket.replace(request, self.entries.len())?;
            let kept_counters = rows.iter().flat_map(|row| row.old_index.map_or([0; 16], |index| counters[index]));
            socket.add_counters(
                &named(self.name, &[rows.len() as u32, 0]).into_iter().chain(kept_counters).collect::<Vec<_>>(),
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
