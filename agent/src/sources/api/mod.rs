//! The API server. It has the queries that several features share. A feature keeps its own in its folder.

mod answer;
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
mod liveness;
pub mod pods;
mod protobuf;
mod proxy;
pub mod queries;
mod query;
mod refusals;
mod request;
mod selectors;
mod stream;
mod transport;
mod watch;

pub use answer::Detail;
pub use client::Api;
pub use convert::{Node, TimedSlice};
pub use definition::{Absence, absence};
pub use events::Events;
pub use kind::ResourceKind;
pub(super) use liveness::check_liveness;
pub use nodeweir_objects::{self as objects, Object};
pub use query::{Need, Query};
pub use refusals::{Refusals, RefusedKind};
pub use request::{call, code};
pub use watch::Update;
pub(super) use watch::Watch;
