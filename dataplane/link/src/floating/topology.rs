//! Reads the links on which an address can float, and their routes.

use nodeweir_model::floating::{FloatingLink, LinkRoute, Topology};
use nodeweir_model::{IPV6_LINK_LOCAL, POD_LINK_PREFIX};

use crate::{Error, LOOPBACK, Link, MAIN_TABLE, Netlink, Route, Target};

/// Whether it may lead to clients, when it runs.
pub fn may_lead_outside(link: &Link) -> bool {
    let is_ours = link.name.starts_with(POD_LINK_PREFIX) || link.name.starts_with("nodeweir-");
    link.index != LOOPBACK && !is_ours
}

impl Netlink {
    pub fn floating_topology(&mut self) -> Result<Topology, Error> {
        let mut links = self.links()?;
        links.retain(|link| link.up && link.carrier && may_lead_outside(link));
        let addresses = self.addresses()?;
        let mut topology = Topology::default();
        topology.outside_links.extend(links.iter().map(|link| link.index));
        topology.own_addresses.extend(addresses.iter().map(|address| address.net.addr()));
        for Link { index, name, mac, .. } in links.into_iter().filter(|link| link.is_ethernet) {
            let own = addresses.iter().filter(|it| it.link == index && !IPV6_LINK_LOCAL.contains(&it.net));
            topology.links.push(FloatingLink { index, name, mac, addresses: own.map(|it| it.net).collect() });
        }
        let mut routes = Vec::from_iter(self.routes_of_all_tables()?.flat_map(|whole| whole.ways()));
        routes.sort_by_key(|route| route.table != MAIN_TABLE);
        for route @ Route { destination, target, table, .. } in routes {
            let (gateway, link) = match target {
                Target::Gateway { address, link } => (Some(address), link),
                Target::Link(link) => (None, link),
                _ => continue,
            };
            if route.is_ours() || !topology.outside_links.contains(&link) || IPV6_LINK_LOCAL.contains(&destination) {
                continue;
            }
            if table == MAIN_TABLE {
                topology.main_routes.push(LinkRoute { destination, gateway, link });
            }
            if destination.prefix_len() == 0 {
                topology.default_routes.push(LinkRoute { destination, gateway, link });
            }
        }
        Ok(topology)
    }
}
