//! What a firewall must pass for the pod network.

use anyhow::Result;
use nodeweir_link::Netlink;
use nodeweir_link::wireguard::WireGuard;
use nodeweir_model::Protocol;
use nodeweir_model::firewall::{Hook, JumpPosition, Opening, OpeningChain, Packet};
use nodeweir_model::pod_network::{Encryption, NetworkSettings, Underlay, tunnel};

use super::links_to_pods::routed_ranges;
use crate::runtime::Firewall;
use crate::runtime::firewall::{ProbedOpening, Surroundings};

pub const PODS: OpeningChain = OpeningChain { name: "NODEWEIR-PODS", hook: Hook::Forward, place: JumpPosition::Last };
pub const TUNNELS: OpeningChain =
    OpeningChain { name: "NODEWEIR-TUNNEL", hook: Hook::Input, place: JumpPosition::Last };

pub fn open(settings: &NetworkSettings, firewall: &Firewall) {
    let mut tunnels = Vec::new();
    if settings.underlay != Underlay::Direct {
        let port = settings.tunnel_port;
        tunnels
            .push(ProbedOpening::new(Opening::Port(Protocol::Udp, port), "the tunnel", move |node| vxlan(node, port)));
    }
    if let Encryption::WireGuard { port } = settings.encryption {
        tunnels.push(ProbedOpening::new(Opening::Port(Protocol::Udp, port), "WireGuard", move |node| {
            wireguard(node, port)
        }));
    }
    firewall.open(TUNNELS, tunnels);

    let from_pods =
        ProbedOpening::new(Opening::FROM_PODS, "pods' connections", |node| Ok(node.has_pods.then(|| node.outbound())));
    let to_pods = ProbedOpening::new(Opening::TO_PODS, "answers to pods", |node| {
        Ok(node.has_pods.then(|| Packet { is_established: true, ..node.inbound() }))
    });
    firewall.open(PODS, vec![from_pods, to_pods.and("other nodes' pods", remote_pod)]);
}

fn remote_pod(node: &Surroundings) -> Result<Option<Packet>> {
    let Some(&(range, link)) = routed_ranges(node.family)?.remote.first() else { return Ok(None) };
    let arrives_on = node.interface(link).unwrap_or_default();
    Ok(Some(Packet { arrives_on, source: Surroundings::any_pod_in(range), ..node.inbound() }))
}

fn vxlan(node: &Surroundings, port: u16) -> Result<Option<Packet>> {
    let Some(tunnel) = node.links.iter().find(|link| link.name == tunnel::name(node.family)) else { return Ok(None) };
    // The node's own address stands for another Node's, which is likely in the same ranges.
    let own = tunnel.vxlan.unwrap_or_default().local;
    let holder = Netlink::open()?.addresses()?.into_iter().find(|address| Some(address.net.addr()) == own);
    let arrives_on = holder.and_then(|address| node.interface(address.link)).unwrap_or_else(|| node.uplink.clone());
    Ok(Some(Packet { arrives_on, source: own, destination: own, ..node.inbound_to_node(Protocol::Udp, port) }))
}

fn wireguard(node: &Surroundings, port: u16) -> Result<Option<Packet>> {
    let endpoints = WireGuard::read_if_present()?.peers.into_values().filter_map(|peer| peer.settings.endpoint);
    let Some(peer) = endpoints.map(|endpoint| endpoint.ip()).find(|&ip| node.family.has(ip)) else { return Ok(None) };
    let way_back = Netlink::open()?.route_to(peer, None)?.and_then(|route| route.target.link());
    let arrives_on = way_back.and_then(|link| node.interface(link)).unwrap_or_else(|| node.uplink.clone());
    Ok(Some(Packet { arrives_on, source: Some(peer), ..node.inbound_to_node(Protocol::Udp, port) }))
}
