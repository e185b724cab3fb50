//! What a table holds, and the changes to it.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use super::{EndpointMap, List, Policy, SharedList, SourceRanges, Step};
use crate::{Frontend, Protocol};

/// Stands for the step with which some frontends begin.
///
/// The kernel walks all verdicts whenever one is added. So frontends lead to classes, and only those have verdicts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Class(pub u32);

/// Stands for a Service port that has a scheduler or affinity. It is never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PortNumber(pub u32);

/// Stands for one endpoint of such a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tag(pub u32);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Element {
    Class { frontend: Frontend, class: Class },
    Verdict { class: Class, step: Arc<Step> },
    Endpoint { frontend: Frontend, list: List, index: u32, endpoint: SocketAddr },
    SharedEndpoint { list: SharedList, index: u32, endpoint: SocketAddr },
    Port { frontend: Frontend, port: PortNumber },
    Slot { port: PortNumber, policy: Policy, index: u32, tag: Tag },
    Member { port: PortNumber, protocol: Protocol, policy: Policy, tag: Tag, endpoint: SocketAddr },
    ClusterIp(IpAddr),
    Hairpin(IpAddr),
}

/// Apply in one transaction: add the maps and chains, delete the `removed` elements, then add the `added` ones.
#[derive(Debug, Default)]
pub struct Diff {
    /// These need an earlier transaction, since a set of ranges takes effect slightly after its commit's rules.
    pub source_ranges: Vec<SourceRanges>,
    pub maps: Vec<EndpointMap>,
    pub chains: Vec<Arc<Step>>,
    pub removed: Vec<Element>,
    pub added: Vec<Element>,
}

impl Diff {
    pub fn is_empty(&self) -> bool {
        self.chains.is_empty() && self.removed.is_empty() && self.added.is_empty()
    }

    pub(super) fn replace(&mut self, before: Option<Element>, after: Option<Element>) {
        if before != after {
            if let Some(element) = before {
                self.removed.push(element);
            }
            if let Some(element) = after {
                self.added.push(element);
            }
        }
    }

    /// For elements that are keyed by their index.
    pub(super) fn compare<T: Copy + Eq>(&mut self, before: &[T], after: &[T], element: impl Fn(u32, T) -> Element) {
        for (these, those, out) in [(before, after, &mut self.removed), (after, before, &mut self.added)] {
            let differing = (0..).zip(these).filter(|&(index, this)| those.get(index as usize) != Some(this));
            out.extend(differing.map(|(index, &this)| element(index, this)));
        }
    }
}

/// Orders the sorted `wanted` so that as many as possible keep their index in `old`.
pub(super) fn refill<T: Copy + Ord>(old: &[T], wanted: &Arc<[T]>) -> Arc<[T]> {
    let position = |index: usize| wanted.binary_search(old.get(index)?).ok();
    let kept: Vec<_> = (0..wanted.len()).map(position).collect();
    if kept.iter().enumerate().all(|(index, position)| position.is_none_or(|it| it == index)) {
        return wanted.clone();
    }
    let mut is_placed = vec![false; wanted.len()];
    for &position in kept.iter().flatten() {
        is_placed[position] = true;
    }
    let mut unplaced = (0..wanted.len()).filter(|&position| !is_placed[position]);
    kept.into_iter().filter_map(|position| Some(wanted[position.or_else(|| unplaced.next())?])).collect()
}
