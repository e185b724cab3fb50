//! The cluster's pods and namespaces, and the selectors that choose among them.

mod pods;
mod selector;

pub use pods::{Identity, LeaseHolder, Namespace, Pod};
pub use selector::{Labels, Requirement, Selector};
