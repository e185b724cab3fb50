//! What MultiNetworkPolicy depends on, beyond pods and namespaces.

use std::collections::BTreeSet;
use std::net::IpAddr;

use crate::directory::LeaseHolder;
use crate::policy::Policy;

/// The name of a DeviceClass.
pub type ClassName = Box<str>;
/// The id of a claim's attachment.
pub type NicId = String;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NicPolicy {
    pub classes: BTreeSet<ClassName>,
    pub policy: Policy,
}

/// A device in any claim of the cluster, as the claim's status shows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PeerNic {
    pub holder: LeaseHolder,
    pub class: ClassName,
    pub addresses: Vec<IpAddr>,
}

/// A device that this node has prepared. It may have no address at all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LocalNic {
    pub id: NicId,
    pub holder: LeaseHolder,
    pub class: ClassName,
    pub addresses: Vec<IpAddr>,
}
