//! What every feature runs on: the worker loop, backoff, managed tables, health and metrics.

pub mod allocator;
mod backoff;
pub mod backstop;
pub mod fair_limit;
pub mod files;
mod firewall;
pub mod health;
pub mod http;
pub mod logging;
pub mod metrics;
pub mod net;
pub mod presence;
pub mod proxy_health;
pub mod routes;
mod shared;
pub mod stale_flows;
mod table;
pub mod threads;
mod verdicts;
mod worker;

pub use backoff::{Backoff, retry};
pub use firewall::Firewall;
pub use shared::Runtime;
pub use table::{ManagedTable, TableSpec};
pub use verdicts::Verdicts;
pub use worker::{Due, Inputs, Pace, Progress, Reconciler, Worker};
