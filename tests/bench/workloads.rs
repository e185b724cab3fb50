//! Traffic of which one thread holds both ends, so that its CPU time is the kernel's work and not the scheduler's.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::time::Duration;

use nix::sys::socket::{setsockopt, sockopt};
use nix::time::ClockId;
use nodeweir_lab::*;
use socket2::{Domain, Socket, Type};

/// Just under what the kernel passes on as one offloaded packet.
const CHUNK: usize = 60_000;
const PATIENCE: Option<Duration> = Some(Duration::from_secs(3));

#[derive(Clone, Copy)]
pub enum Workload {
    TcpRoundTrip,
    UdpRoundTrip,
    Bulk,
    ShortConnection,
}

impl Workload {
    pub const ALL: [Self; 4] = [Self::TcpRoundTrip, Self::UdpRoundTrip, Self::Bulk, Self::ShortConnection];

    pub fn label(self) -> &'static str {
        match self {
            Self::TcpRoundTrip => "TCP round trip",
            Self::UdpRoundTrip => "UDP round trip",
            Self::Bulk => "Bulk",
            Self::ShortConnection => "Short connection",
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

pub struct Connections {
    client: Host,
    to: SocketAddr,
    listener: Socket,
    streams: [TcpStream; 2],
    datagrams: [UdpSocket; 2],
}

impl Connections {
    /// `to` leads to [`PORT`] of the server, which must be free.
    pub fn open(client: &Host, to: SocketAddr, server: &Host) -> Self {
        let at = server.at(Family::of(to.ip()), PORT);
        // A pod's own server lets go of the port a moment after it is stopped.
        let far = within(Duration::from_secs(3), || server.enter(|| UdpSocket::bind(at)));
        let listener = server.enter(|| tcp(at));
        listener.set_reuse_address(true).and_then(|()| listener.bind(&at.into())).unwrap();
        listener.listen(64).unwrap();

        let near = client.udp(Family::of(to.ip()));
        [&near, &far].iter().for_each(|socket| socket.set_read_timeout(PATIENCE).unwrap());
        near.connect(to).and_then(|()| near.send(&[0])).unwrap();
        far.connect(far.recv_from(&mut [0]).unwrap().1).unwrap();
        let streams = client.enter(|| dial(to, &listener));
        Self { client: client.clone(), to, listener, streams, datagrams: [near, far] }
    }

    /// The mean CPU time of one step.
    pub fn time(&self, workload: Workload) -> Duration {
        let [near, far] = &self.datagrams;
        let mut chunk = vec![0; CHUNK];
        let pass_datagram =
            |from: &UdpSocket, to: &UdpSocket| _ = from.send(&[0]).and_then(|_| to.recv(&mut [0])).unwrap();
        self.client.enter(|| match workload {
            Workload::TcpRoundTrip => mean(1000, || round_trip(&self.streams)),
            Workload::UdpRoundTrip => mean(1000, || {
                pass_datagram(near, far);
                pass_datagram(far, near);
            }),
            Workload::Bulk => mean(200, || pass(&self.streams[0], &self.streams[1], &mut chunk)),
            Workload::ShortConnection => mean(50, || {
                let streams = dial(self.to, &self.listener);
                round_trip(&streams);
                // The server closes first.
                streams.into_iter().rev().for_each(drop);
            }),
        })
    }
}

fn mean(steps: u32, mut step: impl FnMut()) -> Duration {
    let now = || Duration::from(ClockId::CLOCK_THREAD_CPUTIME_ID.now().unwrap());
    let started = now();
    (0..steps).for_each(|_| step());
    (now() - started) / steps
}

/// Its buffers hold a whole chunk, so that the one thread never blocks in a write.
fn tcp(address: SocketAddr) -> Socket {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None).unwrap();
    socket.set_tcp_nodelay(true).and_then(|()| socket.set_read_timeout(PATIENCE)).unwrap();
    setsockopt(&socket, sockopt::SndBufForce, &(1 << 20)).unwrap();
    setsockopt(&socket, sockopt::RcvBufForce, &(1 << 20)).unwrap();
    socket
}

/// The client's end, then the server's.
fn dial(to: SocketAddr, listener: &Socket) -> [TcpStream; 2] {
    let near = tcp(to);
    near.connect(&to.into()).unwrap();
    [near, listener.accept().unwrap().0].map(TcpStream::from)
}

fn round_trip([near, far]: &[TcpStream; 2]) {
    pass(near, far, &mut [0]);
    pass(far, near, &mut [0]);
}

fn pass(mut from: &TcpStream, mut to: &TcpStream, bytes: &mut [u8]) {
    from.write_all(bytes).and_then(|()| to.read_exact(bytes)).unwrap();
}
