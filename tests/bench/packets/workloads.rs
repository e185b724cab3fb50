//! Traffic of which one thread holds both ends, so that its CPU time is the kernel's work and not the scheduler's.

use std::net::SocketAddr;
use std::time::Duration;

use nix::time::ClockId;
use nodeweir_lab::*;
use socket2::Socket;

use super::paths::Path;
use super::sockets::{self, TcpPair, UdpPair};

/// Just under what the kernel passes on as one offloaded packet.
const CHUNK: usize = 60_000;
const POOL: usize = 200;

/// In the order of the table's columns.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Workload {
    TcpRoundTrip,
    UdpRoundTrip,
    Bulk,
    ShortConnection,
    /// One on each connection of the pool.
    PooledRoundTrip,
}

impl Workload {
    /// Those that need no silence, in the order in which they run. Large messages can slow a connection's small ones
    /// for a while, so round trips follow bulk at once. Otherwise their figure would depend on the length of a round.
    pub const BUSY: [Self; 4] = [Self::Bulk, Self::TcpRoundTrip, Self::UdpRoundTrip, Self::ShortConnection];

    pub fn label(self) -> &'static str {
        match self {
            Self::TcpRoundTrip => "TCP round trip",
            Self::UdpRoundTrip => "UDP round trip",
            Self::Bulk => "Bulk",
            Self::ShortConnection => "Short connection",
            Self::PooledRoundTrip => "Round trip after 2 s of silence",
        }
    }

    /// What to report for a step of that many seconds, and its unit.
    pub fn figure(self, seconds: f64) -> (f64, &'static str) {
        match self {
            Self::Bulk => (8e-9 * CHUNK as f64 / seconds, "Gbit/s"),
            _ => (1e6 * seconds, "µs"),
        }
    }
}

/// What the workloads need on one path, in one family.
pub struct Connections {
    client: Host,
    to: SocketAddr,
    listener: Socket,
    tcp: TcpPair,
    udp: UdpPair,
    pool: Vec<TcpPair>,
}

impl Connections {
    pub fn open(path: &Path, family: Family) -> Self {
        Self::between(&path.client, path.addresses[family as usize], &path.server)
    }

    pub fn between(client: &Host, to: SocketAddr, server: &Host) -> Self {
        let client = client.clone();
        let udp = UdpPair::open(&client, to, server);
        let listener = sockets::listen(server, Family::of(to.ip()));
        let tcp = client.enter(|| TcpPair::dial(to, &listener));
        let pool = client.enter(|| (0..POOL).map(|_| TcpPair::dial(to, &listener)).collect());
        Self { client, to, listener, tcp, udp, pool }
    }

    /// The mean CPU time of one step.
    pub fn time(&self, workload: Workload) -> Duration {
        self.client.enter(|| match workload {
            Workload::TcpRoundTrip => mean(1000, |_| self.tcp.round_trip()),
            Workload::UdpRoundTrip => mean(1000, |_| self.udp.round_trip()),
            Workload::Bulk => {
                let mut chunk = vec![0; CHUNK];
                mean(200, |_| self.tcp.upload(&mut chunk))
            }
            Workload::ShortConnection => mean(50, |_| TcpPair::dial(self.to, &self.listener).round_trip()),
            Workload::PooledRoundTrip => mean(POOL, |index| self.pool[index].round_trip()),
        })
    }
}

fn mean(steps: usize, step: impl FnMut(usize)) -> Duration {
    let now = || Duration::from(ClockId::CLOCK_THREAD_CPUTIME_ID.now().unwrap());
    let started = now();
    (0..steps).for_each(step);
    (now() - started) / steps as u32
}
