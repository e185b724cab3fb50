//! SCTP's handshake and data on raw sockets, for kernels that track and translate SCTP but have no sockets for it.

use std::io::{self, Read};
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::Instant;

use nix::sys::socket::sockopt::{Ipv4RecvErr, Ipv6RecvErr};
use nix::sys::socket::{MsgFlags, recv, setsockopt};
use socket2::{Domain, Socket, Type};

use crate::server::Answerer;
use crate::{Family, Protocol};

/// The chunk that a client sends, and the one that answers it.
pub type Exchange = (u8, u8);
pub const INIT: Exchange = (1, 2);
pub const COOKIE: Exchange = (10, 11);
pub const DATA: Exchange = (0, 0);
const ABORT: u8 = 6;
/// The verification tag that both ends choose.
const TAG: [u8; 4] = [0, 0, 0, 1];
/// The common header, the chunk's fixed part and the head of a state cookie, which carries our text.
const HEADERS: usize = 12 + 20 + 4;

pub fn socket(family: Family) -> Socket {
    let domain = if family == Family::V4 { Domain::IPV4 } else { Domain::IPV6 };
    Socket::new(domain, Type::RAW, Some(i32::from(Protocol::Sctp.number()).into())).unwrap()
}

pub fn serve(socket: Socket, port: u16, answer: Answerer) -> io::Result<()> {
    let mut buffer = [0; 2048];
    while let Some(client) = socket.peek_sender()?.as_socket() {
        let length = (&socket).read(&mut buffer)?;
        let question: &[u8] = without_ip_header(&buffer[..length], client);
        let exchange: Option<Exchange> = [INIT, COOKIE, DATA].into_iter().find(|it| it.0 == question[12]);
        if let Some((_, reply)) = exchange.filter(|_| question[2..4] == port.to_be_bytes()) {
            let ports = [port, u16::from_be_bytes([question[0], question[1]])];
            let _ = socket.send_to(&packet(ports, &TAG, reply, &answer(client.ip())), &client.into());
        }
    }
    Ok(())
}

pub fn abort(socket: &Socket, port: u16, server: SocketAddr) -> io::Result<usize> {
    socket.send_to(&packet([port, server.port()], &TAG, ABORT, ""), &SocketAddr::new(server.ip(), 0).into())
}

/// `socket` must have a timeout.
pub fn ask(socket: Socket, port: u16, server: SocketAddr, exchange: Exchange) -> io::Result<String> {
    let tag: [u8; 4] = if exchange == INIT { [0; 4] } else { TAG };
    let ports = |ports: [u16; 2]| ports.map(u16::to_be_bytes).concat();
    let socket = UdpSocket::from(socket);
    if server.is_ipv4() { setsockopt(&socket, Ipv4RecvErr, &true) } else { setsockopt(&socket, Ipv6RecvErr, &true) }?;
    crate::probe::sent(
        socket.send_to(&packet([port, server.port()], &tag, exchange.0, ""), SocketAddr::new(server.ip(), 0)),
    )?;
    // A raw socket also gets the replies and the ICMP errors of its neighbours.
    let mut buffer = [0; 2048];
    let deadline = Instant::now() + socket.read_timeout()?.unwrap();
    while Instant::now() < deadline {
        if let Ok((length, from)) = socket.recv_from(&mut buffer) {
            let reply = without_ip_header(&buffer[..length], server);
            if from.ip() == server.ip() && reply[..4] == ports([server.port(), port]) && reply[12] == exchange.1 {
                return Ok(String::from_utf8_lossy(&reply[HEADERS..]).into());
            }
        }
        while recv(socket.as_raw_fd(), &mut buffer, MsgFlags::MSG_ERRQUEUE).is_ok() {
            if buffer[..4] == ports([port, server.port()]) {
                return Err(io::ErrorKind::ConnectionRefused.into());
            }
        }
    }
    Err(io::ErrorKind::TimedOut.into())
}

fn without_ip_header(packet: &[u8], peer: SocketAddr) -> &[u8] {
    if peer.is_ipv4() { &packet[usize::from(packet[0] & 15) * 4..] } else { packet }
}

fn packet(ports: [u16; 2], tag: &[u8], chunk: u8, text: &str) -> Vec<u8> {
    let text = format!("{text:0$}", text.len().next_multiple_of(4));
    let length = |fixed: usize| ((fixed + text.len()) as u16).to_be_bytes();
    let parameters = [TAG, [0, 1, 0, 0], [0, 1, 0, 1], [0, 0, 0, 1]].concat();
    let ports = ports.map(u16::to_be_bytes).concat();
    let mut packet =
        [&ports, tag, &[0; 4], &[chunk, 0], &length(24), &parameters, &[0, 7], &length(4), text.as_bytes()].concat();
    let checksum = crc32c::crc32c(&packet);
    packet[8..12].copy_from_slice(&checksum.to_le_bytes());
    packet
}
