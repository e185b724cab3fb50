//! A link on which DHCP messages are sent and received.

use std::net::SocketAddrV4;
use std::time::{Duration, Instant};

use anyhow::Result;
use nodeweir_link::{End, Link, Mac, Namespace, Netlink, RawUdp};
use nodeweir_model::dra::dhcp::{CLIENT_PORT, Datagram, SERVER_PORT};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DhcpLink {
    /// The link has the leased address, and so hears replies that are sent to it.
    WithAddress,
    WithoutAddress,
    /// It has no address, and is deleted after this exchange.
    Temporary,
}

pub struct DhcpSocket {
    socket: RawUdp,
    netlink: Netlink,
    link: Link,
    mac: Mac,
    pub link_use: DhcpLink,
}

impl DhcpSocket {
    pub fn open(namespace: &Namespace, link: Link, mac: Mac, link_use: DhcpLink) -> Result<Self> {
        let (socket, netlink) = namespace.run(|| Ok((RawUdp::open(&link, CLIENT_PORT)?, Netlink::open()?)))?;
        Ok(Self { socket, netlink, link, mac, link_use })
    }

    /// A NIC that has just come up needs seconds for it. Returns whether it has one by the deadline.
    pub fn wait_for_carrier(&mut self, deadline: Instant) -> Result<bool> {
        while !self.netlink.link_at(self.link.index)?.is_some_and(|link| link.carrier) {
            if Instant::now() > deadline {
                return Ok(false);
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        Ok(true)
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

impl Drop for DhcpSocket {
    /// The kernel would delete the link with its namespace, but too late for the pod's device, which has the same MAC.
    fn drop(&mut self) {
        if self.link_use == DhcpLink::Temporary {
            let _ = self.netlink.delete_link(&self.link.name);
        }
    }
}
