//! A link on which DHCP messages are sent and received.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::{Duration, Instant};

use anyhow::Result;
use dhcproto::v4::{CLIENT_PORT, Message, SERVER_PORT};
use dhcproto::{Decodable, Encodable};
use nodeweir_link::{End, Link, Mac, Namespace, Netlink, RawUdp};

/// Some relays drop a message that is shorter than BOOTP's were.
const LEAST_LENGTH: usize = 300;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    /// The link has the leased address, and so hears replies that are sent to it.
    HasAddress,
    Bare,
    /// Bare, and made for this exchange.
    Temporary,
}

pub struct Wire {
    socket: RawUdp,
    netlink: Netlink,
    link: Link,
    pub mac: Mac,
    pub place: Place,
}

impl Wire {
    pub fn open(namespace: &Namespace, link: Link, mac: Mac, place: Place) -> Result<Self> {
        let (socket, netlink) = namespace.run(|| Ok((RawUdp::open(&link, CLIENT_PORT)?, Netlink::open()?)))?;
        Ok(Self { socket, netlink, link, mac, place })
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

    /// With no `server`, the message is broadcast.
    pub fn send(&self, message: &Message, server: Option<(Mac, Ipv4Addr)>) -> Result<()> {
        let (mac, ip) = server.unwrap_or((Mac([0xff; 6]), Ipv4Addr::BROADCAST));
        let from = End { mac: self.mac, address: SocketAddrV4::new(message.ciaddr(), CLIENT_PORT) };
        let mut bytes = message.to_vec()?;
        bytes.resize(bytes.len().max(LEAST_LENGTH), 0);
        Ok(self.socket.send(from, End { mac, address: SocketAddrV4::new(ip, SERVER_PORT) }, &bytes)?)
    }

    /// The next message with the MAC that it came from, or `None` at the deadline.
    pub fn receive(&self, deadline: Instant) -> Result<Option<(Mac, Message)>> {
        while let Some((sender, bytes)) = self.socket.receive(deadline)? {
            if let Ok(message) = Message::from_bytes(&bytes) {
                return Ok(Some((sender, message)));
            }
        }
        Ok(None)
    }
}

impl Drop for Wire {
    /// The kernel would delete the link with its namespace, but too late for the pod's device, which has the same MAC.
    fn drop(&mut self) {
        if self.place == Place::Temporary {
            let _ = self.netlink.delete_link(&self.link.name);
        }
    }
}
