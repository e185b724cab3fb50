//! One socket towards a DNS server.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use nodeweir_kernel::dns_forwarder::Tag;
use nodeweir_model::Protocol;
use socket2::{Domain, SockRef, Socket, Type};
use tokio::io::Interest;
use tokio::net::{TcpSocket, TcpStream, UdpSocket};

use super::framing;

const LONGEST_REPLY: usize = u16::MAX as usize;
/// A socket serves one query after another for this long. Otherwise each query of a flood would cost the node a port
/// and a conntrack entry. A longer time would tie the pod to one endpoint, and give a forger time to find the port.
const LIFETIME: Duration = Duration::from_secs(1);

/// A server, and the source address that it sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Cache(IpAddr),
    AsPod(IpAddr, Tag),
    AsNode(IpAddr),
}

enum Transport {
    Udp(UdpSocket),
    Tcp(TcpStream),
}

pub struct ServerConnection {
    pub way: Way,
    pub protocol: Protocol,
    server: SocketAddr,
    opened: Instant,
    transport: Transport,
}

impl ServerConnection {
    pub async fn open(way: Way, protocol: Protocol) -> io::Result<Self> {
        let (Way::Cache(address) | Way::AsPod(address, _) | Way::AsNode(address)) = way;
        let server = SocketAddr::new(address, 53);
        let kind = if protocol == Protocol::Tcp { Type::STREAM } else { Type::DGRAM };
        let socket = Socket::new(Domain::for_address(server), kind.nonblocking(), None)?;
        if let Way::AsPod(_, tag) = way {
            socket.set_priority(tag.priority())?;
        }
        let transport = if protocol == Protocol::Tcp {
            // Close with a reset, since a port in TIME_WAIT is lost to all pods for a minute.
            socket.set_linger(Some(Duration::ZERO))?;
            Transport::Tcp(TcpSocket::from_std_stream(socket.into()).connect(server).await?)
        } else {
            socket.connect(&server.into())?;
            Transport::Udp(UdpSocket::from_std(socket.into())?)
        };
        Ok(Self { way, protocol, server, opened: Instant::now(), transport })
    }

    pub fn is_fresh(&self) -> bool {
        self.opened.elapsed() < LIFETIME
    }

    /// The reply starts with the query's id.
    pub async fn exchange(&mut self, query: &[u8]) -> io::Result<Vec<u8>> {
        let is_reply = |message: &[u8]| message.get(..2).is_some_and(|id| query.starts_with(id));
        match &mut self.transport {
            Transport::Tcp(stream) => {
                framing::write_message(stream, query).await?;
                let reply = framing::read_message(stream, LONGEST_REPLY).await?;
                if is_reply(&reply) { Ok(reply) } else { Err(io::ErrorKind::InvalidData.into()) }
            }
            Transport::Udp(socket) => {
                // Sent directly, since tokio does not yet know that a new socket is writable.
                SockRef::from(&*socket).send(query)?;
                loop {
                    let (reply, sender) = receive(socket).await?;
                    // A datagram from elsewhere may have come while the socket was being connected.
                    if sender == self.server && is_reply(&reply) {
                        return Ok(reply);
                    }
                }
            }
        }
    }
}

/// Holds no buffer while it waits.
async fn receive(socket: &UdpSocket) -> io::Result<(Vec<u8>, SocketAddr)> {
    loop {
        if socket.ready(Interest::READABLE | Interest::ERROR).await?.is_error() {
            return Err(socket.take_error()?.unwrap_or(io::ErrorKind::ConnectionRefused.into()));
        }
        let mut buffer = Vec::with_capacity(LONGEST_REPLY);
        match socket.try_recv_buf_from(&mut buffer) {
            Ok((_, sender)) => return Ok((buffer.as_slice().to_vec(), sender)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
    }
}
