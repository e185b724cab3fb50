//! `explain` takes a packet through the steps that the features supply, in the order of their hooks.

mod details;
mod journey;
mod location;
mod question;
mod report;
mod step;

pub use details::ExplainKeys;
pub use journey::{Ends, Journey};
pub use location::AddressLocation;
pub use question::{Question, Target, UnknownService};
pub use report::{ClientPath, ConnectionVerdict, Endpoint, FrontendReport, OtherNode, Outcome};
pub use step::{Stage, Step};
