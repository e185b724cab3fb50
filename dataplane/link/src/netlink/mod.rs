//! Synchronous netlink: the socket, its messages, and the clients for routing and for generic netlink.

mod generic;
mod inbox;
mod message;
mod routing;
mod socket;

pub use generic::GenericClient;
pub use inbox::{Inbox, Reading};
pub use message::{Attributes, Message, attribute, bare_request, nested, request, text};
pub use routing::Netlink;
pub(crate) use routing::{BUFFER_BYTES, address_family};
pub use socket::{Bus, Consistency, Event, Socket};
