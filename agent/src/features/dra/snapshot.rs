//! What the driver tells the other parts.

use std::ops::Deref;

use super::claim::{Attachment, Prepared};
use super::condition::Condition;
use super::inventory::Device;

#[derive(Clone, Default)]
pub struct Snapshot {
    /// `None` until the driver has synced, and knows its devices.
    pub node_uid: Option<String>,
    pub devices: Vec<Device>,
    pub claims: Vec<Observed>,
}

#[derive(Clone, PartialEq)]
pub struct Observed {
    pub claim: Prepared,
    /// One for each attachment.
    pub conditions: Vec<Condition>,
}

impl Observed {
    pub fn devices(&self) -> impl Iterator<Item = (&Attachment, &Condition)> {
        self.claim.attachments.iter().zip(&self.conditions)
    }
}

impl Deref for Observed {
    type Target = Prepared;

    fn deref(&self) -> &Prepared {
        &self.claim
    }
}
