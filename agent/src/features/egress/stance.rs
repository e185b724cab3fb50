//! Whether this node is an address's gateway, or wants to be.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nodeweir_model::egress::{EgressAddress, Exit, Title};
use nodeweir_model::floating::{LinkRoute, Topology, Willingness};
use nodeweir_model::{Family, PerFamily};

use super::cluster::Cluster;
use crate::sources::api::Node;
use crate::sources::facts::Stance;

const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";
/// A node whose writes fail for this long leaves its addresses to others.
const FAILURE_TIME: Duration = Duration::from_secs(5);

/// What this node knows of itself.
#[derive(Default)]
pub struct OwnNode {
    pub name: String,
    pub object: Node,
    pub topology: Topology,
    /// The floating addresses that it answers for. `None` until the elections have resumed.
    pub answered: Option<Arc<BTreeSet<IpAddr>>>,
    pub reaches_router: PerFamily<bool>,
    /// Since when the kernel has refused our writes.
    pub failing_since: Option<Instant>,
}

/// Whether the node is the gateway now.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Incumbency {
    None,
    /// It is, and this agent has only just started, so its BGP sessions may still be missing.
    Resumed,
    Settled,
}

impl OwnNode {
    fn willingness(&self) -> Willingness {
        let Node { leaving, is_cordoned, is_shutting_down, labels, .. } = &self.object;
        if *leaving || *is_cordoned || *is_shutting_down {
            Willingness::Leaving
        } else if labels.pairs().any(|(key, _)| key == CONTROL_PLANE) {
            Willingness::Fallback
        } else {
            Willingness::Preferred
        }
    }

    /// Why this node, which the text calls "it", cannot be the gateway.
    fn hindrance(&self, object: &EgressAddress) -> Option<&'static str> {
        if !object.nodes.matches(&self.object.labels) {
            return Some("the EgressAddress's nodeSelector does not select it");
        }
        self.failing_since.filter(|since| since.elapsed() > FAILURE_TIME).map(|_| "it cannot write a gateway's rules")
    }

    pub fn has(&self, address: IpAddr) -> bool {
        self.topology.own_addresses.contains(&address)
    }

    /// The address is on a link of this node or of another.
    fn is_fixed(&self, address: IpAddr, object: &EgressAddress, cluster: &Cluster) -> bool {
        let record = object.status.records[Family::of(address)].as_ref().filter(|it| it.address == address);
        let is_elsewhere = record.is_some_and(|it| it.is_fixed && cluster.end_of(&it.gateway).is_some());
        self.has(address) || is_elsewhere || cluster.inside.nodes.contains(&address)
    }

    /// `None` if the address has no election on its link.
    pub fn in_election(&self, address: IpAddr, object: &EgressAddress, cluster: &Cluster) -> Option<Stance> {
        let stance = self.hindrance(object).map_or(Stance::Stands(self.willingness()), Stance::Abstains);
        (object.floats && !self.is_fixed(address, object, cluster)).then_some(stance)
    }

    pub fn title(&self, address: IpAddr, object: &EgressAddress, cluster: &Cluster, incumbency: Incumbency) -> Title {
        let is_incumbent = incumbency != Incumbency::None;
        let given_if = |holds| if holds { Title::Given } else { Title::None };
        if self.hindrance(object).is_some() {
            Title::None
        } else if self.is_fixed(address, object, cluster) {
            given_if(self.has(address))
        } else if object.floats {
            given_if(self.answered.as_ref().map_or(is_incumbent, |answered| answered.contains(&address)))
        } else if !object.uses_bgp {
            Title::None
        } else if self.reaches_router[Family::of(address)] || incumbency == Incumbency::Resumed {
            Title::Candidate(self.willingness())
        } else if is_incumbent {
            Title::Unfit
        } else {
            Title::None
        }
    }

    /// A router may drop a source that does not belong on its link, so packets leave by the address's own link.
    pub fn exit(&self, address: IpAddr) -> Exit {
        let family = Family::of(address);
        let main = || self.topology.main_routes.iter().filter(|route| family.has(route.destination.addr()));
        let is_default = |route: &&LinkRoute| route.destination.prefix_len() == 0;
        let of_link = |link: u32| {
            let router = self.topology.router(link, family)?;
            let default = LinkRoute { destination: family.everything(), gateway: Some(router), link };
            let narrower = main().filter(|route| route.link == link && !is_default(route)).copied();
            (main().find(is_default).map(|route| route.link) != Some(link)).then(|| narrower.chain([default]).collect())
        };
        let routes = self.topology.place(address).and_then(|(link, _)| of_link(link.index));
        Exit { is_own: self.has(address), routes: routes.unwrap_or_default() }
    }
}
