//! Bidirectional Forwarding Detection (RFC 5880) in its asynchronous mode, without echoes or authentication.

mod packet;
mod session;

pub use packet::{Packet, State};
pub use session::Session;
