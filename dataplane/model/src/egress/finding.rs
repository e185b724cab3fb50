//! Any agent may write an object's status, so each changes only what it has seen for itself.

use std::collections::BTreeSet;

use super::message::Conflict;
use super::object::EgressAddress;
use super::status::{Record, Status};
use crate::{Family, PerFamily};

/// What this node has seen of one address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finding {
    /// It is the gateway. Without `conflicts`, it has not heard from all nodes yet.
    Gateway {
        is_fixed: bool,
        conflicts: Option<BTreeSet<Conflict>>,
    },
    Dead(String),
    Nothing,
}

impl Status {
    /// The status that `object` should have, as far as the node `own` can tell.
    pub fn amended(
        object: &EgressAddress,
        own: &str,
        findings: &PerFamily<Finding>,
        is_node: impl Fn(&str) -> bool,
    ) -> Self {
        let record = |family: Family| {
            let address = object.usable_address(family)?;
            let old = object.status.records[family].clone().filter(|it| it.address == address && is_node(&it.gateway));
            match &findings[family] {
                Finding::Gateway { is_fixed, conflicts } => {
                    let earlier = old.and_then(|old| old.conflict);
                    let is_current = |it: &Conflict| conflicts.as_ref().is_none_or(|all| all.contains(it));
                    let conflict = earlier.filter(is_current).or_else(|| conflicts.as_ref()?.first().cloned());
                    Some(Record { address, gateway: own.into(), is_fixed: *is_fixed, is_lost: false, conflict })
                }
                _ if old.as_ref().is_some_and(|old| old.gateway == own) => None,
                Finding::Dead(node) => old.map(|old| Record { is_lost: old.is_lost || old.gateway == *node, ..old }),
                Finding::Nothing => old,
            }
        };
        let records = PerFamily::from_fn(record);
        let fault_of = |address| match &records[Family::of(address)] {
            None => Some(format!("no node is the gateway of {address}")),
            Some(Record { is_lost: true, gateway, .. }) => {
                Some(format!("Node {gateway}, the gateway of {address}, does not answer"))
            }
            Some(_) => None,
        };
        let fault = object.flaw.clone().or_else(|| object.usable_addresses().find_map(fault_of));
        Self { generation: object.generation, records, fault }
    }
}
