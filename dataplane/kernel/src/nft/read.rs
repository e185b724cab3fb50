//! What nftables holds. The numbers are attributes from `nf_tables.h`.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::time::Duration;

use nodeweir_link::netlink::{self, Attributes, attribute, nested};

use super::set::NOTE;
use super::shape::{ChainShape, SetShape};
use super::{Chain, Data, Element, Nftables, Set, TableId, Value, Verdict, endpoint, kind};
use crate::Error;
use crate::netfilter::{self, family_number};

pub(super) const DORMANT: u32 = 0x1;

/// A chain of any program.
pub struct ChainInfo {
    pub table: String,
    pub name: String,
    pub hook: Option<u32>,
    /// The chain drops packets by its policy, or by an unconditional rule.
    pub drops_by_default: bool,
}

pub struct Jump {
    pub from: String,
    pub handle: u64,
    pub to: String,
}

impl Nftables {
    pub(crate) fn exists(&self, table: TableId) -> Result<bool, Error> {
        Ok(!self.names(table, libc::NFT_MSG_GETTABLE, 1)?.is_empty())
    }

    pub(crate) fn has_set(&self, table: TableId, set: &Set) -> Result<bool, Error> {
        Ok(self.names(table, libc::NFT_MSG_GETSET, 2)?.iter().any(|name| name == set.name))
    }

    /// It exists, and is not dormant.
    pub(super) fn is_awake(&self, table: TableId) -> Result<bool, Error> {
        Ok(self.table_flags(table)?.is_some_and(|flags| flags & DORMANT == 0))
    }

    /// `None` if there is no such table.
    pub(super) fn table_flags(&self, table: TableId) -> Result<Option<u32>, Error> {
        let mut flags = None;
        self.dump(table, libc::NFT_MSG_GETTABLE, &[], |table| flags = table.array(2).map(u32::from_be_bytes))?;
        Ok(flags)
    }

    pub(crate) fn set_names(&self, table: TableId) -> Result<HashSet<String>, Error> {
        self.names(table, libc::NFT_MSG_GETSET, 2).map(HashSet::from_iter)
    }

    /// The names of every program's tables, except dormant ones. `family` is netfilter's number for it.
    pub(crate) fn active_tables(&self, family: u8) -> Result<Vec<String>, Error> {
        let read = |table: Attributes| {
            table
                .text(1)
                .filter(|_| table.array(2).is_some_and(|it| u32::from_be_bytes(it) & DORMANT == 0))
                .map(Into::into)
        };
        let request = netfilter::request(kind(libc::NFT_MSG_GETTABLE), family, libc::NLM_F_DUMP, &[]);
        let mut names = Vec::new();
        let listed = self.ask(&request, |answer| names.extend(read(answer.attributes())));
        listed.map(|()| names).map_err(Error::during("list nftables tables"))
    }

    /// `family` is netfilter's number for it.
    pub(crate) fn chains(&self, family: u8) -> Result<Vec<ChainInfo>, Error> {
        let read = |chain: Attributes| {
            Some(ChainInfo {
                table: chain.text(1)?.into(),
                name: chain.text(3)?.into(),
                hook: chain.get(4).and_then(|hook| hook.array(1)).map(u32::from_be_bytes),
                drops_by_default: chain.array(5) == Some(libc::NF_DROP.to_be_bytes()),
            })
        };
        let request = netfilter::request(kind(libc::NFT_MSG_GETCHAIN), family, libc::NLM_F_DUMP, &[]);
        let mut chains = Vec::new();
        self.ask(&request, |answer| chains.extend(read(answer.attributes())))
            .map_err(Error::during("list nftables chains"))?;
        for chain in chains.iter_mut().filter(|chain| chain.hook.is_some()) {
            let place = [netlink::text(1, &chain.table), netlink::text(2, &chain.name)].concat();
            let request = netfilter::request(kind(libc::NFT_MSG_GETRULE), family, libc::NLM_F_DUMP, &place);
            let listed = self.ask(&request, |rule| chain.drops_by_default |= refuses_all(rule.attributes()));
            listed.map_err(Error::during("list nftables rules"))?;
        }
        Ok(chains)
    }

    pub(crate) fn jumps(&self, table: TableId) -> Result<Vec<Jump>, Error> {
        let read = |rule: Attributes| {
            let to = expressions(rule, "immediate").find_map(|immediate| immediate.get(2)?.get(2)?.text(2))?;
            Some(Jump { from: rule.text(2)?.into(), handle: u64::from_be_bytes(rule.array(3)?), to: to.into() })
        };
        let mut jumps = Vec::new();
        self.dump(table, libc::NFT_MSG_GETRULE, &[], |rule| jumps.extend(read(rule))).map(|()| jumps)
    }

    /// Whether any base chain of the table has a rule.
    pub(crate) fn has_base_rules(&self, table: TableId) -> Result<bool, Error> {
        let mut hooked = Vec::<String>::new();
        self.dump(table, libc::NFT_MSG_GETCHAIN, &[], |chain| {
            if chain.get(4).is_some()
                && let Some(name) = chain.text(3)
            {
                hooked.push(name.into());
            }
        })?;
        for chain in &hooked {
            if self.count_rules(table, chain)? > 0 {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether the kernel has a chain with the same name and the same number of rules.
    pub(crate) fn has_chain(&self, table: TableId, chain: &Chain) -> Result<bool, Error> {
        Ok(self.count_rules(table, &chain.name)? == chain.rules.len())
    }

    pub(crate) fn count_rules(&self, table: TableId, chain: &str) -> Result<usize, Error> {
        let mut rules = 0;
        self.dump(table, libc::NFT_MSG_GETRULE, &netlink::text(2, chain), |_| rules += 1).map(|()| rules)
    }

    pub(crate) fn has_element(&self, table: TableId, set: &Set, element: &Element) -> Result<bool, Error> {
        let agrees = |found: Attributes| {
            let data = found.get(2);
            Some(match &element.data {
                Data::None | Data::RangeEnd | Data::Timeout { .. } => true,
                Data::Value(value) | Data::Record { value, .. } => data?.get(1)?.0 == value.as_bytes(),
                Data::Verdict(Verdict::Goto(chain) | Verdict::Jump(chain)) => data?.get(2)?.text(2)? == chain,
                Data::Verdict(_) => data?.get(2)?.text(2).is_none(),
            })
        };
        Ok(self.look_up(table, set, element.key, agrees)? == Some(true))
    }

    /// Whether a set of ranges has these starts and ends, and no others.
    pub(crate) fn has_ranges(
        &self,
        table: TableId,
        set: &Set,
        wanted: impl Iterator<Item = Element>,
    ) -> Result<bool, Error> {
        let mut found: HashSet<(Vec<u8>, bool)> = HashSet::new();
        self.dump_elements(table, set, |key, element| {
            let flags: u32 = element.array(3).map_or(0, u32::from_be_bytes);
            found.insert((key.to_vec(), flags & libc::NFT_SET_ELEM_INTERVAL_END as u32 != 0));
        })?;
        Ok(found == wanted.map(|it| (it.key.as_bytes().to_vec(), matches!(it.data, Data::RangeEnd))).collect())
    }

    /// What a map of endpoints has for this key.
    pub(crate) fn endpoint_at(&self, table: TableId, map: &Set, key: Value) -> Result<Option<SocketAddr>, Error> {
        self.look_up(table, map, key, |element| endpoint(element.get(2)?.get(1)?.0))
    }

    /// What a map of numbers has for this key.
    pub(crate) fn number_at(&self, table: TableId, map: &Set, key: Value) -> Result<Option<u32>, Error> {
        self.look_up(table, map, key, |element| element.get(2)?.array(1).map(u32::from_ne_bytes))
    }

    /// The packets that an element has counted, or 0 if there is no such element.
    pub(crate) fn count_at(&self, table: TableId, set: &Set, key: Value) -> Result<u64, Error> {
        self.look_up(table, set, key, packets).map(Option::unwrap_or_default)
    }

    /// `read` gets the element, and is not called if there is no such element.
    fn look_up<T>(
        &self,
        table: TableId,
        set: &Set,
        key: Value,
        read: impl Fn(Attributes) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let key = nested(3, &nested(1, &nested(1, &attribute(1, key.as_bytes()))));
        let filter = [netlink::text(2, set.name), key].concat();
        let mut found = None;
        let each = |list: Attributes| found = list.get(3).and_then(|all| read(all.get(1)?));
        self.read(family_number(table.family), table.name, libc::NFT_MSG_GETSETELEM, libc::NLM_F_ACK, &filter, each)?;
        Ok(found)
    }

    /// Streams the key of each element that counts packets, and its count.
    pub(crate) fn counts(&self, table: TableId, set: &Set, mut each: impl FnMut(&[u8], u64)) -> Result<(), Error> {
        self.dump_elements(table, set, |key, element| {
            if let Some(packets) = packets(element) {
                each(key, packets);
            }
        })
    }

    /// Streams the key of each element, and its value if it has one. A set that does not exist has no elements.
    pub(crate) fn elements(
        &self,
        table: TableId,
        set: &Set,
        mut each: impl FnMut(&[u8], Option<&[u8]>),
    ) -> Result<(), Error> {
        self.dump_elements(table, set, |key, element| each(key, element.get(2).and_then(|it| Some(it.get(1)?.0))))
    }

    /// Streams the key of each element that has a timeout, and the time that it has left.
    pub(crate) fn expiring_elements(
        &self,
        table: TableId,
        set: &Set,
        mut each: impl FnMut(&[u8], Duration),
    ) -> Result<(), Error> {
        self.dump_elements(table, set, |key, element| {
            if let Some(left) = time_left(element) {
                each(key, left);
            }
        })
    }

    /// Streams the key, the time left and the note of each element that has those.
    pub(crate) fn noted_elements(
        &self,
        table: TableId,
        set: &Set,
        mut each: impl FnMut(&[u8], Duration, &str),
    ) -> Result<(), Error> {
        self.dump_elements(table, set, |key, element| {
            if let (Some(left), Some(Attributes([NOTE, _, note @ ..]))) = (time_left(element), element.get(6))
                && let Ok(note) = str::from_utf8(note)
            {
                each(key, left, note);
            }
        })
    }

    fn dump_elements(&self, table: TableId, set: &Set, mut each: impl FnMut(&[u8], Attributes)) -> Result<(), Error> {
        self.dump(table, libc::NFT_MSG_GETSETELEM, &netlink::text(2, set.name), |list| {
            let Some(elements) = list.get(3) else { return };
            for (_, element) in elements.all() {
                if let Some(key) = element.get(1).and_then(|key| key.get(1)) {
                    each(key.0, element);
                }
            }
        })
    }

    /// The packets that the counters of a chain have seen.
    pub(crate) fn counted(&self, table: TableId, chain: &str) -> Result<u64, Error> {
        let mut packets = 0;
        self.dump(table, libc::NFT_MSG_GETRULE, &netlink::text(2, chain), |rule| {
            packets += expressions(rule, "counter")
                .filter_map(|counter| counter.array(2))
                .map(u64::from_be_bytes)
                .sum::<u64>();
        })?;
        Ok(packets)
    }

    pub(super) fn names(&self, table: TableId, command: i32, attribute: u16) -> Result<Vec<String>, Error> {
        let mut names = Vec::new();
        self.dump(table, command, &[], |object| names.extend(object.text(attribute).map(str::to_owned)))?;
        Ok(names)
    }

    pub(super) fn dump(
        &self,
        table: TableId,
        command: i32,
        filter: &[u8],
        each: impl FnMut(Attributes),
    ) -> Result<(), Error> {
        self.read(family_number(table.family), table.name, command, libc::NLM_F_DUMP, filter, each)
    }

    /// An object that does not exist yields no messages, rather than an error.
    pub(crate) fn read(
        &self,
        family: u8,
        table: &str,
        command: i32,
        flags: i32,
        filter: &[u8],
        mut each: impl FnMut(Attributes),
    ) -> Result<(), Error> {
        let request = netfilter::request(kind(command), family, flags, &[&netlink::text(1, table), filter].concat());
        let outcome = self.ask(&request, |answer| {
            if answer.attributes().text(1) == Some(table) {
                each(answer.attributes());
            }
        });
        match outcome.map_err(Error::during(format!("read nftables table {}", table.escape_debug()))) {
            Err(error) if error.is_missing() => Ok(()),
            outcome => outcome,
        }
    }
}

fn packets(element: Attributes) -> Option<u64> {
    element.get(7)?.get(2)?.array(2).map(u64::from_be_bytes)
}

fn time_left(element: Attributes) -> Option<Duration> {
    element.array(5).map(u64::from_be_bytes).map(Duration::from_millis)
}

fn refuses_all(rule: Attributes) -> bool {
    match all_expressions(rule).find(|(kind, _)| !matches!(kind, Some("counter" | "log"))) {
        Some((Some("reject"), _)) => true,
        Some((Some("target"), Some(target))) => target.text(1) == Some("REJECT"),
        Some((Some("immediate"), Some(it))) => {
            it.get(2).and_then(|data| data.get(2)?.array(1)) == Some(libc::NF_DROP.to_be_bytes())
        }
        _ => false,
    }
}

/// The settings of a rule's expressions of one kind.
fn expressions<'a>(rule: Attributes<'a>, kind: &str) -> impl Iterator<Item = Attributes<'a>> {
    all_expressions(rule).filter(move |(found, _)| *found == Some(kind)).filter_map(|(_, settings)| settings)
}

/// Each one's kind and settings.
pub fn all_expressions(rule: Attributes<'_>) -> impl Iterator<Item = (Option<&str>, Option<Attributes<'_>>)> {
    rule.get(4).into_iter().flat_map(Attributes::all).map(|(_, expression)| (expression.text(1), expression.get(2)))
}

impl Nftables {
    /// Each of the table's chains, by its name.
    pub(super) fn chain_shapes(&self, table: TableId) -> Result<Vec<(String, Option<ChainShape>)>, Error> {
        let mut chains: Vec<(String, Option<ChainShape>)> = Vec::new();
        self.dump(table, libc::NFT_MSG_GETCHAIN, &[], |chain| {
            if let Some(name) = chain.text(3) {
                chains.push((name.into(), ChainShape::read(chain)));
            }
        })?;
        Ok(chains)
    }

    /// Each of the table's sets, by its name. Anonymous ones are left out, since they go with their rules.
    pub(super) fn set_shapes(&self, table: TableId) -> Result<Vec<(String, SetShape)>, Error> {
        let mut sets: Vec<(String, SetShape)> = Vec::new();
        self.dump(table, libc::NFT_MSG_GETSET, &[], |set| {
            if let Some(name) = set.text(2) {
                sets.push((name.into(), SetShape::read(set)));
            }
        })?;
        sets.retain(|(_, shape)| shape.flags & libc::NFT_SET_ANONYMOUS as u32 == 0);
        Ok(sets)
    }
}
