//! Tells a pod's address from one that the pod has only had, before a new Node got the range.
//!
//! The new Node's agent does not watch the pods of the deleted Node, and gives their addresses out again. We may not
//! watch the pod that gets one, and must not take it for the old pod.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;
use std::ops::RangeInclusive;

use super::Node;
use crate::directory::Pod;

#[derive(Debug, Default)]
pub(super) struct NodeRanges {
    /// By their first address, the Node's creation time and its name, with their last address.
    ranges: BTreeMap<(IpAddr, i64, Box<str>), IpAddr>,
    /// Those that have a range.
    nodes: HashSet<Box<str>>,
    /// The first and last addresses of the ranges that have come or gone since they were last taken.
    changed: BTreeMap<IpAddr, IpAddr>,
}

impl NodeRanges {
    /// Returns whether a range has changed.
    pub fn change(&mut self, name: &str, old: Option<&Node>, new: Option<&Node>) -> bool {
        let entries = |node: Option<&Node>| {
            let entry =
                |node: &Node, it: &RangeInclusive<IpAddr>| ((*it.start(), node.created, name.into()), *it.end());
            Vec::from_iter(node.into_iter().flat_map(|node| node.pod_addresses.iter().map(move |it| entry(node, it))))
        };
        let old = entries(old);
        let new = entries(new);
        let has_changed = old != new;
        if has_changed {
            self.changed.extend(old.iter().chain(&new).map(|((first, ..), last)| (*first, *last)));
            old.iter().for_each(|(key, _)| _ = self.ranges.remove(key));
            if new.is_empty() {
                self.nodes.remove(name)
            } else {
                self.nodes.insert(name.into())
            };
            self.ranges.extend(new);
        }
        has_changed
    }

    /// Whether the address now belongs to another Node, which is newer than the pod or has outlived the pod's Node.
    pub fn has_lost(&self, pod: &Pod, ip: IpAddr) -> bool {
        let Some(((_, created, node), last)) = self.ranges.range(..(ip, i64::MAX, Box::default())).next_back() else {
            return false;
        };
        let is_orphan = !pod.node.is_empty() && !self.nodes.contains(&pod.node);
        !pod.is_local && ip <= *last && *node != pod.node && (*created > pod.created || is_orphan)
    }

    /// Those of the `addresses` whose range has changed since the last call.
    pub fn take_changed(&mut self, addresses: impl Iterator<Item = IpAddr>) -> Vec<IpAddr> {
        let changed = std::mem::take(&mut self.changed);
        if changed.is_empty() {
            return Vec::new();
        }
        addresses.filter(|ip| changed.range(..=ip).next_back().is_some_and(|(_, last)| ip <= last)).collect()
    }
}
