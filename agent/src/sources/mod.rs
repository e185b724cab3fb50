//! Where facts come from: the API server, the kernel's link events, the local pods, and other features.
//! Each source exists once, however many features subscribe to it, and knows none of them.

mod address_resolver;
mod allowance;
pub mod api;
mod directory;
mod endpoints;
mod fact;
pub mod facts;
pub mod local_pods;
pub mod nodes;
pub mod past_connections;
pub mod pods;
mod subscriptions;
mod watcher;
mod watches;

pub use address_resolver::{AddressResolver, Existence, Occasion};
pub use endpoints::SliceChange;
pub use fact::Readiness;
pub use facts::Facts;
pub use subscriptions::Sources;
pub use watcher::{OpenWatch, Watcher};
pub use watches::Watches;
