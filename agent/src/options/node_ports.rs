//! Which of the node's addresses answer on NodePorts.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use nodeweir_model::Family;

use super::addresses::parse_range;
use super::values::textual;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodePortEntry {
    Primary,
    Localhost,
    All,
    Range(IpNet),
}
textual!(NodePortEntry);

impl FromStr for NodePortEntry {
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

impl fmt::Display for NodePortEntry {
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
    pub(super) entries: Vec<NodePortEntry>,
    /// In iptables mode, "every address" includes loopback.
    pub(super) implies_localhost: bool,
}

impl NodePortAddresses {
    /// `primary` has the node's primary addresses.
    pub fn ranges(&self, family: Family, primary: &[IpAddr]) -> Vec<IpNet> {
        // As in kube-proxy, ranges of one family put no limit on the other.
        if self.entries.iter().all(|entry| matches!(entry, NodePortEntry::Range(range) if !family.has(range.addr()))) {
            return vec![family.everything()];
        }
        let mut ranges = Vec::new();
        for entry in &self.entries {
            match *entry {
                NodePortEntry::Primary => ranges.extend(primary.iter().copied().map(IpNet::from)),
                NodePortEntry::Localhost => {}
                NodePortEntry::All => ranges.push(family.everything()),
                NodePortEntry::Range(range) => ranges.push(range),
            }
        }
        IpNet::aggregate(&family.ranges(&ranges))
    }

    /// The loopback address on which the proxy listens, if any.
    pub fn localhost(&self, family: Family) -> Option<IpAddr> {
        let localhost = family.localhost();
        self.entries.iter().find_map(|entry| match *entry {
            NodePortEntry::Primary => None,
            NodePortEntry::Localhost => Some(localhost),
            NodePortEntry::All => self.implies_localhost.then_some(localhost),
            NodePortEntry::Range(range) if range.contains(&localhost) => {
                (range.prefix_len() > 0 || self.implies_localhost).then_some(localhost)
            }
            NodePortEntry::Range(range) => family.loopback_range().contains(&range).then_some(range.addr()),
        })
    }
}
