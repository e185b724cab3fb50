//! The commands for operators. Each has a report, which prints as aligned text or as JSON.
//! They get the features as a list, and know none of them by name.

pub mod await_addresses;
mod brief;
pub mod cleanup;
pub mod client;
pub mod doctor;
pub mod explain;
pub mod find_api_server;
pub mod flows;
pub mod status;
pub mod version;
