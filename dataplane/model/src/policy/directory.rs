//! Which pod has each address.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use roaring::MultiOps;
use thin_vec::ThinVec;

use super::member_index::LabelIndex;
use super::{Content, Identity, Labels, LeaseHolder, Namespace, Pod, PodPeer, Set};
use crate::Family;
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

    fn is_like(&self, other: &Self) -> bool {
        self.name.namespace() == other.name.namespace()
            && self.pod.labels == other.pod.labels
            && self.pod.named_ports == other.pod.named_ports
    }
}

/// The addresses whose owner may have changed, each with its previous owner.
pub(super) type Touched = [(IpAddr, Option<Owner>)];

#[derive(Debug, Default)]
pub(super) struct Directory {
    namespaces: HashMap<Box<str>, Namespace>,
    pods: HashMap<Name, Arc<Pod>>,
    leases: HashMap<IpAddr, LeaseHolder>,
    /// The holders of leases as we last saw them. A pod can outlive its object, and keeps its identity until DEL.
    last_seen: HashMap<IpAddr, Identity>,
    /// The pods whose status lists the address. There can be several, since an old pod's status may lag.
    claimants: HashMap<IpAddr, Vec<Name>>,
    /// The addresses whose owner may have changed since the last [`settle`](Self::settle).
    touched: HashSet<IpAddr>,
    /// This and the rest are as of the last `settle`.
    owners: HashMap<IpAddr, Owner>,
    by_namespace: HashMap<Box<str>, BTreeSet<IpAddr>>,
    /// The addresses whose owner has rivals.
    pub contested: BTreeSet<IpAddr>,
}

impl Directory {
    pub fn set_pod(&mut self, name: Name, pod: Option<Pod>) {
        if self.pods.get(&name).map(|it| &**it) == pod.as_ref() {
            return;
        }
        let old = self.pods.remove(&name).unwrap_or_default();
        for ip in &old.addresses {
            self.claimants.get_mut(ip).into_iter().for_each(|names| names.retain(|other| *other != name));
            if self.claimants.get(ip).is_some_and(Vec::is_empty) {
                self.claimants.remove(ip);
            }
        }
        self.touched.extend(&old.addresses);
        if old.is_local || pod.as_ref().is_some_and(|pod| pod.is_local) {
            for (&ip, lease) in self.leases.iter().filter(|(_, lease)| lease.pod == name) {
                self.touched.insert(ip);
                if lease.is(&name, &old) {
                    self.last_seen.insert(ip, Identity { name: name.clone(), pod: old.clone() });
                }
            }
        }
        if let Some(pod) = pod {
            for &ip in &pod.addresses {
                self.claimants.entry(ip).or_insert_with(|| Vec::with_capacity(1)).push(name.clone());
                self.touched.insert(ip);
            }
            self.pods.insert(name, pod.into());
        }
    }

    pub fn namespace(&self, name: &str) -> Option<&Namespace> {
        self.namespaces.get(name)
    }

    pub fn set_namespace(&mut self, name: &str, namespace: Option<Namespace>) {
        self.namespaces.remove(name);
        self.namespaces.extend(namespace.map(|namespace| (name.into(), namespace)));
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

    /// Each address that a pod's status lists, with that pod.
    pub fn listed(&self, is_wanted: impl Fn(IpAddr) -> bool) -> Vec<(IpAddr, Identity)> {
        let addresses = self.claimants.keys().copied().filter(|&ip| is_wanted(ip));
        addresses.flat_map(|ip| self.claimants(ip).map(move |identity| (ip, identity))).collect()
    }

    pub fn set_leases(&mut self, leases: HashMap<IpAddr, LeaseHolder>) {
        self.last_seen.retain(|ip, seen| leases.get(ip).is_some_and(|lease| lease.is(&seen.name, &seen.pod)));
        let old = std::mem::replace(&mut self.leases, leases);
        self.touched.extend(old.keys().chain(self.leases.keys()).filter(|ip| old.get(ip) != self.leases.get(ip)));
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
        let mut all: Vec<_> = self.claimants(ip).map(|claimant| self.as_owner(claimant)).collect();
        all.sort_by_key(|owner| (owner.pod.is_local, owner.pod.created, owner.name.clone()));
        let owner = all.pop()?;
        Some(Owner { rivals: all.into_iter().filter(|rival| !rival.is_like(&owner)).collect(), ..owner })
    }

    fn holder(&self, ip: IpAddr) -> Option<Identity> {
        let lease = self.leases.get(&ip)?;
        let shown = self.identity(&lease.pod).filter(|it| lease.is(&it.name, &it.pod));
        shown.or_else(|| self.last_seen.get(&ip).cloned())
    }

    fn claimants(&self, ip: IpAddr) -> impl Iterator<Item = Identity> {
        self.claimants.get(&ip).into_iter().flatten().filter_map(|name| self.identity(name))
    }

    fn identity(&self, name: &Name) -> Option<Identity> {
        self.pods.get_key_value(name).map(|(name, pod)| Identity { name: name.clone(), pod: pod.clone() })
    }

    fn as_owner(&self, Identity { name, pod }: Identity) -> Owner {
        let namespace_labels = self.namespaces.get(name.namespace()).map(|it| it.labels.clone());
        Owner { name, pod, namespace_labels, rivals: ThinVec::new() }
    }

    /// Brings the owners up to date. Returns the addresses that may have changed, each with its previous owner.
    pub fn settle(&mut self) -> Vec<(IpAddr, Option<Owner>)> {
        let mut touched = Vec::new();
        for ip in std::mem::take(&mut self.touched) {
            let old = self.owners.remove(&ip);
            if let Some(namespace) = old.as_ref().map(|old| old.name.namespace())
                && self.by_namespace.get_mut(namespace).is_some_and(|all| all.remove(&ip) && all.is_empty())
            {
                self.by_namespace.remove(namespace);
            }
            self.contested.remove(&ip);
            if let Some(new) = self.resolve(ip) {
                self.contested.extend((!new.rivals.is_empty()).then_some(ip));
                self.by_namespace.entry(new.name.namespace().into()).or_default().insert(ip);
                self.owners.insert(ip, new);
            }
            touched.push((ip, old));
        }
        touched
    }

    pub fn owner(&self, ip: IpAddr) -> Option<&Owner> {
        self.owners.get(&ip)
    }

    pub fn owners_in(&self, namespace: &str) -> impl Iterator<Item = (IpAddr, &Owner)> {
        self.by_namespace.get(namespace).into_iter().flatten().map(|&ip| (ip, &self.owners[&ip]))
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
                    return self.owners.iter().map(|(&ip, owner)| (ip, owner)).filter(|it| is_wanted(it.0)).collect();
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
        addresses.filter(|&&ip| is_wanted(ip)).map(|&ip| (ip, &self.owners[&ip])).collect()
    }
}
