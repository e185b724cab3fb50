//! The API server. It has the queries that several features share. A feature keeps its own in its folder.

mod access;
mod client;
pub mod configuration;
pub mod convert;
mod cursor;
mod definition;
mod events;
mod kind;
mod known_names;
mod list;
mod listing;
pub mod pods;
mod protobuf;
mod proxy;
pub mod queries;
mod refusals;
mod request;
mod transport;
mod watch;

pub(super) use access::check_access;
pub use client::Api;
pub use convert::{Node, TimedSlice};
pub use definition::{Absence, absence};
pub use events::Events;
pub use kind::ResourceKind;
pub use nodeweir_objects::{self as objects, Object};
pub use queries::Query;
pub use refusals::{Refusals, RefusedKind};
pub use request::{call, code};
pub use watch::Update;
pub(super) use watch::Watch;
