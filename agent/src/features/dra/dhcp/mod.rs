//! The socket and the timers of the DHCP client. It only speaks to the server, and changes no link.

mod client;
mod socket;

pub use client::Client;
pub use socket::DhcpSocket;
