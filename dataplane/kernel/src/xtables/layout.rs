//! A table is one run of entries, laid out as in `ip_tables.h` on a 64-bit machine. A user's chain starts
//! with an `ERROR` entry that holds its name, and a jump is the offset of the entry after that.

use nodeweir_model::Family;

pub const BUILT_IN: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];
pub const NAME: usize = 32;
/// `struct ipt_getinfo` after the name: a mask of hooks, their starts, their policies, and the table's two sizes.
pub const HOOKS: usize = 0;
pub const STARTS: usize = 1;
pub const POLICIES: usize = 6;
pub const SIZE: usize = 12;
const DROP: i32 = -1;

pub struct Entry {
    pub offset: u32,
    pub bytes: Vec<u8>,
    pub chain: String,
    /// Where a standard target has its verdict, and what that is: an offset, unless it is negative.
    pub verdict: Option<(usize, i32)>,
    pub refuses_all: bool,
}

pub fn bytes_at<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

pub fn parse(family: Family, info: &[u32; 13], table: &[u8]) -> Option<Vec<Entry>> {
    let offsets_at = if family == Family::V4 { 88 } else { 140 };
    let text = |bytes: &[u8]| Some(std::ffi::CStr::from_bytes_until_nul(bytes).ok()?.to_string_lossy().into_owned());
    let mut entries = Vec::new();
    let mut offset = 0;
    let mut chain = String::new();
    while offset < table.len() {
        let [target, length] =
            [0, 2].map(|at| bytes_at(table, offset + offsets_at + at).map(u16::from_ne_bytes).map(usize::from));
        let target = target?;
        let bytes = table.get(offset..offset + length?)?;
        let kind = text(bytes.get(target + 2..)?)?;
        let data = target + NAME;
        if let Some(hook) = (0..5).find(|hook| info[HOOKS] >> hook & 1 == 1 && info[STARTS + hook] as usize == offset) {
            chain = BUILT_IN[hook].into();
        } else if kind == "ERROR" {
            chain = text(bytes.get(data..)?)?;
        }
        let verdict = if kind.is_empty() { Some((data, i32::from_ne_bytes(bytes_at(bytes, data)?))) } else { None };
        // With no match, the target comes right after the header, whose first part holds the addresses and links.
        let unconditional = target < offsets_at + NAME && bytes.iter().take(offsets_at - 4).all(|&byte| byte == 0);
        let refuses_all = unconditional && (kind == "REJECT" || verdict.is_some_and(|it| it.1 == DROP));
        entries.push(Entry { refuses_all, offset: offset as u32, bytes: bytes.into(), chain: chain.clone(), verdict });
        offset += bytes.len();
    }
    Some(entries)
}

#[cfg(test)]
mod tests {
    use nodeweir_model::arbitrary::seeded;
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::{Index, select};

    use super::*;

    // The kernel's constants, repeated here so that the tests catch a wrong one in the parser.
    const DROPS: i32 = -1;
    const ACCEPTS: i32 = -2;
    const RETURNS: i32 = -5;
    const HOOK_NAMES: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];

    #[derive(Clone, Debug)]
    enum Target {
        Verdict(i32),
        /// To one of the user's chains, or to the next entry if there is none.
        Jump(Index),
        Extension(&'static str),
        /// Starts a user's chain, or ends the table.
        Error(String),
    }

    #[derive(Clone, Debug)]
    struct SampleRule {
        /// A byte to set among the addresses, links, protocol and flags.
        condition: Option<Index>,
        /// The size of each match's data.
        matches: Vec<usize>,
        target: Target,
    }

    impl SampleRule {
        fn plain(target: Target) -> Self {
            Self { condition: None, matches: Vec::new(), target }
        }

        /// A `struct ipt_entry` or `ip6t_entry`, and where its target's data is.
        fn encode(&self, family: Family, jump: i32) -> (Vec<u8>, usize) {
            let (conditions, header) = if family == Family::V4 { (84, 112) } else { (136, 168) };
            let mut bytes = vec![0; header];
            if let Some(at) = self.condition {
                bytes[at.index(conditions)] = 1;
            }
            // The kernel's own marks and counters are no conditions.
            bytes[conditions..].fill(0xaa);
            self.matches.iter().for_each(|&size| bytes.extend(extension("comment", &vec![7; size])));
            let target = bytes.len();
            bytes.extend(match &self.target {
                Target::Verdict(verdict) => extension("", &verdict.to_ne_bytes()),
                Target::Jump(_) => extension("", &jump.to_ne_bytes()),
                // Data that would read as a verdict to drop.
                Target::Extension(name) => extension(name, &DROPS.to_ne_bytes()),
                Target::Error(name) => extension("ERROR", &padded(name.as_bytes(), 32)),
            });
            let offsets = [target, bytes.len()].map(|it| (it as u16).to_ne_bytes()).concat();
            bytes[conditions + 4..][..4].copy_from_slice(&offsets);
            (bytes, target + 32)
        }
    }

    fn padded(bytes: &[u8], size: usize) -> Vec<u8> {
        [bytes, &vec![0; size - bytes.len()]].concat()
    }

    /// A match or a target: its size, name, revision and data.
    fn extension(name: &str, data: &[u8]) -> Vec<u8> {
        let data = padded(data, data.len().next_multiple_of(8));
        [&(32 + data.len() as u16).to_ne_bytes()[..], &padded(name.as_bytes(), 29), &[1], &data].concat()
    }

    /// A table's bytes, and the entries that went into them.
    #[derive(Debug)]
    struct Table {
        family: Family,
        info: [u32; 13],
        bytes: Vec<u8>,
        entries: Vec<Facts>,
    }

    /// Offset, length, chain, verdict, and whether it refuses all.
    type Facts = (u32, usize, String, Option<(usize, i32)>, bool);

    /// A built-in chain's rules and policy, if the table has that hook.
    type BuiltIn = Option<(Vec<SampleRule>, i32)>;

    impl Table {
        fn new(family: Family, built_in: [BuiltIn; 5], own: Vec<(String, Vec<SampleRule>)>) -> Self {
            let length = |rule: &SampleRule| rule.encode(family, 0).0.len();
            let size = |rules: &[(String, SampleRule)]| rules.iter().map(|it| length(&it.1)).sum::<usize>() as u32;
            let mut info = [0; 13];
            let mut rules = Vec::new();
            let mut jumps = Vec::new();
            for (hook, chain) in built_in.into_iter().enumerate() {
                let Some((body, policy)) = chain else { continue };
                info[HOOKS] |= 1 << hook;
                info[STARTS + hook] = size(&rules);
                rules.extend(body.into_iter().map(|rule| (HOOK_NAMES[hook].into(), rule)));
                info[POLICIES + hook] = size(&rules);
                rules.push((HOOK_NAMES[hook].into(), SampleRule::plain(Target::Verdict(policy))));
            }
            for (name, body) in own {
                rules.push((name.clone(), SampleRule::plain(Target::Error(name.clone()))));
                jumps.push(size(&rules) as usize);
                let end = SampleRule::plain(Target::Verdict(RETURNS));
                rules.extend(body.into_iter().chain([end]).map(|rule| (name.clone(), rule)));
            }
            rules.push(("ERROR".into(), SampleRule::plain(Target::Error("ERROR".into()))));
            info[SIZE] = size(&rules);

            let mut bytes = Vec::new();
            let mut entries = Vec::new();
            for (chain, rule) in rules {
                let verdict = match rule.target {
                    Target::Verdict(verdict) => Some(verdict),
                    Target::Jump(_) if jumps.is_empty() => Some((bytes.len() + length(&rule)) as i32),
                    Target::Jump(to) => Some(*to.get(&jumps) as i32),
                    Target::Extension(_) | Target::Error(_) => None,
                };
                let (entry, data) = rule.encode(family, verdict.unwrap_or_default());
                let refuses = matches!(rule.target, Target::Verdict(DROPS) | Target::Extension("REJECT"));
                let refuses_all = refuses && rule.condition.is_none() && rule.matches.is_empty();
                entries.push((bytes.len() as u32, entry.len(), chain, verdict.map(|it| (data, it)), refuses_all));
                bytes.extend(entry);
            }
            Self { family, info, bytes, entries }
        }

        /// Also checks what must hold for any input: the entries cover the bytes, and hold their verdicts.
        fn parse(&self, bytes: &[u8]) -> Option<Vec<Facts>> {
            let entries = parse(self.family, &self.info, bytes)?;
            assert!(entries.iter().flat_map(|entry| &entry.bytes).eq(bytes));
            assert!(entries.iter().all(|it| it.verdict.is_none_or(|(at, _)| at + 4 <= it.bytes.len())));
            let facts = |it: Entry| (it.offset, it.bytes.len(), it.chain, it.verdict, it.refuses_all);
            Some(entries.into_iter().map(facts).collect())
        }
    }

    fn rules() -> impl Strategy<Value = Vec<SampleRule>> {
        let target = prop_oneof![
            select(&[DROPS, ACCEPTS, RETURNS][..]).prop_map(Target::Verdict),
            any::<Index>().prop_map(Target::Jump),
            select(&["REJECT", "LOG"][..]).prop_map(Target::Extension),
        ];
        let rule = (any::<Option<Index>>(), vec(0..300_usize, 0..3), target);
        vec(rule.prop_map(|(condition, matches, target)| SampleRule { condition, matches, target }), 0..4)
    }

    fn table() -> impl Strategy<Value = Table> {
        let built_in = || proptest::option::of((rules(), select(&[DROPS, ACCEPTS][..])));
        let own = vec(("KUBE-[A-Z-]{1,23}", rules()), 0..4);
        (select(&Family::ALL[..]), std::array::from_fn(|_| built_in()), own)
            .prop_map(|(family, built_in, own)| Table::new(family, built_in, own))
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn a_valid_table_gives_its_entries(table in table()) {
            prop_assert_eq!(table.parse(&table.bytes), Some(table.entries));
        }

        #[test]
        fn a_cut_table_is_refused_unless_it_ends_between_entries(table in table(), entry: Index, inside: Index) {
            let whole = entry.index(table.entries.len());
            let start = table.entries[whole].0 as usize;
            let length = table.entries[whole].1;
            prop_assert_eq!(table.parse(&table.bytes[..start]), Some(table.entries[..whole].to_vec()));
            prop_assert_eq!(table.parse(&table.bytes[..start + 1 + inside.index(length - 1)]), None);
        }

        #[test]
        fn a_damaged_table_is_refused_or_still_covered(table in table(), entry: Index, anywhere: Index, value: u8) {
            let whole = entry.index(table.entries.len());
            let start = table.entries[whole].0 as usize;
            let length = table.entries[whole].1;
            // Random edits would seldom hit the target's offset and the entry's length, which steer the parser.
            let offsets = start + if table.family == Family::V4 { 88 } else { 140 };
            for at in (offsets..offsets + 4).chain([start + anywhere.index(length)]) {
                for value in [0, value] {
                    let mut bytes = table.bytes.clone();
                    bytes[at] = value;
                    if let Some(entries) = table.parse(&bytes) {
                        prop_assert_eq!(&entries[..whole], &table.entries[..whole]);
                    }
                }
            }
            // An entry of no length would be read for ever.
            let mut bytes = table.bytes.clone();
            bytes[offsets + 2..][..2].fill(0);
            prop_assert_eq!(table.parse(&bytes), None);
        }
    }
}
