//! An object's status.

use std::net::IpAddr;

use super::message::Conflict;
use crate::PerFamily;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// Of the spec that it describes.
    pub generation: i64,
    pub records: PerFamily<Option<Record>>,
    /// Why the object's pods cannot leave. `None` if they can.
    pub fault: Option<String>,
}

/// About one address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub address: IpAddr,
    /// The name of its last gateway.
    pub gateway: String,
    /// The address is on that node's link, so no other node may take it.
    pub is_fixed: bool,
    /// Another node has found the gateway dead.
    pub is_lost: bool,
    pub conflict: Option<Conflict>,
}

impl Status {
    pub fn conflict(&self) -> Option<&Conflict> {
        self.records.iter().flatten().find_map(|record| record.conflict.as_ref())
    }
}
