//! The messages that the client sends.

use std::net::Ipv4Addr;

use dhcproto::Encodable;
use dhcproto::error::EncodeError;
pub use dhcproto::v4::{CLIENT_PORT, SERVER_PORT};
use dhcproto::v4::{DhcpOption, Flags, Message, MessageType, OptionCode};

use super::lease::Lease;
use crate::Mac;

/// Some relays drop a message that is shorter than BOOTP's were.
const LEAST_LENGTH: usize = 300;
const NO_ADDRESS: Ipv4Addr = Ipv4Addr::UNSPECIFIED;
/// RFC 3442 wants the classless routes before the router.
const WANTED: [OptionCode; 6] = [
    OptionCode::SubnetMask,
    OptionCode::ClasslessStaticRoute,
    OptionCode::Router,
    OptionCode::InterfaceMtu,
    OptionCode::Renewal,
    OptionCode::Rebinding,
];

#[derive(Clone, Debug)]
pub struct ClientIdentity {
    pub mac: Mac,
    /// Tells clients apart that have one MAC, as ipvlan children do.
    pub id: String,
    pub mtu: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Destination {
    pub mac: Mac,
    pub ip: Ipv4Addr,
}

impl Destination {
    pub const BROADCAST: Self = Self { mac: Mac([0xff; 6]), ip: Ipv4Addr::BROADCAST };

    pub(super) fn server_of(lease: &Lease) -> Self {
        Self { mac: lease.next_hop, ip: lease.server }
    }
}

/// To be sent from the client's MAC and port to the server's port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Datagram {
    pub source: Ipv4Addr,
    pub destination: Destination,
    pub payload: Vec<u8>,
}

impl Datagram {
    pub(super) fn new(message: &Message, destination: Destination) -> Result<Self, EncodeError> {
        let mut payload = message.to_vec()?;
        payload.resize(payload.len().max(LEAST_LENGTH), 0);
        Ok(Self { source: message.ciaddr(), destination, payload })
    }
}

impl ClientIdentity {
    pub(super) fn discover(&self, xid: u32) -> Message {
        self.message(MessageType::Discover, xid, NO_ADDRESS)
    }

    /// Asks for an address that the link does not have.
    pub(super) fn request(&self, xid: u32, address: Ipv4Addr) -> Message {
        let mut message = self.message(MessageType::Request, xid, NO_ADDRESS);
        message.opts_mut().insert(DhcpOption::RequestedIpAddress(address));
        message
    }

    pub(super) fn request_offered(&self, xid: u32, address: Ipv4Addr, server: Ipv4Addr) -> Message {
        let mut message = self.request(xid, address);
        message.opts_mut().insert(DhcpOption::ServerIdentifier(server));
        message
    }

    /// Asks for more time for an address that the link has.
    pub(super) fn request_extension(&self, xid: u32, address: Ipv4Addr) -> Message {
        self.message(MessageType::Request, xid, address)
    }

    /// A server does not answer this.
    pub fn release(&self, xid: u32, lease: &Lease) -> Result<Datagram, EncodeError> {
        let mut message = self.message(MessageType::Release, xid, lease.address.addr());
        message.opts_mut().insert(DhcpOption::ServerIdentifier(lease.server));
        Datagram::new(&message, Destination::server_of(lease))
    }

    /// Tells the server that another machine has the address. It does not answer this either.
    pub fn decline(&self, xid: u32, lease: &Lease) -> Result<Datagram, EncodeError> {
        let mut message = self.message(MessageType::Decline, xid, NO_ADDRESS);
        message.opts_mut().insert(DhcpOption::RequestedIpAddress(lease.address.addr()));
        message.opts_mut().insert(DhcpOption::ServerIdentifier(lease.server));
        Datagram::new(&message, Destination::BROADCAST)
    }

    fn message(&self, kind: MessageType, xid: u32, own_address: Ipv4Addr) -> Message {
        let mut message = Message::new_with_id(xid, own_address, NO_ADDRESS, NO_ADDRESS, NO_ADDRESS, &self.mac.0);
        let has_answer = matches!(kind, MessageType::Discover | MessageType::Request);
        if has_answer && own_address.is_unspecified() {
            message.set_flags(Flags::default().set_broadcast());
        }
        let options = message.opts_mut();
        options.insert(DhcpOption::MessageType(kind));
        // Type 0 says that the rest is not a hardware address.
        options.insert(DhcpOption::ClientIdentifier([&[0], self.id.as_bytes()].concat()));
        if has_answer {
            // We put no fragments together, and the way from the server may carry no jumbo frames.
            options.insert(DhcpOption::MaxMessageSize(self.mtu.clamp(576, 1500) as u16));
            options.insert(DhcpOption::ParameterRequestList(WANTED.into()));
        }
        message
    }
}
