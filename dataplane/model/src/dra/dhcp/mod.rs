//! A DHCP client for IPv4 (RFC 2131), as state machines. The caller has the socket, the clock and the random numbers.

mod exchange;
mod lease;
mod messages;
mod overload;
#[cfg(test)]
mod tests;

pub use exchange::{ACQUIRE_TIMEOUT, FIRST_RESEND, REQUEST_TIMEOUT};
pub use exchange::{AcquireExchange, DhcpAction, DhcpError, DhcpEvent, DhcpTime, Exchange, RenewExchange, Renewal};
pub use lease::{Lease, LeaseError, next_attempt};
pub use messages::{CLIENT_PORT, ClientIdentity, Datagram, Destination, SERVER_PORT};
