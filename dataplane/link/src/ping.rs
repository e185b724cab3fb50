//! Sends pings on raw sockets, many at a time.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use etherparse::{IcmpEchoHeader, Icmpv4Header, Icmpv4Type, LaxIpSlice};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{setsockopt, sockopt};
use nodeweir_model::Family;
use nodeweir_model::pod_network::reachability::{Ping, Prober, Reply};
use rustix::net::sockopt::{Ipv4PathMtuDiscovery, Ipv6PathMtuDiscovery, set_ip_mtu_discover, set_ipv6_mtu_discover};
use socket2::{Domain, Protocol, Socket, Type};

use crate::Error;

const TRIES: u32 = 3;
const REPLY_TIMEOUT: Duration = Duration::from_millis(250);
/// Linux's rate limit refills by one ICMP error a second, and an error for an unreachable route costs two.
const RATE_LIMIT_PAUSE: Duration = Duration::from_secs(2);
/// Room for a whole round of large packets.
const BUFFER_BYTES: usize = 4 << 20;
const HEADER: usize = 8;

pub struct Pinger {
    /// By their source address, which may be unspecified. std's type for datagrams serves a raw socket too.
    sockets: BTreeMap<IpAddr, UdpSocket>,
    /// Tells our pings from those of other programs.
    id: u16,
    /// A ping's sequence number is its index.
    sent: Vec<Ping>,
}

impl Default for Pinger {
    fn default() -> Self {
        Self { sockets: BTreeMap::new(), id: fastrand::u16(..), sent: Vec::new() }
    }
}

impl Prober for Pinger {
    type Error = Error;

    fn exchange(&mut self, pings: &[Ping]) -> Result<BTreeMap<Ping, Reply>, Error> {
        let mut replies = BTreeMap::new();
        for _ in 0..TRIES {
            let unanswered: Vec<_> = pings.iter().filter(|ping| !replies.contains_key(*ping)).collect();
            unanswered.into_iter().try_for_each(|&ping| self.send(ping)).map_err(Error::during("open a raw socket"))?;
            let deadline = Instant::now() + REPLY_TIMEOUT;
            while pings.iter().any(|ping| !replies.contains_key(ping)) && Instant::now() < deadline {
                replies.extend(self.receive(deadline));
            }
        }
        Ok(replies)
    }

    fn rest(&mut self) {
        std::thread::sleep(RATE_LIMIT_PAUSE);
    }
}

impl Pinger {
    fn send(&mut self, ping: Ping) -> io::Result<()> {
        let source = ping.source.unwrap_or(Family::of(ping.destination).unspecified());
        let socket = match self.sockets.entry(source) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(open(source)?),
        };
        let echo = IcmpEchoHeader { id: self.id, seq: self.sent.len() as u16 };
        let padding = |ip_header| vec![0; (ping.size as usize).saturating_sub(ip_header + HEADER)];
        let message = match source {
            IpAddr::V4(_) => {
                let padding = padding(20);
                [&Icmpv4Header::with_checksum(Icmpv4Type::EchoRequest(echo), &padding).to_bytes(), &padding[..]]
                    .concat()
            }
            // The kernel fills in the checksum.
            IpAddr::V6(_) => [&[128, 0, 0, 0], &echo.to_bytes(), &padding(40)[..]].concat(),
        };
        self.sent.push(ping);
        // A ping that has no route, is too large for its link or meets our own firewall is lost like any other.
        let _ = socket.send_to(&message, (ping.destination, 0));
        Ok(())
    }

    /// Waits for a message until `deadline`, and returns the replies among those that have come.
    fn receive(&self, deadline: Instant) -> Vec<(Ping, Reply)> {
        let mut sockets: Vec<_> = self.sockets.values().map(|it| PollFd::new(it.as_fd(), PollFlags::POLLIN)).collect();
        // The caller tries again after an interruption.
        let _ = poll(&mut sockets, deadline.saturating_duration_since(Instant::now()).as_millis() as u16 + 1);
        let mut buffer = [0; 256];
        let mut replies = Vec::new();
        for socket in self.sockets.values() {
            // Bounded, since a raw socket also gets all other ICMP.
            for _ in 0..self.sent.len() {
                let Ok((length, sender)) = socket.recv_from(&mut buffer) else { break };
                if let Some((echo, reply)) = read(&buffer[..length], sender.ip())
                    && echo.id == self.id
                    && let Some(&ping) = self.sent.get(usize::from(echo.seq))
                {
                    replies.push((ping, reply));
                }
            }
        }
        replies
    }
}

fn open(source: IpAddr) -> io::Result<UdpSocket> {
    let address = SocketAddr::new(source, 0);
    let protocol = if source.is_ipv4() { Protocol::ICMPV4 } else { Protocol::ICMPV6 };
    let socket = Socket::new(Domain::for_address(address), Type::RAW.nonblocking(), Some(protocol))?;
    // Never fragment, and ignore what the kernel has learnt of a path.
    match source {
        IpAddr::V4(_) => set_ip_mtu_discover(&socket, Ipv4PathMtuDiscovery::PROBE)?,
        IpAddr::V6(_) => set_ipv6_mtu_discover(&socket, Ipv6PathMtuDiscovery::PROBE)?,
    }
    // A user namespace forbids these, and the later tries then make up for what is lost.
    let _ = setsockopt(&socket, sockopt::SndBufForce, &BUFFER_BYTES);
    let _ = setsockopt(&socket, sockopt::RcvBufForce, &BUFFER_BYTES);
    socket.bind(&address.into()).map(|()| socket.into())
}

/// The ping that a message answers. Only for IPv4 does the datagram begin with the IP header.
fn read(datagram: &[u8], sender: IpAddr) -> Option<(IcmpEchoHeader, Reply)> {
    let payload = |packet| LaxIpSlice::from_slice(packet).ok().map(|(ip, _)| ip.payload().payload);
    let message = if sender.is_ipv4() { payload(datagram)? } else { datagram };
    let (echo, reply) = match (Family::of(sender), message) {
        (Family::V4, [0, ..]) | (Family::V6, [129, ..]) => (message, Reply::Echo),
        // "Fragmentation needed" means that the packet was lost.
        (Family::V4, [3, 4, ..]) => return None,
        (Family::V4, [3, ..]) | (Family::V6, [1, ..]) => {
            (payload(message.get(HEADER..)?)?, Reply::Unreachable { reporter: sender })
        }
        _ => return None,
    };
    Some((IcmpEchoHeader::from_bytes(echo.get(4..HEADER)?.try_into().ok()?), reply))
}
