//! Connections of which one thread holds both ends.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::time::Duration;

use nix::sys::socket::{setsockopt, sockopt};
use nodeweir_lab::*;
use socket2::{Domain, Socket, Type};

const PATIENCE: Duration = Duration::from_secs(3);

pub struct TcpPair {
    // First, so that the server closes first.
    server: TcpStream,
    client: TcpStream,
}

impl TcpPair {
    /// From the host that the thread is in. `to` leads to the listener.
    pub fn dial(to: SocketAddr, listener: &Socket) -> Self {
        let client = tcp(to);
        client.connect(&to.into()).unwrap();
        Self { server: listener.accept().unwrap().0.into(), client: client.into() }
    }

    pub fn round_trip(&self) {
        pass(&self.client, &self.server, &mut [0]);
        pass(&self.server, &self.client, &mut [0]);
    }

    pub fn upload(&self, bytes: &mut [u8]) {
        pass(&self.client, &self.server, bytes);
    }
}

fn pass(mut from: &TcpStream, mut to: &TcpStream, bytes: &mut [u8]) {
    from.write_all(bytes).unwrap();
    to.read_exact(bytes).unwrap();
}

pub fn listen(server: &Host, family: Family) -> Socket {
    let at = server.at(family, PORT);
    let listener = server.enter(|| tcp(at));
    listener.set_reuse_address(true).unwrap();
    when_free(|| listener.bind(&at.into()));
    listener.listen(64).unwrap();
    listener
}

/// Its buffers hold a whole upload, so that the one thread never blocks in a write.
fn tcp(address: SocketAddr) -> Socket {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None).unwrap();
    socket.set_tcp_nodelay(true).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    setsockopt(&socket, sockopt::SndBufForce, &(1 << 20)).unwrap();
    setsockopt(&socket, sockopt::RcvBufForce, &(1 << 20)).unwrap();
    socket
}

pub struct UdpPair {
    client: UdpSocket,
    server: UdpSocket,
}

impl UdpPair {
    /// `to` leads to [`PORT`] of the server.
    pub fn open(client: &Host, to: SocketAddr, server: &Host) -> Self {
        let family = Family::of(to.ip());
        let client = client.udp(family);
        // A pod's own server lets go of the port a moment after it is stopped.
        let server = when_free(|| server.enter(|| UdpSocket::bind(server.at(family, PORT))));
        client.set_read_timeout(Some(PATIENCE)).unwrap();
        server.set_read_timeout(Some(PATIENCE)).unwrap();
        client.connect(to).unwrap();
        client.send(&[0]).unwrap();
        let (_, seen_as) = server.recv_from(&mut [0]).unwrap();
        server.connect(seen_as).unwrap();
        Self { client, server }
    }

    pub fn round_trip(&self) {
        for (from, to) in [(&self.client, &self.server), (&self.server, &self.client)] {
            from.send(&[0]).unwrap();
            to.recv(&mut [0]).unwrap();
        }
    }
}
