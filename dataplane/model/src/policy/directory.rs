//! Which pod has an address, and which groups that puts the address in.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use super::{Group, Labels, Lease, Namespace, Peer, Pod, Port};
use crate::services::Name;

#[derive(Debug, Default)]
pub(super) struct Directory {
    pub namespaces: HashMap<Box<str>, Namespace>,
    pub pods: HashMap<Name, Pod>,
    pub leases: HashMap<IpAddr, Lease>,
    /// The pods whose status has the address. An old pod's may lag.
    claimants: HashMap<IpAddr, Vec<Name>>,
}

#[derive(Clone, Copy)]
pub(super) struct Owner<'a> {
    pub name: &'a Name,
    pub pod: &'a Pod,
    namespace: &'a str,
    /// `None` until the namespace has been seen, and no selector matches it until then.
    namespace_labels: Option<&'a Labels>,
}

impl Directory {
    /// Returns the addresses that this may change.
    pub fn set_pod(&mut self, name: Name, pod: Option<Pod>) -> Vec<IpAddr> {
        if self.pods.get(&name) == pod.as_ref() {
            return Vec::new();
        }
        let old = self.pods.remove(&name).unwrap_or_default();
        for ip in &old.addresses {
            self.claimants.get_mut(ip).into_iter().for_each(|names| names.retain(|other| *other != name));
            if self.claimants.get(ip).is_some_and(Vec::is_empty) {
                self.claimants.remove(ip);
            }
        }
        let mut touched = old.addresses.into_vec();
        if old.is_local || pod.as_ref().is_some_and(|pod| pod.is_local) {
            touched.extend(self.leases.iter().filter(|(_, lease)| lease.pod == name).map(|(&ip, _)| ip));
        }
        if let Some(pod) = pod {
            for &ip in &pod.addresses {
                self.claimants.entry(ip).or_insert_with(|| Vec::with_capacity(1)).push(name.clone());
                touched.push(ip);
            }
            self.pods.insert(name, pod);
        }
        touched
    }

    pub fn addresses(&self) -> BTreeSet<IpAddr> {
        self.claimants.keys().chain(self.leases.keys()).copied().collect()
    }

    /// A lease overrules the API server, so that a reused address inherits nothing.
    pub fn owner(&self, ip: IpAddr) -> Option<Owner<'_>> {
        let (name, pod) = match self.leases.get(&ip) {
            Some(Lease { pod, uid }) => self
                .pods
                .get_key_value(pod)
                .filter(|(_, pod)| pod.is_local && uid.as_ref().is_none_or(|uid| *uid == pod.uid)),
            None => {
                let claimants = self.claimants.get(&ip)?.iter().filter_map(|name| self.pods.get_key_value(name));
                claimants.max_by_key(|(name, pod)| (pod.created, *name))
            }
        }?;
        let namespace = name.namespace();
        Some(Owner { name, pod, namespace, namespace_labels: self.namespaces.get(namespace).map(|it| &it.labels) })
    }

    pub fn is_terminating(&self, namespace: &str) -> bool {
        self.namespaces.get(namespace).is_some_and(|it| it.terminating)
    }
}

impl Owner<'_> {
    /// The ports of its [`Member`](super::Member)s in `group`. Ranges hold addresses and not pods, so it has none there.
    pub fn ports_in(self, group: &Group) -> impl Iterator<Item = u16> {
        let is_peer = match group {
            Group::Peers(Peer::Neighbours { namespace, pods }) => {
                **namespace == *self.namespace && pods.matches(&self.pod.labels)
            }
            Group::Peers(Peer::Pods { namespaces, pods }) => {
                self.namespace_labels.is_some_and(|labels| namespaces.matches(labels)) && pods.matches(&self.pod.labels)
            }
            _ => false,
        };
        let named = self.pod.named_ports.iter().filter(move |(own_name, own_protocol, _)| {
            matches!(group, Group::Port(Port::Named { protocol, name }) if (name, protocol) == (own_name, own_protocol))
        });
        is_peer.then_some(0).into_iter().chain(named.map(|port| port.2))
    }
}
