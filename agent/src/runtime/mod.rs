//! What every feature runs on: the worker loop, backoff, managed tables, health and metrics.

pub mod allocator;
mod backoff;
pub mod backstop;
mod departures;
pub mod fair_limit;
pub mod files;
pub mod firewall;
pub mod health;
pub mod http;
pub mod known_links;
pub mod logging;
pub mod metrics;
pub mod net;
pub mod presence;
pub mod process;
pub mod proxy_health;
pub mod remedy;
pub mod resync;
pub mod routes;
mod scope;
mod shared;
pub mod stale_flows;
pub mod state_file;
mod subscribers;
mod table;
pub mod threads;
mod verdict_changes;
mod worker;

pub use backoff::{Backoff, retry};
pub use firewall::Firewall;
pub use scope::Scope;
pub use shared::Runtime;
pub use subscribers::Subscribers;
pub use table::{ManagedTable, TableSpec};
pub use worker::{Due, Inputs, Pace, Progress, Reconciler, Worker};
