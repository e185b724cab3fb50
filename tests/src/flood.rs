//! To show that nothing passes: datagrams at full speed, counted where they arrive.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use crate::background::Background;
use crate::wait::stretched;
use crate::{Family, Host, eventually, when_free};

/// It stops when dropped.
pub struct Flood(Background<()>);

impl Flood {
    pub fn start(client: &Host, targets: &[SocketAddr]) -> Self {
        let stream = |&to: &SocketAddr| (client.udp(Family::of(to.ip())), to, b"flood".to_vec());
        Self::of(targets.iter().map(stream).collect())
    }

    /// Each socket in turn sends its datagram. Returns when the flood is well under way.
    pub fn of(streams: Vec<(UdpSocket, SocketAddr, Vec<u8>)>) -> Self {
        let flood = Self::spawn(streams);
        flood.advance();
        flood
    }

    /// The same, but it returns at once.
    pub fn spawn(streams: Vec<(UdpSocket, SocketAddr, Vec<u8>)>) -> Self {
        // Under emulation an old kernel can fall behind for good, and then drops every host's packets.
        let round = Duration::from_micros(20) * streams.len() as u32;
        let pause = stretched(round) - round;
        Self(Background::start(move |()| {
            for (socket, to, datagram) in &streams {
                socket.send_to(datagram, to).unwrap();
            }
            std::thread::sleep(pause);
        }))
    }

    /// Waits until each stream has sent a thousand more.
    pub fn advance(&self) {
        self.0.advance(1000);
    }
}

/// It holds the first few hundred datagrams that arrive.
pub struct Sink(UdpSocket);

impl Sink {
    /// Those since the last call.
    pub fn take(&self) -> Vec<String> {
        let mut buffer = [0; 64];
        let next = |_| self.0.recv(&mut buffer).ok().map(|length| String::from_utf8_lossy(&buffer[..length]).into());
        (0..1000).map_while(next).collect()
    }

    #[track_caller]
    pub fn got_nothing(&self) {
        let arrived = self.take();
        let kinds: std::collections::BTreeSet<_> = arrived.iter().collect();
        assert!(arrived.is_empty(), "{} datagrams arrived: {kinds:?}", arrived.len());
    }

    #[track_caller]
    pub fn gets_some(&self) {
        eventually("a datagram arrives", || !self.take().is_empty());
    }
}

impl Host {
    pub fn udp(&self, family: Family) -> UdpSocket {
        self.enter(|| UdpSocket::bind((family.unspecified(), 0))).unwrap()
    }

    /// A socket that sends from another's address.
    pub fn forge(&self, source: IpAddr) -> UdpSocket {
        self.forge_socket(SocketAddr::new(source, 0))
    }

    /// The same, from a chosen port.
    pub fn forge_socket(&self, from: SocketAddr) -> UdpSocket {
        let socket = self.enter(|| Socket::new(Domain::for_address(from), Type::DGRAM, None)).unwrap();
        socket.set_ip_transparent_v4(true).and_then(|()| socket.bind(&from.into())).unwrap();
        socket.into()
    }

    /// The packets that a counter has seen, in a chain of the table `inet tally` that the test has made.
    pub fn counted(&self, chain: &str) -> u64 {
        let listing = self.sh(&format!("nft list chain inet tally {chain}"));
        listing.split("packets ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap()
    }

    /// For both families.
    pub fn sink(&self, port: u16) -> Sink {
        let socket = when_free(|| self.enter(|| UdpSocket::bind((Ipv6Addr::UNSPECIFIED, port))));
        socket.set_nonblocking(true).map(|()| Sink(socket)).unwrap()
    }
}
