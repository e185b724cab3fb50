//! Reads and configures the WireGuard link, over generic netlink.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddr;

use ipnet::IpNet;
use libc::{NLM_F_ACK, NLM_F_DUMP};
use netlink_packet_core::Emitable;
use netlink_packet_generic::{GenlFamily, GenlMessage};
use netlink_packet_wireguard::{
    WireguardAddressFamily, WireguardAllowedIp, WireguardAllowedIpAttr, WireguardAttribute as Attribute, WireguardCmd,
    WireguardMessage, WireguardPeer, WireguardPeerAttribute as PeerAttribute, WireguardPeerFlags as PeerFlags,
};
use nodeweir_model::pod_network::wireguard::{DevicePeer, LINK, PrivateKey, PublicKey};

use crate::Error;
use crate::error::optional;
use crate::netlink::{BUFFER_BYTES, Bus, GenericClient, Socket};

/// The link as the kernel reports it.
#[derive(Default)]
pub struct Reading {
    pub(crate) private_key: Option<PrivateKey>,
    pub public_key: Option<PublicKey>,
    pub port: u16,
    pub peers: BTreeMap<PublicKey, PeerReading>,
}

#[derive(Default)]
pub struct PeerReading {
    pub settings: DevicePeer,
    /// Seconds since the epoch.
    pub last_handshake: Option<i64>,
    pub received_bytes: u64,
    pub sent_bytes: u64,
}

pub struct WireGuard(GenericClient);

impl WireGuard {
    /// `None` if the kernel has no WireGuard. Asking makes it load the module.
    pub fn open() -> Result<Option<Self>, Error> {
        let socket =
            Socket::open(Bus::Generic, BUFFER_BYTES).map_err(Error::during("open a generic netlink socket"))?;
        optional(GenericClient::connect(socket, "wireguard").map(Self).map_err(Error::during("look for WireGuard")))
    }

    /// As [`open`](Self::open), where WireGuard is needed.
    pub fn require() -> Result<Self, Error> {
        let missing = || io::Error::other("the kernel module wireguard is missing");
        Self::open()?.ok_or_else(|| Error::during(format_args!("create link {LINK}"))(missing()))
    }

    /// Empty if there is no link, or no WireGuard at all.
    pub fn read_if_present() -> Result<Reading, Error> {
        Self::open()?.map_or_else(|| Ok(Reading::default()), |mut socket| socket.read())
    }

    pub(crate) fn read(&mut self) -> Result<Reading, Error> {
        let answers = self
            .ask(WireguardCmd::GetDevice, NLM_F_DUMP, Vec::new())
            .map_err(Error::during(format_args!("read link {LINK}")));
        let mut reading = Reading::default();
        for attribute in optional(answers)?.unwrap_or_default() {
            match attribute {
                Attribute::PrivateKey(key) => reading.private_key = Some(PrivateKey::new(key)),
                Attribute::PublicKey(key) => reading.public_key = Some(PublicKey(key)),
                Attribute::ListenPort(port) => reading.port = port,
                Attribute::Peers(peers) => peers.into_iter().for_each(|peer| read_peer(peer, &mut reading.peers)),
                _ => {}
            }
        }
        Ok(reading)
    }

    pub(crate) fn set_key(&mut self, key: &PrivateKey) -> Result<(), Error> {
        self.set("set the key", Attribute::PrivateKey(key.expose()))
    }

    pub(crate) fn set_port(&mut self, port: u16) -> Result<(), Error> {
        self.set(&format!("set UDP port {port}"), Attribute::ListenPort(port))
    }

    /// Turning keepalives on makes the kernel shake hands at once. They go off again, since they would cost each node
    /// of a large cluster thousands of sessions.
    pub(crate) fn add_peer(&mut self, key: PublicKey, peer: &DevicePeer) -> Result<(), Error> {
        let mut with_keepalive = vec![allowed(&peer.allowed), PeerAttribute::PersistentKeepalive(u16::MAX)];
        if let Some(endpoint) = peer.endpoint {
            with_keepalive.push(PeerAttribute::Endpoint(endpoint));
        }
        self.set_peer("add", key, [with_keepalive, vec![PeerAttribute::PersistentKeepalive(0)]])
    }

    pub(crate) fn set_endpoint(&mut self, key: PublicKey, endpoint: SocketAddr) -> Result<(), Error> {
        self.set_peer("move", key, [vec![PeerAttribute::Endpoint(endpoint)]])
    }

    pub(crate) fn set_allowed(&mut self, key: PublicKey, ranges: &BTreeSet<IpNet>) -> Result<(), Error> {
        self.set_peer("change", key, [vec![PeerAttribute::Flags(PeerFlags::ReplaceAllowedIps), allowed(ranges)]])
    }

    pub(crate) fn delete_peer(&mut self, key: PublicKey) -> Result<(), Error> {
        self.set_peer("delete", key, [vec![PeerAttribute::Flags(PeerFlags::RemoveMe)]])
    }

    /// The kernel applies the `changes` in turn.
    fn set_peer<const N: usize>(
        &mut self,
        verb: &str,
        key: PublicKey,
        changes: [Vec<PeerAttribute>; N],
    ) -> Result<(), Error> {
        let peer = |change| WireguardPeer([vec![PeerAttribute::PublicKey(key.0)], change].concat());
        self.set(&format!("{verb} peer {key}"), Attribute::Peers(changes.map(peer).into()))
    }

    fn set(&mut self, operation: &str, attribute: Attribute) -> Result<(), Error> {
        let answers = self.ask(WireguardCmd::SetDevice, NLM_F_ACK, vec![attribute]);
        answers.map(drop).map_err(Error::during(format_args!("{operation} of {LINK}")))
    }

    /// Returns the attributes of all answers.
    fn ask(&mut self, cmd: WireguardCmd, flags: i32, mut attributes: Vec<Attribute>) -> io::Result<Vec<Attribute>> {
        attributes.insert(0, Attribute::IfName(LINK.into()));
        let request = WireguardMessage { cmd, attributes };
        let mut bytes = vec![0; request.buffer_len()];
        request.emit(&mut bytes);

        let mut answers = Vec::new();
        self.0.ask(request.command(), flags, &bytes, |answer| {
            if let Some(answer) = answer.decode::<GenlMessage<WireguardMessage>>() {
                answers.extend(answer.payload.attributes);
            }
        })?;
        Ok(answers)
    }
}

fn allowed(ranges: &BTreeSet<IpNet>) -> PeerAttribute {
    use WireguardAllowedIpAttr::{Cidr, Family, IpAddr};
    let entry = |range: &IpNet| {
        let family = if range.addr().is_ipv4() { WireguardAddressFamily::Ipv4 } else { WireguardAddressFamily::Ipv6 };
        WireguardAllowedIp(vec![Family(family), IpAddr(range.network()), Cidr(range.prefix_len())])
    };
    PeerAttribute::AllowedIps(ranges.iter().map(entry).collect())
}

/// A peer that does not fit into one message goes on in the next.
fn read_peer(WireguardPeer(attributes): WireguardPeer, peers: &mut BTreeMap<PublicKey, PeerReading>) {
    let Some(&PeerAttribute::PublicKey(key)) = attributes.first() else { return };
    let peer = peers.entry(PublicKey(key)).or_default();
    for attribute in attributes {
        match attribute {
            PeerAttribute::Endpoint(endpoint) => peer.settings.endpoint = Some(endpoint),
            PeerAttribute::AllowedIps(ranges) => peer.settings.allowed.extend(ranges.iter().filter_map(read_range)),
            PeerAttribute::LastHandshake(time) => peer.last_handshake = (time.seconds != 0).then_some(time.seconds),
            PeerAttribute::RxBytes(count) => peer.received_bytes = count,
            PeerAttribute::TxBytes(count) => peer.sent_bytes = count,
            _ => {}
        }
    }
}

fn read_range(WireguardAllowedIp(attributes): &WireguardAllowedIp) -> Option<IpNet> {
    let mut address = None;
    let mut length = None;
    for attribute in attributes {
        match *attribute {
            WireguardAllowedIpAttr::IpAddr(ip) => address = Some(ip),
            WireguardAllowedIpAttr::Cidr(bits) => length = Some(bits),
            _ => {}
        }
    }
    IpNet::new(address?, length?).ok()
}
