//! The pod that owns each address, as of the last plan.
//!
//! The pods themselves are the agent's, which shares them with us and tells us of each change. Nearly every address
//! has one pod, which is then kept only as its [`Owner`].

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use roaring::MultiOps;
use thin_vec::ThinVec;

use super::label_index::LabelIndex;
use super::node_ranges::NodeRanges;
use super::{Content, PodPeer, Set};
use crate::Family;
use crate::directory::{Identity, Labels, LeaseHolder, Namespace, Pod};
use crate::services::Name;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Owner {
    pub name: Name,
    pub pod: Arc<Pod>,
    /// `None` until the namespace has been seen, and no selector matches it until then.
    pub namespace_labels: Option<Labels>,
    /// Other pods that list the address, and that policies could tell from this one. It has only the rights of all.
    pub rivals: ThinVec<Owner>,
}

impl Owner {
    pub fn with_rivals(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(&self.rivals)
    }

    fn identity(&self) -> Identity {
        Identity { name: self.name.clone(), pod: self.pod.clone() }
    }

    fn is_like(&self, other: &Self) -> bool {
        self.name.namespace() == other.name.namespace()
            && self.pod.labels == other.pod.labels
            && self.pod.named_ports == other.pod.named_ports
    }
}

/// The addresses whose owner may have changed, each with its previous owner.
pub(super) type Touched = [(IpAddr, Option<Owner>)];

#[derive(Debug, Default)]
pub(super) struct Owners {
    pub node_ranges: NodeRanges,
    namespaces: HashMap<Box<str>, Namespace>,
    /// They can hold a lease before their status lists its address.
    local_pods: HashMap<Name, Arc<Pod>>,
    leases: HashMap<IpAddr, LeaseHolder>,
    /// The holders of leases as we last saw them. A pod can outlive its object, and keeps its identity until DEL.
    last_seen: HashMap<IpAddr, Identity>,
    /// The pods whose status lists an address, unless that is just its settled owner. There can be several, since an
    /// old pod's status may lag.
    claimants: HashMap<IpAddr, Vec<Identity>>,
    /// The addresses whose owner may have changed since the last [`settle`](Self::settle).
    touched: HashSet<IpAddr>,
    /// This and the rest are as of the last `settle`.
    settled: HashMap<IpAddr, Owner>,
    by_namespace: HashMap<Box<str>, BTreeSet<IpAddr>>,
    /// The addresses whose owner has rivals.
    pub contested: BTreeSet<IpAddr>,
}

impl Owners {
    /// `old` is what the last call has given as `new`.
    pub fn change_pod(&mut self, name: Name, old: Option<Arc<Pod>>, new: Option<Arc<Pod>>) {
        if let Some(old) = &old {
            for &ip in &old.addresses {
                self.claimants_mut(ip).retain(|other| other.name != name);
            }
        }
        let old_local = self.local_pods.remove(&name);
        if old_local.is_some() || new.as_ref().is_some_and(|pod| pod.is_local) {
            for (&ip, lease) in self.leases.iter().filter(|(_, lease)| lease.pod == name) {
                self.touched.insert(ip);
                if let Some(pod) = old_local.clone().filter(|pod| lease.is(&name, pod)) {
                    self.last_seen.insert(ip, Identity { name: name.clone(), pod });
                }
            }
        }
        let Some(pod) = new else { return };
        for &ip in &pod.addresses {
            let claimants = self.claimants_mut(ip);
            claimants.reserve_exact(1);
            claimants.push(Identity { name: name.clone(), pod: pod.clone() });
        }
        if pod.is_local {
            self.local_pods.insert(name, pod);
        }
    }

    /// Finds the pod by a search, as only a test can afford to.
    #[cfg(feature = "arbitrary")]
    pub fn pod(&self, name: &Name) -> Option<Arc<Pod>> {
        let settled = self.by_namespace.get(name.namespace()).into_iter().flatten();
        let settled = settled.filter(|ip| !self.claimants.contains_key(ip)).map(|ip| &self.settled[ip]);
        let listed = self.claimants.values().flatten().map(|it| (&it.name, &it.pod));
        let mut all = listed.chain(settled.map(|it| (&it.name, &it.pod))).chain(&self.local_pods);
        all.find(|(other, _)| *other == name).map(|(_, pod)| pod.clone())
    }

    /// Marks the address as touched.
    fn claimants_mut(&mut self, ip: IpAddr) -> &mut Vec<Identity> {
        self.touched.insert(ip);
        self.claimants.entry(ip).or_insert_with(|| Vec::from_iter(self.settled.get(&ip).map(Owner::identity)))
    }

    pub fn namespace(&self, name: &str) -> Option<&Namespace> {
        self.namespaces.get(name)
    }

    pub fn namespace_labels(&self) -> impl Iterator<Item = (&str, &Labels)> {
        self.namespaces.iter().map(|(name, namespace)| (&**name, &namespace.labels))
    }

    /// The pods of this node as they are now, with those that have outlived their objects.
    pub fn local_labels(&self) -> impl Iterator<Item = (&Name, &Labels)> {
        let outlived = self.last_seen.values().map(|it| (&it.name, &it.pod));
        self.local_pods.iter().chain(outlived).map(|(name, pod)| (name, &pod.labels))
    }

    pub fn set_namespace(&mut self, name: &str, namespace: Option<Namespace>) {
        match namespace {
            Some(namespace) => self.namespaces.insert(name.into(), namespace),
            None => self.namespaces.remove(name),
        };
        self.touched.extend(self.by_namespace.get(name).into_iter().flatten().chain(&self.contested));
    }

    pub fn is_terminating(&self, namespace: &str) -> bool {
        self.namespaces.get(namespace).is_some_and(|it| it.terminating)
    }

    /// Its policies may have gone before its pods.
    pub fn is_terminating_or_gone(&self, namespace: &str) -> bool {
        self.namespaces.get(namespace).is_none_or(|it| it.terminating)
    }

    pub fn has_leases_in(&self, namespace: &str) -> bool {
        self.leases.values().any(|lease| lease.pod.namespace() == namespace)
    }

    /// Takes what an earlier agent knew of the holders of leases. Call before the leases are set.
    pub fn remember(&mut self, identities: impl IntoIterator<Item = (IpAddr, Identity)>) {
        self.last_seen.extend(identities);
    }

    pub fn last_holder(&self, ip: IpAddr) -> Option<LeaseHolder> {
        let seen = |it: &Identity| LeaseHolder { pod: it.name.clone(), uid: Some(it.pod.uid.clone()) };
        self.leases.get(&ip).cloned().or_else(|| self.last_seen.get(&ip).map(seen))
    }

    pub fn identities(&self) -> BTreeMap<IpAddr, Identity> {
        let held = self.leases.keys().filter_map(|&ip| Some((ip, self.holder(ip)?)));
        // While the leases are unknown, what we remember is all that there is.
        self.last_seen.clone().into_iter().chain(held).collect()
    }

    /// Returns the namespaces of the pods that it has forgotten.
    pub fn set_leases(&mut self, leases: HashMap<IpAddr, LeaseHolder>) -> Vec<Box<str>> {
        let has_left =
            |ip: &IpAddr, seen: &mut Identity| !leases.get(ip).is_some_and(|it| it.is(&seen.name, &seen.pod));
        let departed = self.last_seen.extract_if(has_left).map(|(_, seen)| seen.name.namespace().into()).collect();
        let old = std::mem::replace(&mut self.leases, leases);
        let all = old.keys().chain(self.leases.keys());
        let changed: Vec<IpAddr> = all.filter(|ip| old.get(ip) != self.leases.get(ip)).copied().collect();
        for ip in changed {
            // The lease's holder is about to be the owner, so the pod that lists the address needs a place of its own.
            self.claimants_mut(ip);
        }
        departed
    }

    pub fn lease(&self, ip: IpAddr) -> Option<&LeaseHolder> {
        self.leases.get(&ip)
    }

    pub fn touch(&mut self, addresses: impl IntoIterator<Item = IpAddr>) {
        self.touched.extend(addresses);
    }

    /// The owner as it is now. A lease overrules the API server, so that a reused address inherits nothing.
    pub fn resolve(&self, ip: IpAddr) -> Option<Owner> {
        if self.leases.contains_key(&ip) {
            return self.holder(ip).map(|holder| self.as_owner(holder));
        }
        let mut claimants = match self.claimants.get(&ip) {
            Some(claimants) => claimants.clone(),
            None => return self.settled.get(&ip).map(|owner| self.as_owner(owner.identity())),
        };
        claimants.retain(|claimant| !self.node_ranges.has_lost(&claimant.pod, ip));
        claimants.sort_by_key(Identity::rank);
        let mut all: Vec<_> = claimants.into_iter().map(|claimant| self.as_owner(claimant)).collect();
        let owner = all.pop()?;
        Some(Owner { rivals: all.into_iter().filter(|rival| !rival.is_like(&owner)).collect(), ..owner })
    }

    fn holder(&self, ip: IpAddr) -> Option<Identity> {
        let lease = self.leases.get(&ip)?;
        let shown = self.local_pods.get(&lease.pod).filter(|pod| lease.is(&lease.pod, pod));
        let shown = shown.map(|pod| Identity { name: lease.pod.clone(), pod: pod.clone() });
        shown.or_else(|| self.last_seen.get(&ip).cloned())
    }

    fn as_owner(&self, Identity { name, pod }: Identity) -> Owner {
        let namespace_labels = self.namespaces.get(name.namespace()).map(|it| it.labels.clone());
        Owner { name, pod, namespace_labels, rivals: ThinVec::new() }
    }

    /// Brings the owners up to date. Returns the addresses that may have changed, each with its previous owner.
    pub fn settle(&mut self) -> Vec<(IpAddr, Option<Owner>)> {
        for ip in self.node_ranges.take_changed(self.settled.keys().chain(self.claimants.keys()).copied()) {
            self.claimants_mut(ip);
        }
        let mut touched = Vec::new();
        for ip in std::mem::take(&mut self.touched) {
            let new = self.resolve(ip);
            if !self.leases.contains_key(&ip)
                && self.claimants.get(&ip).is_some_and(|all| all.len() <= usize::from(new.is_some()))
            {
                self.claimants.remove(&ip);
            }
            let old = self.settled.remove(&ip);
            if let Some(namespace) = old.as_ref().map(|old| old.name.namespace())
                && self.by_namespace.get_mut(namespace).is_some_and(|all| all.remove(&ip) && all.is_empty())
            {
                self.by_namespace.remove(namespace);
            }
            self.contested.remove(&ip);
            if let Some(new) = new {
                if !new.rivals.is_empty() {
                    self.contested.insert(ip);
                }
                self.by_namespace.entry(new.name.namespace().into()).or_default().insert(ip);
                self.settled.insert(ip, new);
            }
            touched.push((ip, old));
        }
        // The first list leaves it with room for every pod.
        self.claimants.shrink_to(1024);
        touched
    }

    pub fn owner(&self, ip: IpAddr) -> Option<&Owner> {
        self.settled.get(&ip)
    }

    /// The owners in the namespaces from which any of `sets` can have members.
    pub fn candidates(&self, sets: &[&Arc<Set>], families: &[Family]) -> Vec<(IpAddr, &Owner)> {
        let is_wanted = |ip: IpAddr| families.contains(&Family::of(ip));
        let mut names = HashSet::<&str>::new();
        let mut selectors = HashSet::new();
        for set in sets {
            match &set.content {
                Content::Addresses(..) | Content::Ports(_) | Content::Names(_) => {}
                Content::Pods(peers) => peers.iter().for_each(|peer| match peer {
                    PodPeer::Neighbours { namespace, .. } => _ = names.insert(namespace),
                    PodPeer::Anywhere { namespaces, .. } => _ = selectors.insert(namespaces),
                }),
                Content::NamedPorts { namespace: Some(namespace), .. } => _ = names.insert(namespace),
                Content::NamedPorts { namespace: None, .. } => {
                    return self.settled.iter().map(|(&ip, owner)| (ip, owner)).filter(|it| is_wanted(it.0)).collect();
                }
            }
        }
        if !selectors.is_empty() {
            let all: Vec<_> = self.namespaces.iter().collect();
            let index = LabelIndex::new(selectors.iter().copied(), all.iter().map(|it| Some(&it.1.labels)));
            let selected = selectors.iter().map(|selector| index.select(selector)).union();
            names.extend(selected.iter().map(|position| &**all[position as usize].0));
        }
        let addresses = names.into_iter().filter_map(|namespace| self.by_namespace.get(namespace)).flatten();
        addresses.filter(|&&ip| is_wanted(ip)).map(|&ip| (ip, &self.settled[&ip])).collect()
    }
}
