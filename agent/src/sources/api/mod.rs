//! The API server. Watched objects become model types here, and nowhere else.

mod access;
mod client;
mod configuration;
mod convert;
mod cursor;
mod events;
mod known_names;
mod list;
pub mod objects;
mod policies;
pub mod queries;
mod refusals;
mod transport;
mod watch;

pub(super) use access::check_access;
pub use client::{Api, call, code};
pub use convert::{Node, TimedSlice};
pub use objects::Object;
pub use queries::Query;
pub use refusals::{Refusals, RefusedKind};
pub use watch::Update;
pub(super) use watch::Watch;
