//! The policies of one DeviceClass, for the NICs that this node has of it.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use super::input::{LocalNic, NicId};
use crate::Family;
use crate::directory::Pod;
use crate::policy::Planner;
use crate::services::Name;

/// Stands for a NIC in its class's plan, which knows pods only by their addresses. A NIC's packets can have any
/// address, such as a multicast one, so its table finds its chains by these stand-ins. No link carries them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NicSubject(pub(super) u32);

impl NicSubject {
    pub fn address(self, family: Family) -> IpAddr {
        const LOOPBACK: u32 = 127 << 24;
        const DISCARDED: u128 = 0x100 << 112;
        match family {
            Family::V4 => Ipv4Addr::from_bits(LOOPBACK | self.0 & 0xff_ffff).into(),
            Family::V6 => Ipv6Addr::from_bits(DISCARDED | u128::from(self.0)).into(),
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Network {
    pub planner: Planner,
    pub nics: BTreeMap<NicId, (LocalNic, NicSubject)>,
    /// Those that the previous agent had isolated.
    pub inherited: Vec<NicSubject>,
    /// The pods as the planner has them, with their addresses on this class.
    pods: HashMap<Name, Arc<Pod>>,
}

impl Network {
    pub fn set_nics(&mut self, nics: BTreeMap<NicId, (LocalNic, NicSubject)>) {
        let mut leases = HashMap::new();
        for (nic, subject) in nics.values() {
            let addresses = nic.addresses.iter().copied().chain(Family::ALL.map(|family| subject.address(family)));
            leases.extend(addresses.map(|ip| (ip, nic.holder.clone())));
        }
        self.planner.set_leases(leases);
        self.nics = nics;
    }

    pub fn has_nic_of(&self, pod: &Name) -> bool {
        self.nics.values().any(|(nic, _)| nic.holder.pod == *pod)
    }

    pub fn set_pod(&mut self, name: &Name, new: Option<Arc<Pod>>) {
        let old = match new.clone() {
            Some(new) => self.pods.insert(name.clone(), new),
            None => self.pods.remove(name),
        };
        if old != new {
            self.planner.change_pod(name.clone(), old, new);
        }
    }

    /// A pod that the API server does not show needs no isolation in a namespace without policies, unless it has
    /// outlived them.
    pub fn allow_unseen_pods(&mut self) {
        for (nic, subject) in self.nics.values().filter(|(_, subject)| !self.inherited.contains(subject)) {
            for ip in nic.addresses.iter().copied().chain(Family::ALL.map(|family| subject.address(family))) {
                self.planner.allow_unseen_pod(ip);
            }
        }
    }
}
