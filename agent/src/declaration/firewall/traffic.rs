//! A typical packet of each kind that the enabled features need a firewall to pass.

use std::net::{IpAddr, Ipv6Addr};

use anyhow::Result;
use ipnet::IpNet;
use nodeweir_link::wireguard::WireGuard;
use nodeweir_link::{Link, Netlink, pod_network};
use nodeweir_model::firewall::{Hook, Interface, Opening, Packet};
use nodeweir_model::pod_network::{Encryption, tunnel};
use nodeweir_model::{Family, POD_LINK_PREFIX, Protocol};

use crate::options::Options;

pub struct Traffic {
    pub what: &'static str,
    pub packet: Packet,
    /// The rule that would accept it.
    pub opening: Opening,
    /// The cluster's pod range, or else the smallest range that holds those of the Nodes.
    pub pods: Option<IpNet>,
}

pub fn of(options: &Options, family: Family) -> Result<Vec<Traffic>> {
    let flags = &options.flags;
    let mut netlink = Netlink::open()?;
    let links = netlink.links()?;
    let addresses = netlink.addresses()?;
    let link = |index: Option<u32>| links.iter().find(|link| Some(link.index) == index);
    let interface = |link: &Link| Interface { name: link.name.clone(), index: link.index };
    let default_route = netlink.routes()?.into_iter().find(|route| route.destination == family.everything());
    let uplink = link(default_route.and_then(|route| route.target.link())).map(interface).unwrap_or_default();
    let routes: Vec<_> =
        pod_network::our_routes(&mut netlink)?.filter(|it| family.has(it.destination.addr())).collect();
    let (remote, own): (Vec<_>, Vec<_>) = routes.iter().partition(|route| route.target.link().is_some());
    let cluster_range = family.ranges(&options.proxy.cluster_ranges).pop();
    let pods = cluster_range.or_else(|| routes.iter().map(|route| route.destination).reduce(common_supernet));
    let inside = |range: IpNet| range.hosts().nth(2);

    let pod = own.first().map(|route: &&nodeweir_link::Route| route.destination).or(cluster_range).and_then(inside);
    let pod_link = Interface { name: format!("{POD_LINK_PREFIX}0123456789ab"), index: 0 };
    // These addresses are reserved for examples, so no rule names them.
    let outside: IpAddr = match family {
        Family::V4 => [203, 0, 113, 1].into(),
        Family::V6 => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1).into(),
    };
    let inward = Packet {
        hook: Hook::Forward,
        family,
        arrives_on: uplink.clone(),
        leaves_on: if flags.pod_network { pod_link.clone() } else { uplink.clone() },
        source: Some(outside),
        destination: pod,
        protocol: Protocol::Tcp,
        port: 443,
        mark: 0,
        is_established: false,
        is_translated: false,
    };
    let outward = Packet {
        arrives_on: inward.leaves_on.clone(),
        leaves_on: uplink,
        source: pod,
        destination: Some(outside),
        ..inward.clone()
    };
    let local =
        Packet { hook: Hook::Input, leaves_on: Interface::default(), protocol: Protocol::Udp, ..inward.clone() };

    let mut all = Vec::new();
    let mut add = |what, opening, packet| all.push(Traffic { what, packet, opening, pods });
    let has_pods = pods.is_some() || family == Family::V4 && options.proxy.cluster_ranges.is_empty();
    if flags.services && has_pods {
        let mark = options.proxy.masquerade_mark;
        add("NodePorts", Opening::Marked(mark), Packet { mark, is_translated: true, ..inward.clone() });
        let reply = Packet { is_established: true, is_translated: true, ..outward.clone() };
        add("Services' answers", Opening::Established, reply);
    }
    if flags.pod_network && has_pods {
        add("pods' connections", Opening::FromPods, outward);
        add("answers to pods", Opening::ToPods, Packet { is_established: true, ..inward.clone() });
    }
    if let Some(route) = remote.first().filter(|_| flags.pod_network) {
        let arrives_on = link(route.target.link()).map(interface).unwrap_or_default();
        add("other nodes' pods", Opening::ToPods, Packet { arrives_on, source: inside(route.destination), ..inward });
    }
    if let Some(tunnel) = links.iter().find(|link| flags.pod_network && link.name == tunnel::name(family)) {
        let vxlan = tunnel.vxlan.unwrap_or_default();
        // The node's own address stands for another Node's, which is likely in the same ranges.
        let holder = addresses.iter().find(|address| Some(address.net.addr()) == vxlan.local);
        let arrives_on = link(holder.map(|address| address.link)).map_or(local.arrives_on.clone(), interface);
        let packet =
            Packet { arrives_on, source: vxlan.local, destination: vxlan.local, port: vxlan.port, ..local.clone() };
        add("the tunnel", Opening::Port(Protocol::Udp, vxlan.port), packet);
    }
    if let Encryption::WireGuard { port } = flags.encryption()
        && let Some(peer) = wireguard_peer(family)?
    {
        let way_back = netlink.route_to(peer, None)?.and_then(|route| route.target.link());
        let arrives_on = link(way_back).map_or(local.arrives_on.clone(), interface);
        let packet = Packet { arrives_on, source: Some(peer), destination: None, port, ..local.clone() };
        add("WireGuard", Opening::Port(Protocol::Udp, port), packet);
    }
    if let Some(&cache) = flags.dns.caches.iter().find(|&&ip| family.has(ip)) {
        let mark = flags.dns.mark();
        let destination = Some(cache);
        let query =
            Packet { arrives_on: pod_link, source: pod, destination, port: 53, mark, is_translated: true, ..local };
        add("queries to the DNS cache", Opening::Marked(mark), query);
    }
    Ok(all)
}

fn wireguard_peer(family: Family) -> Result<Option<IpAddr>> {
    let peers = WireGuard::read_if_present()?.peers.into_values();
    Ok(peers.filter_map(|peer| peer.settings.endpoint).map(|it| it.ip()).find(|&ip| family.has(ip)))
}

fn common_supernet(a: IpNet, b: IpNet) -> IpNet {
    std::iter::successors(Some(a), IpNet::supernet).find(|wider| wider.contains(&b)).unwrap_or(a)
}
