//! Where facts come from: the API server, the kernel's link events and the local pods.
//! Each source exists once, however many features subscribe to it, and knows none of them.

pub mod api;
pub mod local_pods;
pub mod nodes;
mod subscriptions;

pub use subscriptions::Sources;
