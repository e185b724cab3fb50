//! What the objects mean for one pod.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;

use super::object::{EgressAddress, Ranking};
use crate::Family;
use crate::directory::Labels;

/// A pod's labels and its namespace's, as far as the API server has shown them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Subject {
    pub namespace: Option<Labels>,
    pub pod: Option<Labels>,
}

/// What becomes of a pod's packets for some destinations outside the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fate {
    LeavesAs(IpAddr),
    /// The object has no usable address of the family.
    NoAddress,
    /// The object may select the pod, whose labels are not known.
    Unplaced,
}

/// Of one family, with the narrowest destinations first. The first that holds an address decides.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Profile(pub Vec<(IpNet, Fate)>);

impl Profile {
    pub fn fate(&self, destination: IpAddr) -> Option<Fate> {
        self.0.iter().find(|(range, _)| range.contains(&destination)).map(|&(_, fate)| fate)
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.0.iter().filter_map(|(_, fate)| if let Fate::LeavesAs(address) = *fate { Some(address) } else { None })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Match {
    Yes,
    Maybe,
}

/// The objects that select a pod, or may, in the order of their ranking.
pub struct Selection<'a>(Vec<(&'a EgressAddress, Match)>);

impl<'a> Selection<'a> {
    pub fn of(subject: &Subject, ranking: &'a Ranking) -> Self {
        let selects = |object: &'a EgressAddress| {
            let mut outcome = Match::Yes;
            for (selector, labels) in [(&object.namespaces, &subject.namespace), (&object.pods, &subject.pod)] {
                match labels {
                    Some(labels) if !selector.matches(labels) => return None,
                    None if !selector.0.is_empty() => outcome = Match::Maybe,
                    _ => {}
                }
            }
            Some((object, outcome))
        };
        Self(ranking.objects().iter().filter_map(selects).collect())
    }

    pub fn is_certain(&self) -> bool {
        self.0.iter().all(|(_, outcome)| *outcome == Match::Yes)
    }

    /// Each range with the object that has it, the narrowest first.
    fn ranges(&self) -> Vec<(IpNet, &'a EgressAddress, Match)> {
        let mut owners = BTreeMap::new();
        for &(object, outcome) in &self.0 {
            for &range in &object.destinations {
                owners.entry((u8::MAX - range.prefix_len(), range)).or_insert((range, object, outcome));
            }
        }
        owners.into_values().collect()
    }

    pub fn profile(&self, family: Family) -> Profile {
        let fate = |object: &EgressAddress, outcome| match outcome {
            Match::Yes => object.usable_address(family).map_or(Fate::NoAddress, Fate::LeavesAs),
            Match::Maybe => Fate::Unplaced,
        };
        let ranges = self.ranges().into_iter().filter(|(range, ..)| family.has(range.addr()));
        Profile(ranges.map(|(range, object, outcome)| (range, fate(object, outcome))).collect())
    }

    pub fn decider(&self, destination: IpAddr) -> Option<&'a EgressAddress> {
        self.ranges().into_iter().find(|(range, ..)| range.contains(&destination)).map(|(_, object, _)| object)
    }

    /// Each object that loses some of its destinations, with one that takes them.
    pub fn losers(&self) -> Vec<(&'a EgressAddress, &'a EgressAddress)> {
        let ranges = if self.0.len() > 1 && self.is_certain() { self.ranges() } else { Vec::new() };
        let winner = |loser: &'a EgressAddress| {
            let is_lost = |range: &IpNet| loser.destinations.iter().any(|own| own.contains(range));
            let taken = ranges.iter().find(|(range, owner, _)| owner.name != loser.name && is_lost(range));
            taken.map(|&(_, winner, _)| (loser, winner))
        };
        self.0.iter().filter_map(|&(object, _)| winner(object)).collect()
    }
}
