//! What the kernel cannot change about a chain or a set once it exists. The numbers are attributes from `nf_tables.h`.

use nodeweir_link::netlink::Attributes;
use nodeweir_model::Family;

use super::set::{ENDPOINT, length, type_id};
use super::{Chain, Field, Holds, Set};

const DYNAMIC: i32 = libc::NFT_SET_TIMEOUT | libc::NFT_SET_EVAL;

/// Where a base chain is hooked.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct ChainShape {
    kind: String,
    hook: u32,
    priority: i32,
}

impl ChainShape {
    /// `None` for a chain that has no hook.
    pub fn of(chain: &Chain) -> Option<Self> {
        chain.base.map(|(kind, hook, priority)| Self { kind: kind.into(), hook: hook as u32, priority })
    }

    pub fn read(chain: Attributes) -> Option<Self> {
        let hook: Attributes = chain.get(4)?;
        Some(Self { kind: chain.text(7)?.into(), hook: number(hook, 1)?, priority: number(hook, 2)? as i32 })
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct SetShape {
    pub flags: u32,
    pub key_type: u32,
    pub key_length: u32,
    pub data_type: Option<u32>,
    pub data_length: Option<u32>,
    /// Each element has expressions of its own, such as a counter. No set of ours is made so.
    has_expressions: bool,
}

impl SetShape {
    pub fn of(set: &Set, family: Family) -> Self {
        let (flags, data): (i32, Option<&[Field]>) = match set.holds {
            Holds::Keys => (0, None),
            Holds::Ranges => (libc::NFT_SET_INTERVAL, None),
            Holds::Records => (DYNAMIC, None),
            Holds::Expiring => (libc::NFT_SET_TIMEOUT, None),
            Holds::Verdicts => (libc::NFT_SET_MAP, None),
            Holds::Endpoints => (libc::NFT_SET_MAP, Some(ENDPOINT)),
            Holds::RecordedEndpoints => (libc::NFT_SET_MAP | DYNAMIC, Some(ENDPOINT)),
            Holds::Numbers => (libc::NFT_SET_MAP, Some(&[Field::Scratch])),
            Holds::RecordedNumbers => (libc::NFT_SET_MAP | DYNAMIC, Some(&[Field::Scratch])),
        };
        let verdicts: Option<u32> = (set.holds == Holds::Verdicts).then_some(libc::NFT_DATA_VERDICT);
        Self {
            flags: flags as u32,
            key_type: type_id(set.key, family),
            key_length: length(set.key, family),
            data_type: data.map(|fields| type_id(fields, family)).or(verdicts),
            data_length: data.map(|fields| length(fields, family)),
            has_expressions: false,
        }
    }

    pub fn read(set: Attributes) -> Self {
        Self {
            flags: number(set, 3).unwrap_or(0),
            key_type: number(set, 4).unwrap_or(0),
            key_length: number(set, 5).unwrap_or(0),
            data_type: number(set, 6),
            data_length: number(set, 7),
            has_expressions: set.get(17).or(set.get(18)).is_some(),
        }
    }
}

fn number(attributes: Attributes, kind: u16) -> Option<u32> {
    attributes.array(kind).map(u32::from_be_bytes)
}
