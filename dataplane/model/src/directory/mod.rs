//! The cluster's pods and namespaces, and the selectors that choose among them.

mod open_scopes;
mod pods;
mod scope;
mod selector;

pub use open_scopes::OpenScopes;
pub use pods::{Identity, LeaseHolder, Namespace, Pod};
pub use scope::{MOST_NAMESPACES, PodScope};
pub use selector::{Labels, Requirement, Selector};
