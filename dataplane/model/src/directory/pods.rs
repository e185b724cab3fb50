//! What the agent keeps of pods and namespaces.

use std::net::IpAddr;
use std::sync::Arc;

use super::selector::Labels;
use crate::Protocol;
use crate::services::Name;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Namespace {
    pub uid: Box<str>,
    pub labels: Labels,
    pub terminating: bool,
}

/// A pod that has not finished and does not use the host network.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pod {
    pub uid: Box<str>,
    /// Seconds since the epoch. If two pods list the same address, it goes by the name of the newer.
    pub created: i64,
    pub is_local: bool,
    /// The name of its Node.
    pub node: Box<str>,
    pub addresses: Box<[IpAddr]>,
    pub labels: Labels,
    pub named_ports: Box<[(Box<str>, Protocol, u16)]>,
}

/// The pod to which our plugin has given an address. The agent knows this before the API server shows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LeaseHolder {
    pub pod: Name,
    pub uid: Option<Box<str>>,
}

impl LeaseHolder {
    pub fn is(&self, name: &Name, pod: &Pod) -> bool {
        self.pod == *name && pod.is_local && self.uid.as_ref().is_none_or(|uid| *uid == pod.uid)
    }
}

/// A pod, as the API server has last shown it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub name: Name,
    pub pod: Arc<Pod>,
}

impl Identity {
    /// If several pods list one address, it goes by the name of the one that ranks highest.
    pub fn rank(&self) -> (bool, i64, Name) {
        (self.pod.is_local, self.pod.created, self.name.clone())
    }
}
