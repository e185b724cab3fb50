//! Which of the node's addresses answer on NodePorts.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use nodeweir_model::Family;

use super::values::{parse_range, textual};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    Primary,
    Localhost,
    All,
    Range(IpNet),
}
textual!(Entry);

impl FromStr for Entry {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim() {
            "primary" => Ok(Self::Primary),
            "localhost" => Ok(Self::Localhost),
            "all" => Ok(Self::All),
            _ => parse_range(text).map(Self::Range).map_err(|error| error + ", nor primary, localhost or all"),
        }
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Primary => f.write_str("primary"),
            Self::Localhost => f.write_str("localhost"),
            Self::All => f.write_str("all"),
            Self::Range(range) => range.fmt(f),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodePortAddresses {
    pub(super) entries: Vec<Entry>,
    /// In iptables mode, "every address" includes loopback.
    pub(super) implies_localhost: bool,
}

impl NodePortAddresses {
    /// `primary` has the node's primary addresses.
    pub fn ranges(&self, family: Family, primary: &[IpAddr]) -> Vec<IpNet> {
        // As in kube-proxy, ranges of one family put no limit on the other.
        if self.entries.iter().all(|entry| matches!(entry, Entry::Range(range) if !family.has(range.addr()))) {
            return vec![family.everything()];
        }
        let ranges = self.entries.iter().flat_map(|entry| match *entry {
            Entry::Primary => primary.iter().map(|&ip| ip.into()).collect(),
            Entry::Localhost => Vec::new(),
            Entry::All => vec![family.everything()],
            Entry::Range(range) => vec![range],
        });
        IpNet::aggregate(&family.ranges(&ranges.collect::<Vec<_>>()))
    }

    /// The loopback address on which the proxy listens, if any.
    pub fn localhost(&self, family: Family) -> Option<IpAddr> {
        let localhost = family.localhost();
        self.entries.iter().find_map(|entry| match *entry {
            Entry::Primary => None,
            Entry::Localhost => Some(localhost),
            Entry::All => self.implies_localhost.then_some(localhost),
            Entry::Range(range) if range.contains(&localhost) => {
                (range.prefix_len() > 0 || self.implies_localhost).then_some(localhost)
            }
            Entry::Range(range) => family.loopback_range().contains(&range).then_some(range.addr()),
        })
    }
}
