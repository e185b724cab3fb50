//! Reads another program's nftables table as a firewall. The numbers are attributes from `nf_tables.h`.

use nodeweir_link::netlink::{self, Attributes};
use nodeweir_model::Family;
use nodeweir_model::firewall::{Action, Condition, Field, FirewallChain, FirewallRule, Hook, Ruleset};

use crate::nft::all_expressions;
use crate::xtables::Extension;
use crate::{Error, Nftables};

/// `number` is netfilter's for the table's family. A table of both families is read for packets of `family`.
pub fn read(nftables: &Nftables, number: u8, table: &str, family: Family) -> Result<Ruleset, Error> {
    let mut ruleset = Ruleset::default();
    let mut rules = Vec::new();
    let dump = |command, filter: &[u8], each: &mut dyn FnMut(Attributes)| {
        nftables.read(number, table, command, libc::NLM_F_DUMP, filter, each)
    };
    dump(libc::NFT_MSG_GETCHAIN, &[], &mut |chain| {
        let hook = match chain.get(4).and_then(|hook| integer(hook, 1)).filter(|_| chain.text(7) == Some("filter")) {
            Some(libc::NF_INET_LOCAL_IN) => Some(Hook::Input),
            Some(libc::NF_INET_FORWARD) => Some(Hook::Forward),
            _ => None,
        };
        let read = FirewallChain { hook, drops_by_policy: integer(chain, 5) == Some(libc::NF_DROP), rules: Vec::new() };
        if let Some(name) = chain.text(3) {
            ruleset.chains.insert(name.into(), read);
        }
    })?;
    if ruleset.chains.values().all(|chain| chain.hook.is_none()) {
        return Ok(ruleset);
    }
    // The rules are copied, since reading a set takes the socket too.
    dump(libc::NFT_MSG_GETRULE, &[], &mut |rule| rules.push(rule.0.to_vec()))?;
    let elements = |set: &str| {
        let mut elements = Vec::new();
        dump(libc::NFT_MSG_GETSETELEM, &netlink::text(2, set), &mut |list| {
            if let Some(list) = list.get(3) {
                elements.extend(list.all().filter_map(|(_, element)| Element::read(element)));
            }
        })?;
        Ok(elements)
    };
    for rule in rules.iter().map(|bytes| Attributes(bytes)) {
        if let Some(chain) = rule.text(2).and_then(|name| ruleset.chains.get_mut(name)) {
            chain.rules.extend(decode(rule, family, elements)?);
        }
    }
    Ok(ruleset)
}

/// A rule with a verdict map becomes one rule for each of the map's entries.
fn decode(
    rule: Attributes,
    family: Family,
    elements: impl Fn(&str) -> Result<Vec<Element>, Error>,
) -> Result<Vec<FirewallRule>, Error> {
    let id = rule.array(3).map_or(0, u64::from_be_bytes);
    let mut conditions = Vec::new();
    let mut action = Action::Continue;
    let mut loaded = Vec::<Option<Operand>>::new();
    for (kind, settings) in all_expressions(rule) {
        let kind = kind.unwrap_or_default();
        let it = settings.unwrap_or(Attributes(&[]));
        // Several loads make a concatenation, which we do not follow.
        let mut operand = || <[_; 1]>::try_from(std::mem::take(&mut loaded)).ok().and_then(|[only]| only);
        match kind {
            "counter" | "log" => {}
            // These store what was loaded.
            "meta" | "ct" if it.get(1).is_none() => loaded.clear(),
            "meta" | "ct" | "payload" | "fib" => loaded.push(Operand::load(kind, it, family)),
            "bitwise" => {
                let masked = operand().and_then(|operand| operand.masked(it));
                loaded.push(masked);
            }
            "cmp" | "range" => {
                conditions.push(operand().and_then(|by| by.compare(kind, it)).unwrap_or(Condition::Unknown))
            }
            "lookup" => {
                let operand = operand();
                let entries = Element::ranges(elements(it.text(1).unwrap_or_default())?);
                let within = |ranges| operand.map_or(Condition::Unknown, |it| it.within(ranges));
                if integer(it, 3) == Some(libc::NFT_REG_VERDICT) {
                    let entry = |(range, action)| FirewallRule {
                        id,
                        conditions: [&conditions[..], &[within(vec![range])]].concat(),
                        action,
                    };
                    return Ok(entries.into_iter().map(entry).collect());
                }
                let is_inverted = integer(it, 5).is_some_and(|flags| flags & libc::NFT_LOOKUP_F_INV != 0);
                conditions.push(within(entries.into_iter().map(|(range, _)| range).collect()).inverted_if(is_inverted));
            }
            "match" => conditions.extend(extension(it).map_or(vec![Condition::Unknown], |it| it.conditions())),
            "target" => action = extension(it).map_or(Action::Continue, |target| target.action()),
            "reject" => action = Action::Refuse,
            "immediate" => action = it.get(2).and_then(verdict).unwrap_or(action),
            _ => conditions.push(Condition::Unknown),
        }
    }
    Ok(vec![FirewallRule { id, conditions, action }])
}

type Range = std::ops::RangeInclusive<u128>;

/// What a register holds: the bits of a field under a mask.
#[derive(Clone, Copy)]
struct Operand {
    field: Field,
    mask: u128,
}

impl Operand {
    fn load(kind: &str, it: Attributes, family: Family) -> Option<Self> {
        let (field, mask) = match (kind, integer(it, 2)?) {
            ("meta", libc::NFT_META_IIFNAME) => (Field::ArrivesOn, u128::MAX),
            ("meta", libc::NFT_META_OIFNAME) => (Field::LeavesOn, u128::MAX),
            ("meta", libc::NFT_META_IIF) => (Field::ArrivalIndex, u128::MAX),
            ("meta", libc::NFT_META_NFPROTO) => (Field::Family, u128::MAX),
            ("meta", libc::NFT_META_L4PROTO) => (Field::Protocol, u128::MAX),
            ("meta", libc::NFT_META_MARK) => (Field::Mark, u128::MAX),
            ("ct", libc::NFT_CT_STATE) => (Field::State, Condition::number(&0xf_u32.to_ne_bytes())),
            ("ct", libc::NFT_CT_STATUS) => (Field::Status, u128::MAX),
            // The type of the destination address.
            ("fib", 3) if integer(it, 3)? & 2 != 0 => (Field::DestinationType, u128::MAX),
            ("payload", base) => {
                let (field, size) = match (base, family, integer(it, 3)?) {
                    (libc::NFT_PAYLOAD_NETWORK_HEADER, Family::V4, 9) => (Field::Protocol, 1),
                    (libc::NFT_PAYLOAD_NETWORK_HEADER, Family::V4, 12) => (Field::Source, 4),
                    (libc::NFT_PAYLOAD_NETWORK_HEADER, Family::V4, 16) => (Field::Destination, 4),
                    (libc::NFT_PAYLOAD_NETWORK_HEADER, Family::V6, 6) => (Field::Protocol, 1),
                    (libc::NFT_PAYLOAD_NETWORK_HEADER, Family::V6, 8) => (Field::Source, 16),
                    (libc::NFT_PAYLOAD_NETWORK_HEADER, Family::V6, 24) => (Field::Destination, 16),
                    (libc::NFT_PAYLOAD_TRANSPORT_HEADER, _, 0) => (Field::SourcePort, 2),
                    (libc::NFT_PAYLOAD_TRANSPORT_HEADER, _, 2) => (Field::Port, 2),
                    _ => return None,
                };
                (field, leading(usize::try_from(integer(it, 4)?).ok().filter(|&length| length <= size)?))
            }
            _ => return None,
        };
        Some(Self { field, mask })
    }

    fn masked(self, bitwise: Attributes) -> Option<Self> {
        let [mask, flipped] = [4, 5].map(|part| value(bitwise, part).map(Condition::number));
        (flipped? == 0).then_some(Self { mask: self.mask & mask?, ..self })
    }

    fn compare(self, kind: &str, it: Attributes) -> Option<Condition> {
        let operator = integer(it, 2)?;
        let bytes = value(it, 3)?;
        let first = Condition::number(bytes);
        let (range, wanted) = match operator {
            _ if kind == "range" => (first..=Condition::number(value(it, 4)?), operator == libc::NFT_RANGE_EQ),
            libc::NFT_CMP_EQ | libc::NFT_CMP_NEQ => (first..=first, operator == libc::NFT_CMP_EQ),
            libc::NFT_CMP_GTE | libc::NFT_CMP_LT => (first..=u128::MAX, operator == libc::NFT_CMP_GTE),
            _ => (0..=first, operator == libc::NFT_CMP_LTE),
        };
        Some(Self { mask: self.mask & leading(bytes.len()), ..self }.within(vec![range]).inverted_if(!wanted))
    }

    fn within(self, ranges: Vec<Range>) -> Condition {
        Condition::Compare { field: self.field, mask: self.mask, ranges, wanted: true }
    }
}

struct Element {
    key: u128,
    ends_range: bool,
    action: Action,
}

impl Element {
    fn read(element: Attributes) -> Option<Self> {
        Some(Self {
            key: Condition::number(value(element, 1)?),
            ends_range: integer(element, 3).is_some_and(|flags| flags & libc::NFT_SET_ELEM_INTERVAL_END != 0),
            action: element.get(2).and_then(verdict).unwrap_or(Action::Continue),
        })
    }

    /// In a set of intervals, an element reaches up to the next one.
    fn ranges(mut elements: Vec<Self>) -> Vec<(Range, Action)> {
        let has_intervals = elements.iter().any(|element| element.ends_range);
        elements.sort_by_key(|element| (element.key, !element.ends_range));
        let last = |at: usize| match elements.get(at + 1) {
            _ if !has_intervals => elements[at].key,
            Some(next) => next.key.saturating_sub(1),
            None => u128::MAX,
        };
        let starts = elements.iter().enumerate().filter(|(_, element)| !element.ends_range);
        starts.map(|(at, element)| (element.key..=last(at), element.action.clone())).collect()
    }
}

fn verdict(data: Attributes) -> Option<Action> {
    let verdict = data.get(2)?;
    Some(match integer(verdict, 1)? {
        libc::NF_ACCEPT => Action::Accept,
        libc::NF_DROP => Action::Refuse,
        libc::NFT_RETURN => Action::Return,
        libc::NFT_JUMP => Action::Jump(verdict.text(2)?.into()),
        libc::NFT_GOTO => Action::Goto(verdict.text(2)?.into()),
        _ => Action::Continue,
    })
}

fn extension(it: Attributes) -> Option<Extension> {
    Some(Extension { name: it.text(1)?.into(), revision: integer(it, 2)?.try_into().ok()?, data: it.get(3)?.0.into() })
}

fn integer(attributes: Attributes, kind: u16) -> Option<i32> {
    attributes.array(kind).map(i32::from_be_bytes)
}

fn value(attributes: Attributes<'_>, kind: u16) -> Option<&[u8]> {
    Some(attributes.get(kind)?.get(1)?.0)
}

/// A mask of this many bytes.
fn leading(bytes: usize) -> u128 {
    Condition::number(&vec![u8::MAX; bytes])
}
