//! Whether a claimed device works, and if not, why.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use jiff::Timestamp;

use super::claim::Attachment;
use super::state::ClaimState;
use crate::Mac;

/// An attached device, as it is found in its pod.
pub struct PodLink {
    pub up: bool,
    pub carrier: bool,
    pub addresses: Vec<IpNet>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ClaimCondition {
    Attached,
    Preparing,
    PrepareFailed(String),
    Prepared,
    AttachFailed(String),
    DeviceMissing,
    LinkDown,
    NoCarrier,
    NoLease,
    AddressMissing(IpNet),
    /// Another machine answers for the address.
    AddressConflict(IpAddr, Mac),
    Released,
}

impl ClaimCondition {
    pub fn of_attached(attachment: &Attachment, link: &PodLink, now: Timestamp) -> Self {
        if !link.up {
            return Self::LinkDown;
        }
        if !link.carrier {
            return Self::NoCarrier;
        }
        if attachment.lacks_lease(now) {
            return Self::NoLease;
        }
        let missing = attachment.all_addresses().into_iter().find(|net| !link.addresses.contains(net));
        missing.map_or(Self::Attached, Self::AddressMissing)
    }

    pub fn of_unattached(attachment: &Attachment, state: &ClaimState, now: Timestamp) -> Self {
        if *state == ClaimState::Leasing {
            return Self::Preparing;
        }
        if attachment.lacks_lease(now) {
            return Self::NoLease;
        }
        match state.failure() {
            Some(cause) => Self::AttachFailed(cause.into()),
            None => Self::Prepared,
        }
    }

    pub fn is_ready(&self) -> bool {
        *self == Self::Attached
    }

    pub fn reason(&self) -> &'static str {
        match self {
            Self::Attached => "Attached",
            Self::Preparing => "Preparing",
            Self::PrepareFailed(_) => "PrepareFailed",
            Self::Prepared => "Prepared",
            Self::AttachFailed(_) => "AttachFailed",
            Self::DeviceMissing => "DeviceMissing",
            Self::LinkDown => "LinkDown",
            Self::NoCarrier => "NoCarrier",
            Self::NoLease => "NoLease",
            Self::AddressMissing(_) => "AddressMissing",
            Self::AddressConflict(..) => "AddressConflict",
            Self::Released => "Released",
        }
    }
}

impl fmt::Display for ClaimCondition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Attached => "The device is in the pod",
            Self::Preparing => "The device's preparation is not complete",
            Self::Prepared => "The device waits for the pod's sandbox",
            Self::PrepareFailed(cause) | Self::AttachFailed(cause) => cause,
            Self::DeviceMissing => "The device is no longer in the pod",
            Self::LinkDown => "The device is down",
            Self::NoCarrier => "The device has no carrier",
            Self::NoLease => "The DHCP lease has ended, and no server has given another",
            Self::AddressMissing(address) => return write!(f, "The device no longer has its address {address}"),
            Self::AddressConflict(address, mac) => return write!(f, "The machine {mac} has {address} too"),
            Self::Released => "The device is back on the node",
        })
    }
}
