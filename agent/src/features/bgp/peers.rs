//! Reads BGPPeers.

use std::net::IpAddr;

use nodeweir_model::bgp::{Peer, Router};
use nodeweir_model::directory::Selector;
use nodeweir_model::{Family, IPV6_LINK_LOCAL};

use crate::options::{Span, parse_ip};
use crate::sources::api::convert::{Problems, created};
use crate::sources::api::objects::{self, bgp_peer::BgpPeerSpec};
use crate::sources::api::{Query, pods};

#[derive(Clone)]
pub struct PeerObject {
    pub created: i64,
    pub nodes: Selector,
    /// Without the password, or else what is malformed.
    pub peer: Result<Peer, String>,
    pub secret: Option<String>,
    pub advertises_pod_ranges: bool,
}

pub fn query() -> Query<objects::BGPPeer, PeerObject> {
    Query::new("bgppeers", |object, problems| Some(convert(object, problems))).custom(Vec::new())
}

fn convert(object: objects::BGPPeer, problems: &mut Problems) -> PeerObject {
    let created = created(&object);
    let spec = object.spec;
    let nodes = pods::selector(spec.node_selector.clone(), problems);
    let peer = peer(&spec, problems).filter(|_| problems.0.is_empty());
    PeerObject {
        created,
        nodes: nodes.unwrap_or_default(),
        peer: peer.ok_or_else(|| problems.0.join("; ")),
        secret: spec.password_secret.map(|secret| secret.name),
        advertises_pod_ranges: spec.advertise_pod_ranges,
    }
}

fn peer(spec: &BgpPeerSpec, problems: &mut Problems) -> Option<Peer> {
    let router = problems.check("peerAddress", router(spec))?;
    let source = spec.source_address.as_deref().map(|text| source(text, &router));
    Some(Peer {
        source: problems.check("sourceAddress", source.transpose())?,
        router,
        port: problems.check("peerPort", above_zero(spec.peer_port))?,
        own_asn: problems.check("myASN", above_zero(spec.my_asn))?,
        router_asn: problems.check("peerASN", above_zero(spec.peer_asn))?,
        hold_seconds: problems.check("holdTime", hold_seconds(&spec.hold_time))?,
        is_multihop: spec.ebgp_multi_hop,
        uses_bfd: spec.bfd,
        password: None,
    })
}

fn router(spec: &BgpPeerSpec) -> Result<Router, String> {
    match (&spec.peer_address, &spec.interface) {
        (Some(text), None) => unicast(text).map(Router::Address),
        (None, Some(name)) => Ok(Router::Interface(name.clone())),
        _ => Err("name either it or an interface".into()),
    }
}

fn source(text: &str, router: &Router) -> Result<IpAddr, String> {
    let source = unicast(text)?;
    match router {
        Router::Address(router) if Family::of(*router).has(source) => Ok(source),
        _ => Err(format!("{source} needs a peerAddress of its family")),
    }
}

fn unicast(text: &str) -> Result<IpAddr, String> {
    match parse_ip(text)? {
        ip if IPV6_LINK_LOCAL.contains(&ip) => Err(format!("{ip} is link-local, so name the interface instead")),
        ip if ip.is_unspecified() || ip.is_multicast() => Err(format!("{ip} is not one machine's address")),
        ip => Ok(ip),
    }
}

fn above_zero<T: TryFrom<i64>>(number: i64) -> Result<T, String> {
    T::try_from(number).ok().filter(|_| number > 0).ok_or_else(|| format!("{number} is out of range"))
}

fn hold_seconds(text: &str) -> Result<u16, String> {
    let Span(time) = text.parse()?;
    u16::try_from(time.as_secs()).ok().filter(|&seconds| seconds >= 3).ok_or("it must be from 3s to 65535s".into())
}
