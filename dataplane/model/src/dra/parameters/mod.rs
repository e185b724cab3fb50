//! The opaque parameters of classes and claims. A claim's are a tenant's input.

/// Returns the problem as an error unless the condition holds.
macro_rules! require {
    ($condition:expr, $($problem:tt)+) => {
        if !$condition {
            return Err(format!($($problem)+));
        }
    };
}

mod fields;
mod limits;
mod merge;
mod range;
mod routing;
#[cfg(test)]
mod tests;
mod text;
mod validation;

pub use fields::{Mode, Parameters};
pub use merge::ParameterError;
pub use range::Range;
pub use routing::{MAIN_TABLE, NeighborEntry, PRIMARY_TABLE, RouteEntry, RuleEntry, is_usable};
pub use text::Sysctl;
