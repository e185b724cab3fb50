//! Tells whether a change of one Node leaves this node's [on-link prefixes](Uplinks::on_link_prefixes) as they are.

use std::net::IpAddr;

use ipnet::IpNet;

use super::counts::Counts;
use super::uplinks::{NodeRoute, NodeRoutes, Uplinks};

pub(super) struct OnLink {
    /// The node's subnets, and the route of each address that is on-link.
    routes: Counts<IpNet>,
    /// Those routes, merged.
    prefixes: Vec<IpNet>,
    /// Some address in `prefixes` lies behind a gateway.
    has_holes: bool,
}

impl OnLink {
    pub fn new(uplinks: &Uplinks) -> Self {
        let routes: Counts<IpNet> = Counts::of(near(&uplinks.routes).chain(uplinks.subnets.iter().copied()));
        let prefixes: Vec<IpNet> = IpNet::aggregate(&routes.all().keys().copied().collect());
        Self { has_holes: prefixes != uplinks.on_link_prefixes(), routes, prefixes }
    }

    /// `old` and `new` are the routes to one Node.
    pub fn stays(&self, old: &NodeRoutes, new: &NodeRoutes) -> bool {
        let is_harmless = |(address, route): (&IpAddr, &NodeRoute)| {
            if route.is_on_link() {
                !self.has_holes
                    && self.routes.get(&route.destination) > near(old).filter(|&it| it == route.destination).count()
            } else {
                !self.prefixes.iter().any(|prefix| prefix.contains(address))
            }
        };
        old == new || old.iter().chain(new).all(is_harmless)
    }

    /// Only for a change under which the prefixes [stay](Self::stays).
    pub fn replace(&mut self, old: &NodeRoutes, new: &NodeRoutes) {
        self.routes.remove(near(old));
        self.routes.add(near(new));
    }
}

fn near(routes: &NodeRoutes) -> impl Iterator<Item = IpNet> {
    routes.values().filter(|route| route.is_on_link()).map(|route| route.destination)
}
