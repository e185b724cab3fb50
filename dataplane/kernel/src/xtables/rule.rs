//! One rule of legacy iptables: a `struct ipt_entry` or `ip6t_entry`, its matches and its target.

use nodeweir_model::Family;
use nodeweir_model::firewall::{Action, Condition, Field, Opening};

use super::extension::Extension;
use super::layout::{Entry, NAME, bytes_at};

const DROP: i32 = -1;
const ACCEPT: i32 = -2;
const RETURN: i32 = -5;
const LINK_NAME: usize = 16;

/// Where the parts of an entry are. It starts with two addresses and their masks, then two links and their masks.
struct Header {
    address_size: usize,
    links: usize,
    protocol: usize,
    /// The inversions come right after.
    flags: usize,
    goto_flag: u8,
    /// Where the entry has the offset of its target, and its own length.
    offsets: usize,
    size: usize,
}

impl Header {
    fn of(family: Family) -> Self {
        match family {
            Family::V4 => {
                Self { address_size: 4, links: 16, protocol: 80, flags: 82, goto_flag: 2, offsets: 88, size: 112 }
            }
            Family::V6 => {
                Self { address_size: 16, links: 64, protocol: 128, flags: 131, goto_flag: 4, offsets: 140, size: 168 }
            }
        }
    }
}

/// `jumps_to` is the chain that the entry's verdict leads to.
pub fn decode(family: Family, entry: &Entry, jumps_to: Option<&str>) -> Option<(Vec<Condition>, Action)> {
    let header = Header::of(family);
    let bytes = &entry.bytes;
    let [flags, inverted] = bytes_at(bytes, header.flags)?;
    let address = header.address_size;
    let mut conditions = Vec::new();
    for (field, at, size, inversion) in [
        (Field::Source, 0, address, 0x8),
        (Field::Destination, address, address, 0x10),
        (Field::ArrivesOn, header.links, LINK_NAME, 0x1),
        (Field::LeavesOn, header.links + LINK_NAME, LINK_NAME, 0x2),
    ] {
        let value = bytes.get(at..at + size)?;
        let mask = bytes.get(at + 2 * size..at + 3 * size)?;
        if mask.iter().any(|&byte| byte != 0) {
            conditions.push(Condition::masked(field, mask, value).inverted_if(inverted & inversion != 0));
        }
    }
    if let protocol @ 1.. = u16::from_ne_bytes(bytes_at(bytes, header.protocol)?) {
        conditions.push(Condition::equals(Field::Protocol, &[protocol as u8]).inverted_if(inverted & 0x40 != 0));
    }
    // This flag matches fragments.
    if family == Family::V4 && flags & 1 == 1 {
        conditions.push(Condition::Unknown);
    }

    let mut at = header.size;
    let target = u16::from_ne_bytes(bytes_at(bytes, header.offsets)?).into();
    while at < target {
        let extension = read_extension(bytes.get(at..)?)?;
        conditions.extend(extension.conditions());
        at += NAME + extension.data.len();
    }
    let action = match (entry.verdict.map(|(_, verdict)| verdict), jumps_to) {
        (_, Some(chain)) if flags & header.goto_flag != 0 => Action::Goto(chain.into()),
        (_, Some(chain)) => Action::Jump(chain.into()),
        (Some(ACCEPT), _) => Action::Accept,
        (Some(DROP), _) => Action::Refuse,
        (Some(RETURN), _) => Action::Return,
        _ => read_extension(bytes.get(target..)?)?.action(),
    };
    Some((conditions, action))
}

fn read_extension(bytes: &[u8]) -> Option<Extension> {
    let size = u16::from_ne_bytes(bytes_at(bytes, 0)?).into();
    let name = std::ffi::CStr::from_bytes_until_nul(bytes.get(2..)?).ok()?.to_str().ok()?.into();
    Some(Extension { name, revision: *bytes.get(NAME - 1)?, data: bytes.get(NAME..size)?.into() })
}

/// The entries of a whole chain: its name, its rules, and its end.
pub fn chain(family: Family, name: &str, openings: &[Opening]) -> Vec<Vec<u8>> {
    let mut label = name.as_bytes().to_vec();
    label.resize(NAME, 0);
    let label = encode(family, None, Extension { name: "ERROR".into(), revision: 0, data: label });
    let rules = openings.iter().map(|&opening| encode(family, Some(opening), verdict(ACCEPT)));
    [label].into_iter().chain(rules).chain([encode(family, None, verdict(RETURN))]).collect()
}

/// An unconditional jump, and where its destination is to be written.
pub fn jump(family: Family) -> (Vec<u8>, usize) {
    (encode(family, None, verdict(0)), Header::of(family).size + NAME)
}

fn verdict(verdict: i32) -> Extension {
    Extension { name: String::new(), revision: 0, data: [verdict.to_ne_bytes(), [0; 4]].concat() }
}

fn encode(family: Family, opening: Option<Opening>, target: Extension) -> Vec<u8> {
    let header = Header::of(family);
    let mut bytes = vec![0; header.size];
    let mut put = |at: usize, value: &[u8]| bytes[at..][..value.len()].copy_from_slice(value);
    match opening {
        Some(side @ (Opening::From(links) | Opening::To(links))) => {
            let at = header.links + if side == Opening::From(links) { 0 } else { LINK_NAME };
            put(at, format!("{links}+").as_bytes());
            put(at + 2 * LINK_NAME, &vec![u8::MAX; links.len()]);
        }
        Some(Opening::Port(protocol, _)) => {
            put(header.protocol, &u16::from(protocol.number()).to_ne_bytes());
            // ip6tables compares the protocol only with this flag.
            put(header.flags, &[u8::from(family == Family::V6)]);
        }
        _ => {}
    }
    if let Some(extension) = opening.and_then(Extension::of) {
        bytes.extend(extension_bytes(extension));
    }
    let target_at = bytes.len();
    bytes.extend(extension_bytes(target));
    let offsets = [target_at, bytes.len()].map(|it| (it as u16).to_ne_bytes()).concat();
    bytes[header.offsets..][..4].copy_from_slice(&offsets);
    bytes
}

fn extension_bytes(Extension { name, revision, data }: Extension) -> Vec<u8> {
    let mut head = [&((NAME + data.len()) as u16).to_ne_bytes(), name.as_bytes()].concat();
    head.resize(NAME - 1, 0);
    [head, vec![revision], data].concat()
}

#[cfg(test)]
mod tests {
    use nodeweir_model::Protocol;
    use nodeweir_model::arbitrary::seeded;
    use proptest::prelude::*;
    use proptest::sample::{Index, select};

    use super::*;

    fn opening() -> impl Strategy<Value = Opening> {
        prop_oneof![
            select(&[Opening::Established, Opening::FROM_PODS, Opening::TO_PODS][..]),
            any::<u32>().prop_map(Opening::Marked),
            (select(&[Protocol::Tcp, Protocol::Udp][..]), any::<u16>()).prop_map(|it| Opening::Port(it.0, it.1)),
        ]
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn an_opening_reads_back_and_damage_causes_no_panic(
            family in select(&Family::ALL[..]), opening in opening(), at: Index, value: u8,
        ) {
            let bytes = encode(family, Some(opening), verdict(ACCEPT));
            let mut entry = Entry { offset: 0, bytes, chain: String::new(), verdict: Some((0, ACCEPT)), refuses_all: false };
            prop_assert_eq!(decode(family, &entry, None), Some((opening.conditions(), Action::Accept)));
            *at.get_mut(&mut entry.bytes) = value;
            decode(family, &entry, None);
        }
    }
}
