//! A ResourceClaim, as the scheduler has allocated it.

use serde_json::Value;

#[derive(Clone, Default)]
pub struct Claim {
    pub uid: String,
    pub namespace: String,
    pub name: String,
    /// It was made for one pod, and ends with that.
    pub is_generated: bool,
    /// For a claim from a template, the name by which its pod knows it.
    pub name_in_pod: Option<String>,
    /// A PodGroup is here as those of its pods that use the claim.
    pub consumers: Vec<Consumer>,
    /// The devices allocated from this driver, except those allocated only for monitoring.
    pub allocations: Vec<Allocation>,
}

#[derive(Clone)]
pub struct Consumer {
    pub is_pod: bool,
    pub name: String,
    pub uid: String,
}

#[derive(Clone, Default)]
pub struct Allocation {
    pub request: String,
    pub class: String,
    pub device: String,
    pub share_id: Option<String>,
    /// In bits a second.
    pub bandwidth: Option<u64>,
    /// Opaque parameters.
    pub of_class: Vec<Value>,
    pub of_claim: Vec<Value>,
}
