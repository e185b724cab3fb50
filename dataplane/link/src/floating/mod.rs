//! What floating addresses need from a link: sockets, entries that make the kernel answer, and routes for replies.

mod answers;
mod port;
mod steering;
mod topology;

pub use crate::discovery::{ARP_EVICTION, ICMPV6_EVICTION, NEIGHBOUR_SOLICITATION};
pub use answers::{enable_answers, is_diversion};
pub use port::Port;
pub use topology::may_lead_outside;
