//! What the driver tells the other parts.

use std::ops::Deref;

use nodeweir_model::dra::{Attachment, ClaimCondition, Device, Prepared};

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
    pub conditions: Vec<ClaimCondition>,
}

impl Observed {
    pub fn devices(&self) -> impl Iterator<Item = (&Attachment, &ClaimCondition)> {
        self.claim.attachments.iter().zip(&self.conditions)
    }
}

impl Deref for Observed {
    type Target = Prepared;

    fn deref(&self) -> &Prepared {
        &self.claim
    }
}
