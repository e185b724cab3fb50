//! Which pod has each address.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use roaring::MultiOps;

use super::member_index::LabelIndex;
use super::{Content, Labels, LeaseHolder, Namespace, Pod, PodPeer, Set};
use crate::Family;
use crate::services::Name;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Owner {
    pub name: Name,
    pub pod: Arc<Pod>,
    /// `None` until the namespace has been seen, and no selector matches it until then.
    pub namespace_labels: Option<Labels>,
}

/// The addresses whose owner may have changed, each with its previous owner.
pub(super) type Touched = [(IpAddr, Option<Owner>)];

#[derive(Debug, Default)]
pub(super) struct Directory {
    namespaces: HashMap<Box<str>, Namespace>,
    pods: HashMap<Name, Arc<Pod>>,
    leases: HashMap<IpAddr, LeaseHolder>,
    /// The pods whose status lists the address. There can be several, since an old pod's status may lag.
    claimants: HashMap<IpAddr, Vec<Name>>,
    /// The addresses whose owner may have changed since the last [`settle`](Self::settle).
    touched: HashSet<IpAddr>,
    /// `owners` and `by_namespace` are as of the last `settle`.
    owners: HashMap<IpAddr, Owner>,
    by_namespace: HashMap<Box<str>, BTreeSet<IpAddr>>,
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
            self.touched.extend(self.leases.iter().filter(|(_, lease)| lease.pod == name).map(|(&ip, _)| ip));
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
        self.touched.extend(self.by_namespace.get(name).into_iter().flatten());
    }

    pub fn is_terminating(&self, namespace: &str) -> bool {
        self.namespaces.get(namespace).is_some_and(|it| it.terminating)
    }

    pub fn set_leases(&mut self, leases: HashMap<IpAddr, LeaseHolder>) {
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
        let (name, pod) = match self.leases.get(&ip) {
            Some(LeaseHolder { pod, uid }) => self
                .pods
                .get_key_value(pod)
                .filter(|(_, pod)| pod.is_local && uid.as_ref().is_none_or(|uid| *uid == pod.uid)),
            None => {
                let claimants = self.claimants.get(&ip)?.iter().filter_map(|name| self.pods.get_key_value(name));
                claimants.max_by_key(|(name, pod)| (pod.created, *name))
            }
        }?;
        let namespace_labels = self.namespaces.get(name.namespace()).map(|it| it.labels.clone());
        Some(Owner { name: name.clone(), pod: pod.clone(), namespace_labels })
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
            if let Some(new) = self.resolve(ip) {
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
        let (mut names, mut selectors) = (HashSet::<&str>::new(), HashSet::new());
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
