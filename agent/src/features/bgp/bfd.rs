//! The sockets and timers of a session's BFD (RFC 5881 and 5883).

use std::io::{self, IoSliceMut};
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU32;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use nix::sys::socket::{ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, setsockopt, sockopt};
use nodeweir_model::Digest;
use nodeweir_model::bfd::{Packet, Session};
use nodeweir_model::bgp::Peer;
use socket2::Type;
use tokio::io::Interest;
use tokio::net::UdpSocket;
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::{info, warn};

use super::assignment::SharedCondition;
use super::path::Path;
use crate::runtime::threads::{lock, until};

const SINGLE_HOP_PORT: u16 = 3784;
const MULTIHOP_PORT: u16 = 4784;
pub const PORTS: [u16; 2] = [SINGLE_HOP_PORT, MULTIHOP_PORT];
const FIRST_SOURCE_PORT: u16 = 49152;
/// How long the router may take to confirm a pause.
const CONFIRMATION_TIME: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BfdOrder {
    Rest,
    /// With the port to send to, unless the router sends to the other.
    Watch(Path, u16),
    /// Ask the router to wait this long for the next agent.
    Pause(Duration),
}

impl BfdOrder {
    pub fn for_peer(peer: &Peer, path: Path) -> Self {
        match peer.uses_bfd {
            true if path.is_on_link && !peer.is_multihop => Self::Watch(path, SINGLE_HOP_PORT),
            true => Self::Watch(path, MULTIHOP_PORT),
            false => Self::Rest,
        }
    }

    /// A session goes on for as long as its two addresses stay.
    fn continues(self, earlier: Path) -> bool {
        matches!(self, Self::Watch(path, _) if path.own == earlier.own && path.router.ip() == earlier.router.ip())
    }
}

/// Ends once `orders` is closed and its last one done. After a failure, `failures` has when the path last worked.
pub async fn run(
    mut orders: watch::Receiver<BfdOrder>,
    failures: watch::Sender<Option<Instant>>,
    condition: SharedCondition,
) {
    loop {
        let order = *orders.borrow_and_update();
        let opened = if let BfdOrder::Watch(path, port) = order { Some(Detector::open(path, port)) } else { None };
        let problem = opened.as_ref().and_then(|opened| opened.as_ref().err());
        lock(&condition).bfd_problem = problem.map(|error| format!("cannot open BFD's UDP ports: {error}"));
        let Some(Ok(mut detector)) = opened else {
            match timeout(RETRY_PAUSE, orders.changed()).await {
                Ok(Err(_)) => return,
                Ok(Ok(())) | Err(_) => continue,
            }
        };
        let path = detector.path;
        let next_order = loop {
            tokio::select! {
                () = detector.step() => detector.report(&failures, &condition),
                next = orders.wait_for(|next| !next.continues(path)) => break next.map_or(BfdOrder::Rest, |next| *next),
            }
        };
        match next_order {
            BfdOrder::Pause(length) => return detector.pause(length).await,
            BfdOrder::Rest | BfdOrder::Watch(..) => detector.shut_down(),
        }
        lock(&condition).is_bfd_up = false;
    }
}

struct Detector {
    session: Session,
    path: Path,
    /// The one that we send to.
    port: u16,
    sender: std::net::UdpSocket,
    single_hop: UdpSocket,
    multihop: UdpSocket,
}

impl Detector {
    fn open(path: Path, port: u16) -> io::Result<Self> {
        let discriminator = NonZeroU32::new(fastrand::u32(..)).unwrap_or(NonZeroU32::MIN);
        Ok(Self {
            session: Session::new(discriminator, Instant::now()),
            path,
            port,
            sender: sender(path)?,
            single_hop: listener(path, SINGLE_HOP_PORT)?,
            multihop: listener(path, MULTIHOP_PORT)?,
        })
    }

    /// Handles one packet or one deadline.
    async fn step(&mut self) {
        let router = self.path.router.ip();
        let arrival = tokio::select! {
            // After a stall, the packets that have waited must count before the time does.
            biased;
            packet = receive(&self.single_hop, router, u8::MAX) => packet.map(|packet| (packet, SINGLE_HOP_PORT)),
            packet = receive(&self.multihop, router, 0) => packet.map(|packet| (packet, MULTIHOP_PORT)),
            () = until(self.session.deadline()) => None,
        };
        // Routers differ in whether iBGP on one link is a single hop, so a session that is not up follows them.
        if let Some((packet, port)) = arrival
            && (port == self.port || !self.session.is_up())
            && self.session.receive(packet, Instant::now())
        {
            self.port = port;
        }
        self.send();
    }

    fn send(&mut self) {
        while let Some(packet) = self.session.advance(Instant::now(), fastrand::f32()) {
            // A packet that cannot be sent is a lost one, which is what BFD detects.
            let _ = self.sender.send_to(&packet.to_bytes(), with_port(self.path.router, self.port));
        }
    }

    fn report(&mut self, failures: &watch::Sender<Option<Instant>>, condition: &SharedCondition) {
        let router = self.path.router.ip();
        if let Some(worked) = self.session.take_failure() {
            warn!(%router, "BFD has lost contact");
            failures.send_replace(Some(worked));
        }
        let is_up = self.session.is_up();
        if !std::mem::replace(&mut lock(condition).is_bfd_up, is_up) && is_up {
            info!(%router, "BFD is up");
        }
    }

    async fn pause(mut self, length: Duration) {
        self.session.pause(length);
        self.send();
        let confirmed = async {
            while self.session.is_polling() {
                self.step().await;
            }
        };
        let _ = timeout(CONFIRMATION_TIME, confirmed).await;
    }

    fn shut_down(mut self) {
        self.session.shut_down();
        self.send();
    }
}

fn with_port(mut address: SocketAddr, port: u16) -> SocketAddr {
    address.set_port(port);
    address
}

/// A session must keep its source port, so every agent of the node tries the same ports in the same order.
fn sender(path: Path) -> io::Result<std::net::UdpSocket> {
    let socket = path.socket(Type::DGRAM.nonblocking(), u8::MAX)?;
    let ports = FIRST_SOURCE_PORT..=u16::MAX;
    let first = Digest::of(&path.router.ip()).short() as usize % ports.len();
    let mut candidates = ports.cycle().skip(first).take(64);
    let bound = candidates.find(|&port| socket.bind(&with_port(path.own, port).into()).is_ok());
    bound.map(|_| socket.into()).ok_or(io::ErrorKind::AddrInUse.into())
}

fn listener(path: Path, port: u16) -> io::Result<UdpSocket> {
    let socket = path.socket(Type::DGRAM.nonblocking(), u8::MAX)?;
    match path.own {
        SocketAddr::V4(_) => setsockopt(&socket, sockopt::Ipv4RecvTtl, &true)?,
        SocketAddr::V6(_) => setsockopt(&socket, sockopt::Ipv6RecvHopLimit, &true)?,
    }
    // Each session has such a socket. Connected without a port, it gets what its router sends from any.
    socket.set_reuse_address(true)?;
    socket.bind(&with_port(path.own, port).into())?;
    socket.connect(&with_port(path.router, 0).into())?;
    UdpSocket::from_std(socket.into())
}

/// `None` for a bad packet. One that has the highest TTL cannot have been forged beyond the link.
async fn receive(socket: &UdpSocket, router: IpAddr, least_ttl: u8) -> Option<Packet> {
    let read = || {
        let mut bytes = [0; u8::MAX as usize];
        let mut control = nix::cmsg_space!(i32);
        let mut parts = [IoSliceMut::new(&mut bytes)];
        let message =
            recvmsg::<SockaddrStorage>(socket.as_raw_fd(), &mut parts, Some(&mut control), MsgFlags::empty())?;
        let is_near = message.cmsgs()?.any(|it| {
            use ControlMessageOwned::{Ipv4Ttl, Ipv6HopLimit};
            matches!(it, Ipv4Ttl(ttl) | Ipv6HopLimit(ttl) if ttl >= least_ttl.into())
        });
        // The socket may have taken another router's packet before it was connected.
        let sender = message.address.and_then(|it| {
            it.as_sockaddr_in().map(|it| it.ip().into()).or(it.as_sockaddr_in6().map(|it| it.ip().into()))
        });
        let length = message.bytes;
        Ok(Packet::read(&bytes[..length]).filter(|_| is_near && sender == Some(router)))
    };
    socket.async_io(Interest::READABLE, read).await.ok()?
}
