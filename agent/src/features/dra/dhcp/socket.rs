//! A link on which DHCP messages are sent and received.

use std::net::SocketAddrV4;
use std::time::Instant;

use anyhow::Result;
use nodeweir_link::{End, Mac, RawUdp};
use nodeweir_model::dra::dhcp::{CLIENT_PORT, Datagram, SERVER_PORT};

use crate::features::dra::wire::Wire;

pub struct DhcpSocket {
    socket: RawUdp,
    mac: Mac,
    pub wire: Wire,
}

impl DhcpSocket {
    pub fn open(wire: Wire, mac: Mac) -> Result<Self> {
        Ok(Self { socket: wire.namespace.run(|| RawUdp::open(&wire.link, CLIENT_PORT))?, mac, wire })
    }

    pub fn send(&self, Datagram { source, destination, payload }: &Datagram) -> Result<()> {
        let from = End { mac: self.mac, address: SocketAddrV4::new(*source, CLIENT_PORT) };
        let to = End { mac: destination.mac, address: SocketAddrV4::new(destination.ip, SERVER_PORT) };
        Ok(self.socket.send(from, to, payload)?)
    }

    /// The next payload with the MAC that it came from, or `None` at the deadline.
    pub fn receive(&self, deadline: Instant) -> Result<Option<(Mac, Vec<u8>)>> {
        Ok(self.socket.receive(deadline)?)
    }
}
