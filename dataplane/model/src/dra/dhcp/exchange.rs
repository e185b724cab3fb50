//! The exchanges with a DHCP server, each from an event and the time to the next action.

use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use dhcproto::error::EncodeError;
use dhcproto::v4::{Message, MessageType, Opcode};
use ipnet::{IpNet, Ipv4Net};
use jiff::Timestamp;

use super::lease::{self, Lease, LeaseError};
use super::messages::{ClientIdentity, Datagram, Destination};
use super::overload;
use crate::Mac;

/// Long enough for a server that first pings the address, and short enough for three claims in one of the kubelet's
/// calls.
pub const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(12);
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(4);
/// Each later pause is twice as long.
pub const FIRST_RESEND: Duration = Duration::from_secs(1);

/// Timeouts go by the monotonic clock. A lease's times are stored, so they go by the wall clock.
#[derive(Clone, Copy, Debug)]
pub struct DhcpTime {
    pub monotonic: Instant,
    pub wall: Timestamp,
}

#[derive(Clone, Copy, Debug)]
pub enum DhcpEvent<'a> {
    /// The exchange starts, or the time that its last action named has come.
    Timer,
    Received {
        sender: Mac,
        payload: &'a [u8],
    },
}

#[derive(Debug, PartialEq)]
pub enum DhcpAction<T> {
    /// Send the datagram, and then listen.
    Send {
        datagram: Datagram,
        listen_until: Instant,
    },
    Listen {
        until: Instant,
    },
    Finish(T),
}

#[derive(Debug, thiserror::Error)]
pub enum DhcpError {
    #[error("no DHCP server has answered in {ACQUIRE_TIMEOUT:?}")]
    Unanswered,
    #[error("the DHCP offer names no server")]
    OfferWithoutServer,
    #[error("DHCP server {server} offers {address}, which is the node's")]
    AddressOfNode { server: Ipv4Addr, address: Ipv4Addr },
    #[error("DHCP server {server} has offered {address}, and then refused it")]
    OfferWithdrawn { server: Ipv4Addr, address: Ipv4Addr },
    #[error("DHCP server {server} gives {address}, which is in the cluster's ranges")]
    AddressOfCluster { server: Ipv4Addr, address: Ipv4Net },
    #[error("the DHCP server's answer is unusable")]
    UnusableAnswer(#[from] LeaseError),
    #[error(transparent)]
    Encoding(#[from] EncodeError),
}

pub trait Exchange {
    type Outcome;

    /// An error ends the exchange.
    fn handle(&mut self, event: DhcpEvent, now: DhcpTime) -> Result<DhcpAction<Self::Outcome>, DhcpError>;
}

#[derive(Debug, PartialEq)]
pub enum Renewal {
    Extended(Lease),
    Refused,
    Unanswered,
}

/// A message that is repeated until it has an answer, or its time is up.
struct PendingMessage {
    message: Message,
    destination: Destination,
    deadline: Instant,
    resend_at: Instant,
    /// Until the next time, after that.
    pause: Duration,
    first_sent: Timestamp,
}

/// What an event means for a [`PendingMessage`].
enum Response<'a, T> {
    /// No answer yet, and this is what to do meanwhile.
    Awaited(DhcpAction<T>),
    Answer(Answer<'a>),
    TimedOut,
}

struct Answer<'a> {
    message: Box<Message>,
    sender: Mac,
    payload: &'a [u8],
}

impl PendingMessage {
    fn new(message: Message, destination: Destination, deadline: Instant, now: DhcpTime) -> Self {
        // The id is random, and so keeps apart the clients that have started together.
        let pause = FIRST_RESEND + Duration::from_millis((message.xid() % 250).into());
        Self { message, destination, deadline, resend_at: now.monotonic, pause, first_sent: now.wall }
    }

    fn handle<'a, T>(&mut self, event: DhcpEvent<'a>, now: DhcpTime) -> Result<Response<'a, T>, DhcpError> {
        match event {
            DhcpEvent::Timer if now.monotonic >= self.deadline => Ok(Response::TimedOut),
            DhcpEvent::Timer => {
                self.resend_at = self.deadline.min(now.monotonic + self.pause);
                self.pause = self.pause.saturating_mul(2);
                let datagram = Datagram::new(&self.message, self.destination)?;
                Ok(Response::Awaited(DhcpAction::Send { datagram, listen_until: self.resend_at }))
            }
            DhcpEvent::Received { sender, payload } => match overload::decode(payload) {
                Some(reply) if self.is_answered_by(&reply) => {
                    Ok(Response::Answer(Answer { message: Box::new(reply), sender, payload }))
                }
                _ => Ok(Response::Awaited(DhcpAction::Listen { until: self.resend_at })),
            },
        }
    }

    /// If the message names a server, only that one can answer.
    fn is_answered_by(&self, reply: &Message) -> bool {
        let has_fitting_type = if self.message.opts().has_msg_type(MessageType::Discover) {
            reply.opts().has_msg_type(MessageType::Offer)
        } else {
            reply.opts().has_msg_type(MessageType::Ack) || reply.opts().has_msg_type(MessageType::Nak)
        };
        reply.opcode() == Opcode::BootReply
            && reply.xid() == self.message.xid()
            && has_fitting_type
            && lease::server(&self.message).is_none_or(|chosen| lease::server(reply) == Some(chosen))
    }
}

impl Answer<'_> {
    /// `None` if the server refuses the address, or grants another.
    fn lease_of(&self, address: Ipv4Addr, asked: Timestamp) -> Result<Option<Lease>, LeaseError> {
        if !self.message.opts().has_msg_type(MessageType::Ack) || self.message.yiaddr() != address {
            return Ok(None);
        }
        Lease::decode(self.payload, self.sender, asked).map(Some)
    }
}

/// Obtains a new lease.
pub struct AcquireExchange {
    client: ClientIdentity,
    /// A server that goes by the MAC offers one of these to an ipvlan child.
    node_addresses: Vec<IpAddr>,
    cluster_ranges: Vec<IpNet>,
    pending: PendingMessage,
    /// `None` until a server has made one.
    offer: Option<Offer>,
}

#[derive(Clone, Copy)]
struct Offer {
    server: Ipv4Addr,
    address: Ipv4Addr,
}

impl AcquireExchange {
    /// `deadline` is for the offer. `xid` must be random.
    pub fn new(
        client: ClientIdentity,
        node_addresses: Vec<IpAddr>,
        cluster_ranges: Vec<IpNet>,
        xid: u32,
        deadline: Instant,
        now: DhcpTime,
    ) -> Self {
        let pending = PendingMessage::new(client.discover(xid), Destination::BROADCAST, deadline, now);
        Self { client, node_addresses, cluster_ranges, pending, offer: None }
    }

    fn accept_offer(&mut self, offer: &Message, now: DhcpTime) -> Result<(), DhcpError> {
        let address = offer.yiaddr();
        let server = lease::server(offer).ok_or(DhcpError::OfferWithoutServer)?;
        if self.node_addresses.contains(&address.into()) {
            return Err(DhcpError::AddressOfNode { server, address });
        }
        let request = self.client.request_offered(offer.xid(), address, server);
        let deadline = self.pending.deadline.max(now.monotonic + REQUEST_TIMEOUT);
        self.pending = PendingMessage::new(request, Destination::BROADCAST, deadline, now);
        self.offer = Some(Offer { server, address });
        Ok(())
    }

    /// Refuses addresses and routes inside the cluster's ranges, so that a DHCP server cannot capture DNS.
    fn reject_cluster_ranges(&self, mut lease: Lease) -> Result<Lease, DhcpError> {
        let is_inside = |net: IpNet| self.cluster_ranges.iter().any(|range| range.contains(&net));
        if is_inside(lease.address.into()) {
            return Err(DhcpError::AddressOfCluster { server: lease.server, address: lease.address });
        }
        lease.routes.retain(|route| !is_inside(route.destination));
        Ok(lease)
    }
}

impl Exchange for AcquireExchange {
    type Outcome = Lease;

    fn handle(&mut self, event: DhcpEvent, now: DhcpTime) -> Result<DhcpAction<Lease>, DhcpError> {
        let answer = match self.pending.handle(event, now)? {
            Response::Awaited(action) => return Ok(action),
            Response::TimedOut => return Err(DhcpError::Unanswered),
            Response::Answer(answer) => answer,
        };
        let Some(Offer { server, address }) = self.offer else {
            self.accept_offer(&answer.message, now)?;
            return self.handle(DhcpEvent::Timer, now);
        };
        match answer.lease_of(address, self.pending.first_sent)? {
            Some(lease) => Ok(DhcpAction::Finish(self.reject_cluster_ranges(lease)?)),
            None => Err(DhcpError::OfferWithdrawn { server, address }),
        }
    }
}

/// Extends a lease. The extended one has new times, and gives the pod the same address, routes and MTU as before.
pub struct RenewExchange {
    lease: Lease,
    pending: PendingMessage,
}

impl RenewExchange {
    /// For a link that has the leased address.
    pub fn with_address(client: &ClientIdentity, lease: Lease, xid: u32, now: DhcpTime) -> Self {
        let request = client.request_extension(xid, lease.address.addr());
        let destination =
            if now.wall < lease.rebinds { Destination::server_of(&lease) } else { Destination::BROADCAST };
        Self { lease, pending: PendingMessage::new(request, destination, now.monotonic + REQUEST_TIMEOUT, now) }
    }

    /// Asks as a client does after a reboot, since a reply to the leased address would not arrive.
    pub fn without_address(client: &ClientIdentity, lease: Lease, xid: u32, now: DhcpTime) -> Self {
        let request = client.request(xid, lease.address.addr());
        let deadline = now.monotonic + REQUEST_TIMEOUT;
        Self { lease, pending: PendingMessage::new(request, Destination::BROADCAST, deadline, now) }
    }
}

impl Exchange for RenewExchange {
    type Outcome = Renewal;

    fn handle(&mut self, event: DhcpEvent, now: DhcpTime) -> Result<DhcpAction<Renewal>, DhcpError> {
        let answer = match self.pending.handle(event, now)? {
            Response::Awaited(action) => return Ok(action),
            Response::TimedOut => return Ok(DhcpAction::Finish(Renewal::Unanswered)),
            Response::Answer(answer) => answer,
        };
        let old = &self.lease;
        let renewal = match answer.lease_of(old.address.addr(), self.pending.first_sent)? {
            Some(new) => {
                Renewal::Extended(Lease { address: old.address, routes: old.routes.clone(), mtu: old.mtu, ..new })
            }
            None => Renewal::Refused,
        };
        Ok(DhcpAction::Finish(renewal))
    }
}
