//! One transaction on one table, and the open connections that it concerns.
//!
//! An element whose key has an address concerns the flows of that address. A set as such concerns none, since the
//! kernel neither deletes one that a rule uses nor changes one that it has. All else concerns every flow, unless the
//! caller knows it to be [harmless](Batch::harmless).

use std::collections::{BTreeSet, HashMap};
use std::mem;
use std::time::Duration;

use nftnl::nftnl_sys::*;
use nodeweir_model::{Concern, Family, Reach};

use super::Chain;
use super::encode::{Attribute, Encoder, Header, MAX_ELEMENTS, Object, blob, bytes, number, text};
use super::set::{LONGEST_NOTE, NOTE, tagged};
use super::shape::SetShape;
use super::{Data, Element, Rule, Set, Value};
use crate::netfilter::family_number;

/// `NFT_TABLE_F_OWNER`: only one socket may write.
const OWNED: u32 = 0x2;
/// `NFT_TABLE_F_PERSIST`: the table outlives its owner, and can get another. Only a new table can be given this.
pub(super) const PERSISTENT: u32 = 0x4;
pub(super) const LOCKED: u32 = OWNED | PERSISTENT;
/// In bytes.
const LARGE: usize = 256 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TableId {
    pub family: Family,
    pub name: &'static str,
}

pub struct Batch {
    pub(super) table: TableId,
    /// Netfilter's number for the table's family.
    pub(super) family: u8,
    encoder: Encoder,
    bytes: Vec<u8>,
    /// What each message does, to name the one that the kernel refuses.
    operations: Vec<(&'static str, String)>,
    deletes_table: bool,
    /// A large piece of the same load went before it.
    follows_piece: bool,
    /// The base chains that it writes, each with its number of rules.
    hooks: Vec<(String, usize)>,
    deleted_chains: Vec<String>,
    reach: Reach,
    writing: Writing,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Writing {
    Anything,
    Harmless,
}

impl Batch {
    pub fn new(table: TableId) -> Self {
        let mut encoder = Encoder::new();
        let bytes = encoder.begin().to_vec();
        Self {
            table,
            family: family_number(table.family),
            bytes,
            encoder,
            operations: Vec::new(),
            deletes_table: false,
            follows_piece: false,
            hooks: Vec::new(),
            deleted_chains: Vec::new(),
            reach: Reach::default(),
            writing: Writing::Anything,
        }
    }

    /// For a table of the family `arp`. Its addresses are those of IPv4.
    pub fn for_arp(name: &'static str) -> Self {
        Self { family: libc::NFPROTO_ARP as u8, ..Self::new(TableId { family: Family::V4, name }) }
    }

    /// For what no packet of an established, forwarded connection meets: chains and sets that nothing leads to, or only
    /// NAT chains. A new base chain and a change of the whole table still concern every flow.
    pub fn harmless(&mut self, write: impl FnOnce(&mut Self)) {
        let outer = mem::replace(&mut self.writing, Writing::Harmless);
        write(self);
        self.writing = outer;
    }

    pub fn concerns(&self) -> Vec<Concern> {
        self.reach.concerns()
    }

    /// For a batch that completes what earlier ones began.
    pub fn add_concerns(&mut self, concerns: Vec<Concern>) {
        self.reach.extend(concerns);
    }

    fn note(&mut self, concern: Concern) {
        if self.writing == Writing::Anything {
            self.reach.add(concern);
        }
    }

    pub fn add_table(&mut self) {
        self.add_table_with_flags(0);
    }

    pub fn add_locked_table(&mut self) {
        self.add_table_with_flags(LOCKED);
    }

    /// Setting the flags, even to zero, reactivates a table that another program made dormant.
    pub(super) fn add_table_with_flags(&mut self, flags: u32) {
        self.reach.add(Concern::Everything);
        let attributes = [text(NFTNL_TABLE_NAME, self.table.name), number(NFTNL_TABLE_FLAGS, flags)];
        self.push(("create the table", ""), libc::NFT_MSG_NEWTABLE, Object::Table, &attributes);
    }

    /// Succeeds whether or not the table exists.
    pub fn delete_table(&mut self) {
        self.reach.add(Concern::Everything);
        let name = [text(NFTNL_TABLE_NAME, self.table.name)];
        self.push(("create the table", ""), libc::NFT_MSG_NEWTABLE, Object::Table, &name);
        self.push(("delete the table", ""), libc::NFT_MSG_DELTABLE, Object::Table, &name);
        self.deletes_table = true;
    }

    pub fn flush_rules(&mut self) {
        self.reach.add(Concern::Everything);
        let table = [text(NFTNL_RULE_TABLE, self.table.name)];
        self.push(("flush the rules", ""), libc::NFT_MSG_DELRULE, Object::Rule(&[]), &table);
    }

    /// Creates all the chains before any rule, so their order does not matter.
    pub fn add_chains(&mut self, chains: &[Chain]) {
        for Chain { name, base, rules } in chains {
            let mut attributes = vec![text(NFTNL_CHAIN_TABLE, self.table.name), text(NFTNL_CHAIN_NAME, name)];
            if let Some((kind, hook, priority)) = *base {
                self.reach.add(Concern::Everything);
                self.hooks.push((name.clone(), rules.len()));
                attributes.extend([
                    text(NFTNL_CHAIN_TYPE, kind),
                    number(NFTNL_CHAIN_HOOKNUM, hook as u32),
                    number(NFTNL_CHAIN_PRIO, priority as u32),
                    number(NFTNL_CHAIN_POLICY, libc::NF_ACCEPT as u32),
                ]);
            }
            self.push(("create chain ", name), libc::NFT_MSG_NEWCHAIN, Object::Chain, &attributes);
        }
        for Chain { name, rules, .. } in chains {
            for rule in rules {
                self.add_rule(name, rule, None);
            }
        }
    }

    /// Puts the rule before the one with this handle, or else at the end.
    pub fn add_rule(&mut self, chain: &str, rule: &Rule, before: Option<u64>) {
        self.note(Concern::Everything);
        let mut attributes = [&self.in_chain(chain)[..], &rule.attributes].concat();
        if let Some(handle) = before {
            attributes.push(bytes(NFTNL_RULE_POSITION, &handle.to_ne_bytes()));
        }
        let flags = libc::NLM_F_CREATE | if before.is_none() { libc::NLM_F_APPEND } else { 0 };
        let object = Object::Rule(&rule.expressions);
        self.push_with_flags(("add a rule to ", chain), libc::NFT_MSG_NEWRULE, flags, object, &attributes);
    }

    pub fn flush_chain(&mut self, name: &str) {
        self.note(Concern::Everything);
        self.push(("flush chain ", name), libc::NFT_MSG_DELRULE, Object::Rule(&[]), &self.in_chain(name));
    }

    pub fn delete_rule(&mut self, chain: &str, handle: u64) {
        self.note(Concern::Everything);
        let attributes = [&self.in_chain(chain)[..], &[bytes(NFTNL_RULE_HANDLE, &handle.to_ne_bytes())]].concat();
        self.push(("delete a rule of ", chain), libc::NFT_MSG_DELRULE, Object::Rule(&[]), &attributes);
    }

    pub fn delete_chain(&mut self, name: &str) {
        self.note(Concern::Everything);
        let attributes = [text(NFTNL_CHAIN_TABLE, self.table.name), text(NFTNL_CHAIN_NAME, name)];
        self.push(("delete chain ", name), libc::NFT_MSG_DELCHAIN, Object::Chain, &attributes);
        self.deleted_chains.push(name.into());
    }

    pub fn add_set(&mut self, set: &Set) {
        let family = self.table.family;
        let mut attributes = self.in_set(set.name).to_vec();
        let shape = SetShape::of(set, family);
        attributes.extend([
            number(NFTNL_SET_ID, self.operations.len() as u32),
            number(NFTNL_SET_FLAGS, shape.flags),
            number(NFTNL_SET_KEY_TYPE, shape.key_type),
            number(NFTNL_SET_KEY_LEN, shape.key_length),
        ]);
        if let Some(id) = shape.data_type {
            attributes.push(number(NFTNL_SET_DATA_TYPE, id));
        }
        if let Some(length) = shape.data_length {
            attributes.push(number(NFTNL_SET_DATA_LEN, length));
        }
        if let Some(limit) = set.limit {
            attributes.push(number(NFTNL_SET_DESC_SIZE, limit));
        }
        if let Some(userdata) = set.userdata(family) {
            attributes.push(blob(NFTNL_SET_USERDATA, &userdata));
        }
        self.push(("create set ", set.name), libc::NFT_MSG_NEWSET, Object::Set, &attributes);
    }

    pub fn delete_set(&mut self, name: &str) {
        self.push(("delete set ", name), libc::NFT_MSG_DELSET, Object::Set, &self.in_set(name));
    }

    pub fn flush_set(&mut self, name: &str) {
        self.note(Concern::Everything);
        self.push(("flush set ", name), libc::NFT_MSG_DELSETELEM, Object::Elements(&[]), &self.in_set(name));
    }

    pub fn add_elements(&mut self, set: &Set, elements: impl IntoIterator<Item = Element>) {
        self.elements("add elements to ", libc::NFT_MSG_NEWSETELEM, set, elements.into_iter());
    }

    pub fn delete_elements(&mut self, set: &Set, elements: impl IntoIterator<Item = Element>) {
        let keys = elements.into_iter().map(|element| Element::key(element.key));
        self.elements("delete elements of ", libc::NFT_MSG_DELSETELEM, set, keys);
    }

    /// Deletes keys that may have expired. Adding each first keeps the kernel from refusing the delete.
    pub fn delete_if_present(&mut self, set: &Set, keys: &[Value]) {
        for some in keys.chunks(MAX_ELEMENTS) {
            self.add_elements(set, some.iter().copied().map(Element::key));
            self.delete_elements(set, some.iter().copied().map(Element::key));
        }
    }

    /// Takes a set of keys from `old` to `new`, and writes only what differs.
    pub fn change_keys<T: Ord>(&mut self, set: &Set, old: &BTreeSet<T>, new: &BTreeSet<T>, key: impl Fn(&T) -> Value) {
        self.delete_elements(set, old.difference(new).map(&key).map(Element::key));
        self.add_elements(set, new.difference(old).map(&key).map(Element::key));
    }

    fn elements(&mut self, verb: &'static str, command: i32, set: &Set, mut elements: impl Iterator<Item = Element>) {
        let encode = |Element { key, data }| {
            let mut attributes = match data {
                Data::None => Vec::new(),
                Data::RangeEnd => vec![number(NFTNL_SET_ELEM_FLAGS, libc::NFT_SET_ELEM_INTERVAL_END as u32)],
                Data::Verdict(verdict) => verdict.attributes(NFTNL_SET_ELEM_VERDICT, NFTNL_SET_ELEM_CHAIN),
                Data::Value(value) => vec![bytes(NFTNL_SET_ELEM_DATA, value.as_bytes())],
                Data::Record { value, timeout, left } => vec![
                    bytes(NFTNL_SET_ELEM_DATA, value.as_bytes()),
                    time(NFTNL_SET_ELEM_TIMEOUT, timeout),
                    time(NFTNL_SET_ELEM_EXPIRATION, left.min(timeout)),
                ],
                Data::Timeout { after, note } => {
                    let mut attributes = Vec::new();
                    if let Some(note) = note
                        && note.len() <= LONGEST_NOTE
                    {
                        attributes.push(blob(NFTNL_SET_ELEM_USERDATA, &tagged(NOTE, note.as_bytes())));
                    }
                    attributes.push(time(NFTNL_SET_ELEM_TIMEOUT, after));
                    attributes
                }
            };
            attributes.push(bytes(NFTNL_SET_ELEM_KEY, key.as_bytes()));
            attributes
        };
        loop {
            let mut some = Vec::new();
            for element in elements.by_ref().take(MAX_ELEMENTS) {
                self.note(set.address_in(element.key, self.table.family).map_or(Concern::Everything, Concern::Address));
                some.push(encode(element));
            }
            // A delete with no elements would flush the set.
            if some.is_empty() {
                return;
            }
            self.push((verb, set.name), command, Object::Elements(&some), &self.in_set(set.name));
        }
    }

    fn in_chain(&self, chain: &str) -> [Attribute; 2] {
        [text(NFTNL_RULE_TABLE, self.table.name), text(NFTNL_RULE_CHAIN, chain)]
    }

    fn in_set(&self, set: &str) -> [Attribute; 2] {
        [text(NFTNL_SET_TABLE, self.table.name), text(NFTNL_SET_NAME, set)]
    }

    fn push(&mut self, operation: (&'static str, &str), command: i32, object: Object, attributes: &[Attribute]) {
        let creates = matches!(command, libc::NFT_MSG_NEWTABLE | libc::NFT_MSG_NEWCHAIN | libc::NFT_MSG_NEWSET);
        self.push_with_flags(operation, command, if creates { libc::NLM_F_CREATE } else { 0 }, object, attributes);
    }

    fn push_with_flags(
        &mut self,
        (verb, name): (&'static str, &str),
        command: i32,
        flags: i32,
        object: Object,
        attributes: &[Attribute],
    ) {
        self.operations.push((verb, name.to_owned()));
        let header = Header {
            command: command as u16,
            family: self.family.into(),
            flags: flags as u16,
            sequence: self.operations.len() as u32,
        };
        self.bytes.extend_from_slice(self.encoder.message(header, object, attributes));
    }

    /// Takes what the batch holds, if that is large.
    pub(super) fn take_piece(&mut self) -> Option<Self> {
        (self.bytes.len() > LARGE).then(|| mem::replace(self, Self { follows_piece: true, ..Self::new(self.table) }))
    }

    /// Whether it is large, or the rest of a large load.
    pub(super) fn is_bulk(&self) -> bool {
        self.bytes.len() > LARGE || self.follows_piece
    }

    pub(super) fn is_empty(&self) -> bool {
        self.operations.is_empty()
    }

    /// Call after the commit, to record in `known` how many rules each base chain now has.
    pub(super) fn note_hooks(&mut self, known: &mut HashMap<String, usize>) {
        if self.deletes_table {
            known.clear();
        }
        for name in &self.deleted_chains {
            known.remove(name);
        }
        known.extend(self.hooks.drain(..));
    }

    /// The batch without its end message, which makes the kernel validate it and then roll it back.
    pub(super) fn unfinished(&self) -> &[u8] {
        &self.bytes
    }

    pub(super) fn finish(&mut self) -> &[u8] {
        self.bytes.extend_from_slice(self.encoder.end());
        &self.bytes
    }

    pub(super) fn describe(&self, sequence: Option<u32>) -> String {
        let TableId { family, name } = self.table;
        match sequence.and_then(|sequence| self.operations.get((sequence as usize).checked_sub(1)?)) {
            Some((verb, object)) => format!("{verb}{object} (nftables table {name}, {family})"),
            None => format!("write nftables table {name} ({family})"),
        }
    }
}

/// The kernel rounds down to its clock's ticks, and takes zero for no timeout.
fn time(id: u32, time: Duration) -> Attribute {
    bytes(id, &(time.as_millis() as u64).max(10).to_ne_bytes())
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use super::*;
    use crate::nft::Field::{Destination, Port, Protocol, Source};
    use crate::nft::{Holds, Hook, Verdict};

    const PODS: Set = Set::new("pods", &[Source], Holds::Keys);

    fn concerns_of(family: Family, write: impl FnOnce(&mut Batch)) -> Vec<Concern> {
        let mut batch = Batch::new(TableId { family, name: "test" });
        write(&mut batch);
        batch.concerns()
    }

    #[test]
    fn an_element_concerns_the_address_in_its_key() {
        for pair in [["10.0.0.1", "10.0.0.2"], ["fd00::1", "fd00::2"]] {
            let [other, ip]: [IpAddr; 2] = pair.map(|text| text.parse().unwrap());
            let tcp = nodeweir_model::Protocol::Tcp;
            let cases = [
                (PODS, Value::from(ip)),
                (Set::new("pairs", &[Source, Destination], Holds::Expiring), Value::from(other).ip(ip)),
                (Set::new("first", &[Destination, Port], Holds::Keys), Value::from(ip).port(80)),
                (Set::new("last", &[Protocol, Source], Holds::Keys), Value::EMPTY.protocol(tcp).ip(ip)),
            ];
            for (set, key) in cases {
                let added = concerns_of(Family::of(ip), |batch| batch.add_elements(&set, [Element::key(key)]));
                let deleted = concerns_of(Family::of(ip), |batch| batch.delete_elements(&set, [Element::key(key)]));
                assert_eq!([added, deleted], [[Concern::Address(ip)]; 2], "{}", set.name);
            }
        }
    }

    #[test]
    fn all_else_concerns_everything_unless_it_is_harmless() {
        let writes: [fn(&mut Batch); 7] = [
            |batch| batch.add_elements(&Set::new("ports", &[Port], Holds::Keys), [Element::key(80.into())]),
            |batch| {
                let ranges = Element::ranges(vec!["10.0.0.0/8".parse().unwrap()]);
                batch.add_elements(&Set::new("ranges", &[Source], Holds::Ranges), ranges);
            },
            |batch| batch.flush_set(PODS.name),
            // The chain may exist, and then gets one more rule.
            |batch| batch.add_chains(&[Chain::plain("chain", [Rule::new(Family::V4).then(Verdict::Drop)])]),
            |batch| batch.flush_chain("chain"),
            |batch| batch.delete_chain("chain"),
            |batch| batch.delete_rule("chain", 1),
        ];
        for write in writes {
            assert_eq!(concerns_of(Family::V4, write), [Concern::Everything]);
            assert_eq!(concerns_of(Family::V4, |batch| batch.harmless(write)), []);
            let afterwards = |batch: &mut Batch| {
                batch.harmless(write);
                write(batch);
            };
            assert_eq!(concerns_of(Family::V4, afterwards), [Concern::Everything]);
        }
    }

    #[test]
    fn hooks_and_whole_tables_are_never_harmless() {
        let hook = |batch: &mut Batch| batch.add_chains(&[Chain::filter("hook", Hook::Forward, 0, [])]);
        for write in [hook, Batch::add_table, Batch::delete_table, Batch::flush_rules] {
            assert_eq!(concerns_of(Family::V4, |batch| batch.harmless(write)), [Concern::Everything]);
        }
    }
}
