//! Finds the members of many sets among many pods. It reads each pod's labels once, and then works on bitmaps, so
//! the work is the sum of the pods and the selectors and not their product.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use roaring::RoaringBitmap;

use super::label_index::LabelIndex;
use super::owners::Owner;
use super::{Content, Member, PodPeer, Set};
use crate::Protocol;

pub(super) struct MemberIndex<'a> {
    /// Those of the owners, and then those of their rivals.
    addresses: Vec<IpAddr>,
    /// The position of each rival, and that of its owner.
    rivals: Vec<(u32, u32)>,
    by_labels: LabelIndex<'a>,
    by_namespace_labels: LabelIndex<'a>,
    by_namespace: HashMap<&'a str, RoaringBitmap>,
    /// For each named port and each number that it resolves to, the pods that declare it.
    by_port: HashMap<(Protocol, &'a str), BTreeMap<u16, RoaringBitmap>>,
}

impl<'a> MemberIndex<'a> {
    /// Indexes only what `sets` need, so do not ask about other sets.
    pub fn new(sets: &[&'a Arc<Set>], owners: &[(IpAddr, &'a Owner)]) -> Self {
        let selectors = || sets.iter().flat_map(|set| set.selectors());
        let rivals = || (0..).zip(owners).flat_map(|(at, &(ip, it))| it.rivals.iter().map(move |it| (at, (ip, it))));
        let positions = (owners.len() as u32..).zip(rivals().map(|(owner, _)| owner)).collect();
        let owners: Vec<_> = owners.iter().copied().chain(rivals().map(|(_, rival)| rival)).collect();
        let mut index = Self {
            addresses: owners.iter().map(|it| it.0).collect(),
            rivals: positions,
            by_labels: LabelIndex::new(selectors(), owners.iter().map(|it| Some(&it.1.pod.labels))),
            by_namespace_labels: LabelIndex::new(selectors(), owners.iter().map(|it| it.1.namespace_labels.as_ref())),
            by_namespace: HashMap::new(),
            by_port: HashMap::new(),
        };
        for set in sets {
            if let Content::NamedPorts { protocol, names, .. } = &set.content {
                index.by_port.extend(names.iter().map(|name| ((*protocol, &**name), BTreeMap::new())));
            }
        }
        for (position, (_, owner)) in (0..).zip(owners) {
            index.by_namespace.entry(owner.name.namespace()).or_default().insert(position);
            for (name, protocol, port) in &owner.pod.named_ports {
                if let Some(numbers) = index.by_port.get_mut(&(*protocol, name)) {
                    numbers.entry(*port).or_default().insert(position);
                }
            }
        }
        index
    }

    /// Counts the set's members without listing them.
    pub fn count(&self, set: &Set) -> usize {
        self.positions(set).values().map(|pods| pods.len() as usize).sum()
    }

    pub fn members(&self, set: &Set) -> BTreeSet<Member> {
        let at =
            |(port, pods): (u16, RoaringBitmap)| pods.into_iter().map(move |it| (self.addresses[it as usize], port));
        self.positions(set).into_iter().flat_map(at).collect()
    }

    /// For each port, the pods that are members of the set with that port.
    fn positions(&self, set: &Set) -> BTreeMap<u16, RoaringBitmap> {
        let in_namespace = |namespace: &str| self.by_namespace.get(namespace).cloned().unwrap_or_default();
        let mut positions = BTreeMap::<_, RoaringBitmap>::new();
        match &set.content {
            Content::Addresses(..) | Content::Ports(_) | Content::Names(_) => {}
            Content::Pods(peers) => {
                for peer in peers {
                    let (candidates, pods) = match peer {
                        PodPeer::Neighbours { namespace, pods } => (in_namespace(namespace), pods),
                        PodPeer::Anywhere { namespaces, pods } => (self.by_namespace_labels.select(namespaces), pods),
                    };
                    *positions.entry(0).or_default() |= self.by_labels.narrow(candidates, pods);
                }
            }
            Content::NamedPorts { protocol, names, namespace } => {
                let scope = namespace.as_deref().map_or_else(|| self.by_labels.all(), in_namespace);
                for (&port, pods) in names.iter().flat_map(|name| &self.by_port[&(*protocol, &**name)]) {
                    *positions.entry(port).or_default() |= pods & &scope;
                }
            }
        }
        for pods in positions.values_mut() {
            for &(rival, owner) in &self.rivals {
                if !pods.remove(rival) || set.excludes_contested {
                    pods.remove(owner);
                }
            }
        }
        positions
    }
}
