//! What comes with some NICs: an RDMA device, and settings on a physical function.

use serde::{Deserialize, Serialize};

use crate::Mac;

/// Where the kernel shows an RDMA device. `rdma system` calls these shared and exclusive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RdmaScope {
    #[default]
    AllNamespaces,
    OneNamespace,
}

/// A character device.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct DeviceFile {
    pub path: String,
    pub major: u32,
    pub minor: u32,
}

/// The pod gets the NIC's RDMA device.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct RdmaGrant {
    /// As of the last attach, since a move can change their numbers.
    pub files: Vec<DeviceFile>,
}

/// `None` leaves a setting as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VfSettings {
    pub mac: Option<Mac>,
    /// 0 for none.
    pub vlan: Option<u16>,
    /// It is set together with the VLAN.
    pub vlan_priority: Option<u8>,
    pub spoof_check: Option<bool>,
    pub trust: Option<bool>,
    /// In Mbit/s, and 0 for no limit.
    pub max_tx_rate: Option<u32>,
}

impl VfSettings {
    /// Those of these settings that `changes` replace.
    pub fn replaced_by(self, changes: Self) -> Self {
        Self {
            mac: changes.mac.and(self.mac),
            vlan: changes.vlan.and(self.vlan),
            vlan_priority: changes.vlan.and(self.vlan_priority),
            spoof_check: changes.spoof_check.and(self.spoof_check),
            trust: changes.trust.and(self.trust),
            max_tx_rate: changes.max_tx_rate.and(self.max_tx_rate),
        }
    }

    pub fn differing_from(self, other: Self) -> Self {
        let has_other_vlan = (self.vlan, self.vlan_priority) != (other.vlan, other.vlan_priority);
        Self {
            mac: self.mac.filter(|_| self.mac != other.mac),
            vlan: self.vlan.filter(|_| has_other_vlan),
            vlan_priority: self.vlan_priority,
            spoof_check: self.spoof_check.filter(|_| self.spoof_check != other.spoof_check),
            trust: self.trust.filter(|_| self.trust != other.trust),
            max_tx_rate: self.max_tx_rate.filter(|_| self.max_tx_rate != other.max_tx_rate),
        }
    }
}
