//! The table's sets.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use nodeweir_model::egress::{Plan, Profile};
use nodeweir_model::{Digest, Family};

use crate::nft::Field::Source;
use crate::nft::{Batch, Data, Element, Holds, Set, Verdict};

pub const SELECTED: Set = Set::new("selected", &[Source], Holds::Keys);
pub const PROFILES: Set = Set::new("profiles", &[Source], Holds::Verdicts);
pub const NODES: Set = Set::new("nodes", &[Source], Holds::Keys);
pub const PEERS: Set = Set::new("peers", &[Source], Holds::Keys);

pub fn profile_chain(profile: &Profile) -> String {
    format!("profile-{}", Digest::of(profile))
}

/// Those of one family.
#[derive(Default)]
pub struct Elements {
    /// Each pod's address, with the name of its chain.
    pods: BTreeMap<IpAddr, String>,
    nodes: BTreeSet<IpAddr>,
    peers: BTreeSet<IpAddr>,
}

impl Elements {
    pub fn of(plan: &Plan, family: Family) -> Self {
        let of_family = |all: &BTreeSet<IpAddr>| all.iter().copied().filter(|&ip| family.has(ip)).collect();
        let pods = plan.pods.iter().filter(|(ip, _)| family.has(**ip));
        Self {
            pods: pods.map(|(&ip, profile)| (ip, profile_chain(profile))).collect(),
            nodes: of_family(&plan.inside.nodes),
            peers: of_family(&plan.peers),
        }
    }

    /// The pods' chains must exist.
    pub fn write(&self, batch: &mut Batch, old: &Self) {
        let key = |&ip: &IpAddr| ip.into();
        let selected = |all: &Self| BTreeSet::from_iter(all.pods.keys().copied());
        let differing = |one: &Self, other: &Self| -> Vec<Element> {
            let changed = one.pods.iter().filter(|(ip, chain)| other.pods.get(ip) != Some(chain));
            changed.map(|(ip, it)| Element { key: key(ip), data: Data::Verdict(Verdict::Goto(it.clone())) }).collect()
        };
        batch.change_keys(&SELECTED, &selected(old), &selected(self), key);
        batch.delete_elements(&PROFILES, differing(old, self));
        batch.add_elements(&PROFILES, differing(self, old));
        batch.change_keys(&NODES, &old.nodes, &self.nodes, key);
        batch.change_keys(&PEERS, &old.peers, &self.peers, key);
    }
}
