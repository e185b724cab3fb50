//! Makes the packets of the openings' probes.

use anyhow::Result;
use ipnet::IpNet;
use nodeweir_link::Netlink;
use nodeweir_model::Family;
use nodeweir_model::firewall::{Interface, Opening, Packet};

use crate::options::Options;
use crate::runtime::firewall::{ProbedOpening, Surroundings};
use crate::sources::Facts;
use crate::sources::facts::RoutedRanges;

pub struct Traffic {
    pub what: &'static str,
    pub packet: Packet,
    /// The rule that would accept it.
    pub opening: Opening,
    /// As in [`Surroundings::pod_range`].
    pub pods: Option<IpNet>,
}

pub fn of(openings: &[ProbedOpening], options: &Options, facts: &Facts, family: Family) -> Result<Vec<Traffic>> {
    let surroundings = surroundings(options, facts, family)?;
    let mut all = Vec::new();
    for opening in openings {
        for probe in &opening.probes {
            if let Some(packet) = (probe.packet)(&surroundings)? {
                all.push(Traffic { what: probe.what, packet, opening: opening.rule, pods: surroundings.pod_range });
            }
        }
    }
    Ok(all)
}

fn surroundings(options: &Options, facts: &Facts, family: Family) -> Result<Surroundings> {
    let mut netlink = Netlink::open()?;
    let links = netlink.links()?;
    let default_route = netlink.routes()?.into_iter().find(|route| route.destination == family.everything());
    let uplink = default_route.and_then(|route| links.iter().find(|link| route.target.link() == Some(link.index)));
    let uplink = uplink.map(|link| Interface { name: link.name.clone(), index: link.index }).unwrap_or_default();

    let (routed, link_to_pods) = match facts.pod_network.get() {
        Some(network) => ((network.routed_ranges)(family)?, Surroundings::any_pod_link()),
        None => (RoutedRanges::default(), uplink.clone()),
    };
    let cluster_ranges = &options.proxy.cluster_ranges;
    let cluster_range = family.ranges(cluster_ranges).pop();
    let of_nodes = routed.remote.iter().map(|&(range, _)| range).chain(routed.own);
    let pod_range = cluster_range.or_else(|| of_nodes.reduce(common_supernet));
    Ok(Surroundings {
        family,
        links,
        uplink,
        link_to_pods,
        pod: routed.own.or(cluster_range).and_then(Surroundings::any_pod_in),
        pod_range,
        has_pods: pod_range.is_some() || family == Family::V4 && cluster_ranges.is_empty(),
    })
}

fn common_supernet(a: IpNet, b: IpNet) -> IpNet {
    std::iter::successors(Some(a), IpNet::supernet).find(|wider| wider.contains(&b)).unwrap_or(a)
}
