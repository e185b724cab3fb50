//! A link of the node that can be claimed.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Device {
    /// A DNS label.
    pub name: String,
    pub link: String,
    pub mac: String,
    pub mtu: u32,
    pub kind: String,
    pub megabits: Option<u32>,
    pub driver: Option<String>,
    pub pci_bus_id: Option<String>,
    pub pcie_root: Option<String>,
    pub numa_node: Option<u32>,
    pub is_virtual_function: bool,
    pub virtual_functions: Option<u32>,
    /// The link is up, but has no carrier.
    pub lost_carrier: bool,
    /// Why it cannot move, so that pods get only its children.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stays: Option<StayReason>,
    /// The name of its RDMA device.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rdma: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum StayReason {
    /// It is the node's uplink, or is stacked below or on top of that.
    Uplink,
    Immovable,
}

const ADVICE: &str = "use mode macvlan or ipvlan, or select devices that are movable";

#[derive(Debug, thiserror::Error)]
pub enum UnmovableError {
    #[error("mode: {link} cannot move, since it carries the node's uplink; {ADVICE}")]
    Uplink { link: String },
    #[error("mode: the kernel will not move the {kind} link {link}; {ADVICE}")]
    Immovable { kind: String, link: String },
}

impl Device {
    pub fn ensure_movable(&self) -> Result<(), UnmovableError> {
        match self.stays {
            Some(StayReason::Uplink) => Err(UnmovableError::Uplink { link: self.link.clone() }),
            Some(StayReason::Immovable) => {
                Err(UnmovableError::Immovable { kind: self.kind.clone(), link: self.link.clone() })
            }
            None => Ok(()),
        }
    }

    /// In bits per second. A link of unknown speed, such as one that is down, counts as 1 Gbit/s.
    pub fn bandwidth(&self) -> u64 {
        u64::from(self.megabits.unwrap_or(1000)) * 1_000_000
    }
}

/// Returns the link's name if that is a DNS label. Otherwise sanitises it, and adds a hash to keep it unique.
pub fn device_name(name: &str) -> String {
    let plain: String =
        name.chars().map(|c| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' }).collect();
    if plain.trim_matches('-') == name { plain } else { format!("link-{plain}-{:.8x}", Sha256::digest(name)) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::arbitrary::seeded;

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn labels_are_valid_and_distinct(one in "[-._aA1é]{1,4}", other in "[-._aA1é]{1,4}") {
            let valid = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
            prop_assert!(device_name(&one).chars().all(valid) && device_name(&one).trim_matches('-') == device_name(&one));
            prop_assert_eq!(device_name(&one) == device_name(&other), one == other);
        }
    }
}
