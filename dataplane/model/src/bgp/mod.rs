//! A BGP speaker that only announces (RFC 4271). It reads no UPDATE, so a router's routes cost it no memory.

mod framing;
mod next_hops;
mod notification;
mod open;
mod outbox;
mod peer;
mod routes;
mod session;
mod update;

pub use next_hops::NextHops;
pub use notification::Notification;
pub use outbox::{Carriage, Offer};
pub use peer::{Password, Peer, Router};
pub use routes::{Attributes, Community, Preference, Routes};
pub use session::{Ending, Introduction, Phase, Session};
