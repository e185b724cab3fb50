//! Sends and receives whole IP packets, past a host's own stack.

use std::io::Read;
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::Duration;

use etherparse::{IpHeaders, NetSlice, PacketBuilder, SlicedPacket, TcpHeader, TransportSlice};
use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;
use nodeweir_lab::*;
use socket2::{Domain, Socket, Type};

pub struct Wire {
    sender: Socket,
    tap: Socket,
}

/// A TCP or UDP packet that has arrived.
pub struct Arrival {
    pub frame: Vec<u8>,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// With the size of its data.
    pub tcp: Option<(TcpHeader, usize)>,
}

impl Wire {
    pub fn new(host: &Host, family: Family) -> Self {
        let (domain, ether_type) =
            if family == V4 { (Domain::IPV4, libc::ETH_P_IP) } else { (Domain::IPV6, libc::ETH_P_IPV6) };
        let open =
            |domain, protocol: i32| host.enter(|| Socket::new(domain, Type::RAW, Some(protocol.into()))).unwrap();
        let tap = open(Domain::PACKET, (ether_type as u16).to_be().into());
        tap.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
        Self { sender: open(domain, libc::IPPROTO_RAW), tap }
    }

    pub fn send(&self, packet: &[u8], to: IpAddr) {
        self.sender.send_to(packet, &SocketAddr::new(to, 0).into()).unwrap();
    }

    pub fn receive(&self) -> Arrival {
        let mut buffer = [0; 2000];
        loop {
            let length = (&self.tap).read(&mut buffer).expect("a packet is lost");
            if let Some(arrival) = Arrival::of(&buffer[..length]) {
                return arrival;
            }
        }
    }

    /// All that has arrived by now.
    pub fn take(&self) -> Vec<Arrival> {
        let is_waiting = || self.tap.recv_with_flags(&mut [MaybeUninit::uninit()], libc::MSG_DONTWAIT | libc::MSG_PEEK);
        let mut buffer = [0; 2000];
        let mut arrivals = Vec::new();
        while is_waiting().is_ok() {
            let length = (&self.tap).read(&mut buffer).unwrap();
            arrivals.extend(Arrival::of(&buffer[..length]));
        }
        arrivals
    }
}

impl Arrival {
    fn of(frame: &[u8]) -> Option<Self> {
        let packet = SlicedPacket::from_ethernet(frame).ok()?;
        let (from, to): (IpAddr, IpAddr) = match packet.net? {
            NetSlice::Ipv4(it) => (it.header().source_addr().into(), it.header().destination_addr().into()),
            NetSlice::Ipv6(it) => (it.header().source_addr().into(), it.header().destination_addr().into()),
            NetSlice::Arp(_) => return None,
        };
        let (ports, tcp) = match packet.transport? {
            TransportSlice::Tcp(it) => {
                ((it.source_port(), it.destination_port()), Some((it.to_header(), it.payload().len())))
            }
            TransportSlice::Udp(it) => ((it.source_port(), it.destination_port()), None),
            _ => return None,
        };
        Some(Self { frame: frame.into(), source: (from, ports.0).into(), destination: (to, ports.1).into(), tcp })
    }
}

/// The plainest IP header between two addresses.
pub fn ip_header(from: IpAddr, to: IpAddr) -> IpHeaders {
    match (from, to) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            let header = etherparse::Ipv4Header::new(0, 64, 0.into(), from.octets(), to.octets()).unwrap();
            IpHeaders::Ipv4(header, Default::default())
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            let header = etherparse::Ipv6Header {
                source: from.octets(),
                destination: to.octets(),
                hop_limit: 64,
                ..Default::default()
            };
            IpHeaders::Ipv6(header, Default::default())
        }
        _ => unreachable!("the addresses are of one family"),
    }
}

pub fn segment(ip: IpHeaders, from: SocketAddr, to: SocketAddr, header: TcpHeader, data: &[u8]) -> Vec<u8> {
    let header = TcpHeader { source_port: from.port(), destination_port: to.port(), ..header };
    let mut packet = Vec::new();
    PacketBuilder::ip(ip).tcp_header(header).write(&mut packet, data).unwrap();
    packet
}

/// Keeps a host's own stack from answering the packets that a test plays.
pub fn deafen(host: &Host) {
    host.sh(
        "nft 'table inet deaf { chain input { type filter hook input priority 0; meta l4proto { tcp, udp } drop; }; }'",
    );
}

/// Shows that a packet has got as far as it ever will. It keeps this thread on one CPU, whose backlog then carries all
/// of the thread's packets in turn.
pub struct Barrier(UdpSocket);

impl Barrier {
    /// More than the times that any packet of the lab joins a backlog.
    const HOPS: usize = 16;

    pub fn new() -> Self {
        let mut one = CpuSet::new();
        one.set(sched_getcpu().unwrap()).unwrap();
        sched_setaffinity(Pid::from_raw(0), &one).unwrap();
        let socket = UdpSocket::bind((V4.localhost(), 0)).unwrap();
        socket.connect(socket.local_addr().unwrap()).unwrap();
        Self(socket)
    }

    pub fn wait(&self) {
        (0..Self::HOPS).for_each(|_| _ = self.0.send(&[0]).and_then(|_| self.0.recv(&mut [0])).unwrap());
    }
}
