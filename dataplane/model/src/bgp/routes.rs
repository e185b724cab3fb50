//! What a node announces.

use std::collections::{BTreeMap, BTreeSet};
use std::str::FromStr;
use std::sync::Arc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::excerpt;

pub type Routes = BTreeMap<IpNet, Arc<Attributes>>;

/// The agent stores these.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Attributes {
    /// No more than [`Community::LIMIT`].
    pub communities: BTreeSet<Community>,
    pub local_pref: Option<u32>,
    pub preference: Preference,
}

/// Routers use only the best of the nodes' routes for an address. So a node can stand back without knowing the others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Preference {
    #[default]
    Usual,
    Fallback,
    LastResort,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(untagged)]
pub enum Community {
    Standard([u16; 2]),
    Large([u32; 3]),
}

impl Community {
    /// With this many, a message still has room for 180 prefixes.
    pub const LIMIT: usize = 64;
    /// RFC 8326.
    pub const GRACEFUL_SHUTDOWN: Self = Self::Standard([0xffff, 0]);
}

impl FromStr for Community {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        fn numbers<T: FromStr, const COUNT: usize>(text: &str) -> Option<[T; COUNT]> {
            text.split(':').map(|part| part.parse().ok()).collect::<Option<Vec<T>>>()?.try_into().ok()
        }
        let community = match text {
            "no-export" => Some(Self::Standard([0xffff, 0xff01])),
            "no-advertise" => Some(Self::Standard([0xffff, 0xff02])),
            // MetalLB writes the prefix.
            _ => numbers(text).map(Self::Standard).or(numbers(text.trim_start_matches("large:")).map(Self::Large)),
        };
        community.ok_or_else(|| format!("{:?} is not a community such as 64512:100", excerpt(text)))
    }
}

#[test]
fn communities_are_read_in_every_usual_form() {
    assert_eq!("64512:100".parse(), Ok(Community::Standard([64512, 100])));
    assert_eq!("no-export".parse::<Community>(), "65535:65281".parse());
    for text in ["4200000000:1:2", "large:4200000000:1:2"] {
        assert_eq!(text.parse(), Ok(Community::Large([4_200_000_000, 1, 2])));
    }
    for text in ["", "1", "65536:1", "large:1:2", "1:2:3:4", "1:4294967296:1", "a:b"] {
        assert!(text.parse::<Community>().is_err(), "{text}");
    }
}
