//! To show that nothing passes: datagrams at full speed, counted where they arrive.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};

use crate::{Family, Host, eventually};

/// It stops by itself, should its test hang.
const LONGEST: Duration = Duration::from_mins(10);

/// It stops when dropped.
pub struct Flood {
    stop: Arc<AtomicBool>,
    rounds: Arc<AtomicU64>,
    sender: Option<JoinHandle<()>>,
}

impl Flood {
    pub fn start(client: &Host, targets: &[SocketAddr]) -> Self {
        let stream = |&to: &SocketAddr| (client.udp(Family::of(to.ip())), to, b"flood".to_vec());
        Self::of(targets.iter().map(stream).collect())
    }

    /// Each socket in turn sends its datagram.
    pub fn of(streams: Vec<(UdpSocket, SocketAddr, Vec<u8>)>) -> Self {
        let (stop, rounds) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicU64::new(0)));
        let (stopped, counted, started) = (stop.clone(), rounds.clone(), Instant::now());
        let sender = thread::spawn(move || {
            while !stopped.load(Relaxed) && started.elapsed() < LONGEST {
                streams.iter().for_each(|(socket, to, datagram)| _ = socket.send_to(datagram, to).unwrap());
                counted.fetch_add(1, Relaxed);
            }
        });
        let flood = Self { stop, rounds, sender: Some(sender) };
        flood.advance();
        flood
    }

    /// Waits until each stream has sent a thousand more.
    pub fn advance(&self) {
        let before = self.rounds.load(Relaxed);
        eventually("the flood goes on", || self.rounds.load(Relaxed) > before + 1000);
    }
}

impl Drop for Flood {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        self.sender.take().map(JoinHandle::join);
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
        let from = SocketAddr::new(source, 0);
        let socket = self.enter(|| Socket::new(Domain::for_address(from), Type::DGRAM, None)).unwrap();
        socket.set_ip_transparent_v4(true).and_then(|()| socket.bind(&from.into())).unwrap();
        socket.into()
    }

    /// For both families.
    pub fn sink(&self, port: u16) -> Sink {
        let socket = self.enter(|| UdpSocket::bind((Ipv6Addr::UNSPECIFIED, port))).unwrap();
        socket.set_nonblocking(true).map(|()| Sink(socket)).unwrap()
    }
}
