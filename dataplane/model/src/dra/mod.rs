//! Secondary NICs: what a claim may ask for, what is planned for it, and how it gets an address by DHCP.

mod allocation;
mod claim;
mod condition;
mod device;
pub mod dhcp;
mod parameters;
mod plan;
pub mod routes;
mod state;
#[cfg(test)]
mod tests;

pub use allocation::{Allocation, Claim, Consumer};
pub use claim::{Attachment, DRIVER, Dhcp, Original, Prepared};
pub use condition::{ClaimCondition, PodLink};
pub use device::{Device, StayReason, UnmovableError, device_name};
pub use parameters::{
    MAIN_TABLE, Mode, NeighborEntry, PRIMARY_TABLE, ParameterError, Parameters, Range, RouteEntry, RuleEntry, Sysctl,
};
pub use plan::{Holder, LowerLink, NicFacts, PlanError, plan};
pub use state::ClaimState;
