//! Fixed egress addresses: which pod leaves with which address, and through which node. docs/architecture.md has the
//! design.

mod finding;
mod holder;
mod liaison;
mod message;
mod object;
mod plan;
mod selection;
mod status;
pub mod timing;
pub mod tunnel;
mod witness;

pub use finding::Finding;
pub use holder::Title;
pub use liaison::{Liaison, Outbox, Wish};
pub use message::{Claim, Conflict, Message, Standing};
pub use object::{EgressAddress, Ranking};
pub use plan::{Connection, Exit, Inside, Lane, MOST_LANES, Misfit, Numbers, Plan, Way};
pub use selection::{Fate, Profile, Selection, Subject};
pub use status::{Record, Status};
pub use witness::Liveness;
