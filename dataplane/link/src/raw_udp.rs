//! UDP over IPv4 on one link, past the stack, so that it works before the link has an address.

use std::io::{self, ErrorKind, Read};
use std::net::SocketAddrV4;
use std::time::Instant;

use etherparse::{LinkSlice, PacketBuilder, SlicedPacket, TransportSlice};
use socket2::{SockFilter, Socket};

use crate::{Error, Link, Mac, packet_socket};

const MAX_FRAME: usize = 64 * 1024;

/// One end of a datagram.
#[derive(Clone, Copy, Debug)]
pub struct End {
    pub mac: Mac,
    pub address: SocketAddrV4,
}

pub struct RawUdp(Socket);

impl RawUdp {
    /// Receives the datagrams for `port`, whatever their address. `link` is in this thread's namespace.
    pub fn open(link: &Link, port: u16) -> Result<Self, Error> {
        let socket = packet_socket::open(link.index, libc::ETH_P_IP as u16, &only_for(port));
        socket.map(Self).map_err(Error::during(format_args!("open a packet socket on {}", link.name)))
    }

    pub fn send(&self, from: End, to: End, payload: &[u8]) -> Result<(), Error> {
        let headers = PacketBuilder::ethernet2(from.mac.0, to.mac.0)
            .ipv4(from.address.ip().octets(), to.address.ip().octets(), 64)
            .udp(from.address.port(), to.address.port());
        let mut frame = Vec::new();
        let sent = headers.write(&mut frame, payload).map_err(io::Error::other).and_then(|()| self.0.send(&frame));
        sent.map(drop).map_err(Error::during(format_args!("send to {}", to.address)))
    }

    /// The next datagram with the MAC that it came from, or `None` at the deadline.
    pub fn receive(&self, deadline: Instant) -> Result<Option<(Mac, Vec<u8>)>, Error> {
        let mut frame = vec![0; MAX_FRAME];
        // A timeout under a microsecond would mean none.
        while let Some(left) = deadline.checked_duration_since(Instant::now()).filter(|it| it.as_millis() > 0) {
            match self.0.set_read_timeout(Some(left)).and_then(|()| (&self.0).read(&mut frame)) {
                Ok(length) => match SlicedPacket::from_ethernet(&frame[..length]) {
                    Ok(SlicedPacket {
                        link: Some(LinkSlice::Ethernet2(ethernet)),
                        transport: Some(TransportSlice::Udp(udp)),
                        ..
                    }) => return Ok(Some((Mac(ethernet.source()), udp.payload().into()))),
                    _ => continue,
                },
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => continue,
                Err(error) => return Err(Error::during("read a packet socket")(error)),
            }
        }
        Ok(None)
    }
}

/// Keeps the kernel from copying the link's other traffic to us.
fn only_for(port: u16) -> [SockFilter; 7] {
    use libc::{BPF_ABS, BPF_B, BPF_H, BPF_IND, BPF_JEQ, BPF_JMP, BPF_LD, BPF_LDX, BPF_MSH, BPF_RET};
    const IP_HEADER: u32 = 14;
    let step = |code: u32, value| SockFilter::new(code as u16, 0, 0, value);
    let skip_unless = |value, steps| SockFilter::new((BPF_JMP | BPF_JEQ) as u16, 0, steps, value);
    [
        step(BPF_LD | BPF_B | BPF_ABS, IP_HEADER + 9),
        skip_unless(libc::IPPROTO_UDP as u32, 4),
        step(BPF_LDX | BPF_B | BPF_MSH, IP_HEADER),
        step(BPF_LD | BPF_H | BPF_IND, IP_HEADER + 2),
        skip_unless(port.into(), 1),
        step(BPF_RET, u32::MAX),
        step(BPF_RET, 0),
    ]
}
