//! Whether a claimed device works, and if not, why.

use std::fmt;

use ipnet::IpNet;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Condition {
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
    Released,
}

impl Condition {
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
            Self::Released => "Released",
        }
    }
}

impl fmt::Display for Condition {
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
            Self::Released => "The device is back on the node",
        })
    }
}
