//! Follows the change of one Node at a cost that does not depend on the number of Nodes.
//!
//! If a Node's ranges, addresses and key conflict with nobody's, its part of the plan is the same as in a cluster of
//! only that Node and this one. So the planner runs on that small cluster, before and after the change. Whatever could
//! reach beyond that part needs a full plan.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;

use super::counts::Counts;
use super::inputs::{NetworkSettings, NodeState};
use super::network::{Hop, Network, Step, Tunnel, diff};
use super::on_link::OnLink;
use super::part::{self, replace_entries};
use super::peers::Peer;
use super::planner::{Plan, plan};
use super::prefixes::{inside, prefixes};
use super::table::TableChange;
use super::uplinks::{NodeRoutes, Uplinks};
use super::wireguard::{Device, PublicKey};
use crate::{Family, PerFamily};

/// What a plan was made from.
pub struct Basis {
    settings: NetworkSettings,
    own: Peer,
    gateways: Vec<IpAddr>,
    uplinks: Uplinks,
    nodes: BTreeMap<String, Peer>,
    /// The pod ranges and addresses of all Nodes.
    claims: Counts<IpNet>,
    keys: Counts<PublicKey>,
    on_link: OnLink,
}

/// What the change of one Node asks of this one, in the order of the fields.
pub struct NodeUpdate {
    /// As in [`Plan`].
    pub switching: Vec<IpNet>,
    pub tables: PerFamily<Option<TableChange>>,
    pub steps: Vec<Step>,
    name: String,
    old: Version,
    new: Version,
}

/// The Node before or after its change.
struct Version {
    peer: Option<Peer>,
    routes: NodeRoutes,
    /// The plan for a cluster of only that Node and this one.
    alone: Plan,
    part: Network,
}

impl Basis {
    /// `own` and `gateways` are as in [`NodeState`].
    pub fn new(
        settings: NetworkSettings,
        own: Peer,
        gateways: Vec<IpAddr>,
        uplinks: Uplinks,
        nodes: BTreeMap<String, Peer>,
    ) -> Self {
        let private = uplinks.behind_nat.iter().filter_map(|&(_, private)| private).map(IpNet::from);
        Self {
            claims: Counts::of(nodes.values().flat_map(claims).chain(private)),
            keys: Counts::of(nodes.values().filter_map(key)),
            on_link: OnLink::new(&uplinks),
            settings,
            own,
            gateways,
            uplinks,
            nodes,
        }
    }

    /// `None` if the change needs a full plan. The node must be as `whole` wants it. `routes` lead to `new`'s addresses.
    pub fn prepare(&self, whole: &Plan, name: &str, new: Option<Peer>, routes: NodeRoutes) -> Option<NodeUpdate> {
        let old: Option<&Peer> = self.nodes.get(name);
        let route = |ip: &IpAddr| Some((*ip, self.uplinks.routes.get(ip)?.clone()));
        let old_routes: NodeRoutes = old.iter().flat_map(|peer| &peer.addresses).filter_map(route).collect();
        if name == self.settings.node_name
            || !self.uplinks.flannel.is_empty()
            || !self.on_link.stays(&old_routes, &routes)
            || !self.has_own_key(old, new.as_ref())
        {
            return None;
        }
        let destinations: Vec<IpNet> = self.unshared_claims(&whole.network, old, new.as_ref())?;

        let found: Network = part::routes_to(&whole.network, &destinations);
        let wireguard = whole.network.wireguard.as_ref().map(|it| Device { port: it.port, ..Device::default() });
        let present = Network { wireguard, ..found.clone() };
        let version = |peer: Option<Peer>, routes: NodeRoutes| {
            let alone: Plan = self.plan_alone(name, peer.as_ref(), &routes, &present);
            Version { part: part::of(&alone.network, &destinations, &whole.network), peer, routes, alone }
        };
        let old: Version = version(old.cloned(), old_routes);
        let new: Version = version(new, routes);
        // A pair's path depends on the one that it has, so `whole` may be one sync short of what it will be.
        let is_settled: bool =
            part::routes_to(&old.part, &destinations) == found && old.alone.pairs.get(name) == whole.pairs.get(name);
        let has_problems: bool = !old.alone.problems.is_empty() || !new.alone.problems.is_empty();
        let is_narrower = new.alone.narrow_path.is_some_and(|room| whole.narrow_path.is_none_or(|known| room < known));
        if !is_settled || has_problems || is_narrower || !keeps_links(&whole.network, &old.alone, &new.alone) {
            return None;
        }

        let table = |family: Family| {
            let inputs = |version: &Version| version.alone.table_inputs[family].clone();
            Some(TableChange { old: inputs(&old)?, new: inputs(&new)? })
        };
        Some(NodeUpdate {
            switching: new.alone.switching.clone(),
            tables: PerFamily::from_fn(table),
            steps: diff(&old.part, &new.part),
            name: name.into(),
            old,
            new,
        })
    }

    /// Makes `whole` what a full plan would be after the update.
    pub fn apply(&mut self, whole: &mut Plan, update: NodeUpdate) {
        let NodeUpdate { switching, tables, name, old, new, .. } = update;
        part::replace(&mut whole.network, &old.part, &new.part);
        replace_entries(&mut whole.pairs, &old.alone.pairs, &new.alone.pairs);
        replace_entries(&mut whole.encrypted.ranges, &old.alone.encrypted.ranges, &new.alone.encrypted.ranges);
        replace_entries(&mut whole.encrypted.addresses, &old.alone.encrypted.addresses, &new.alone.encrypted.addresses);
        for family in Family::ALL {
            if let (Some(inputs), Some(change)) = (&mut whole.table_inputs[family], &tables[family]) {
                inputs.apply(change);
            }
        }
        whole.switching = switching;

        replace_entries(&mut self.uplinks.routes, &old.routes, &new.routes);
        self.on_link.replace(&old.routes, &new.routes);
        self.claims.remove(old.peer.iter().flat_map(claims));
        self.claims.add(new.peer.iter().flat_map(claims));
        self.keys.remove(old.peer.iter().filter_map(key));
        self.keys.add(new.peer.iter().filter_map(key));
        match new.peer {
            Some(peer) => self.nodes.insert(name, peer),
            None => self.nodes.remove(&name),
        };
    }

    fn plan_alone(&self, name: &str, peer: Option<&Peer>, routes: &NodeRoutes, present: &Network) -> Plan {
        let own = self.nodes.get_key_value(&self.settings.node_name).map(|(name, own)| (name.clone(), own.clone()));
        let nodes: BTreeMap<String, Peer> = own.into_iter().chain(peer.map(|it| (name.into(), it.clone()))).collect();
        let uplinks = Uplinks {
            mtu: self.uplinks.mtu,
            routes: routes.clone(),
            behind_nat: self.uplinks.behind_nat.clone(),
            ..Uplinks::default()
        };
        plan(&self.settings, NodeState { own: &self.own, gateways: &self.gateways, uplinks: &uplinks, present }, &nodes)
    }

    fn has_own_key(&self, old: Option<&Peer>, new: Option<&Peer>) -> bool {
        let old: Option<PublicKey> = old.and_then(key);
        old.into_iter().chain(new.and_then(key)).all(|key| self.keys.get(&key) == usize::from(old == Some(key)))
    }

    /// The ranges and addresses that the Node has before or after. `None` if one bears on another, or on anything else.
    fn unshared_claims(&self, whole: &Network, old: Option<&Peer>, new: Option<&Peer>) -> Option<Vec<IpNet>> {
        let NetworkSettings { cluster_ranges, guarded_ranges, excluded, .. } = &self.settings;
        let of_cluster = || cluster_ranges.iter().chain(guarded_ranges);
        let versions = || old.into_iter().chain(new);
        let ranges: BTreeSet<IpNet> = versions().flat_map(|peer| &peer.pod_ranges).copied().collect();
        let addresses: BTreeSet<IpNet> = versions().flat_map(|peer| &peer.addresses).map(|&ip| ip.into()).collect();
        let all: Vec<IpNet> = ranges.iter().chain(&addresses).copied().collect();

        let is_unshared = |&claim: &IpNet| {
            all.iter().filter(|other| other.contains(&claim)).count() == 1
                && self.claims.get(&claim) == old.into_iter().flat_map(claims).filter(|&it| it == claim).count()
                && prefixes(claim).skip(1).all(|wider| self.claims.get(&wider) == 0)
                && inside(self.claims.all(), claim).next().is_none()
        };
        let covers_nothing = |&range: &IpNet| {
            range == range.trunc()
                && inside(&whole.guards, range).next().is_none()
                && !of_cluster().chain(excluded).any(|it| range.contains(it))
        };
        let bears_on_guard = |&address: &IpNet| {
            prefixes(address).any(|it| whole.guards.contains_key(&it))
                || whole.wireguard.is_some() && of_cluster().any(|it| it.contains(&address))
        };
        let is_apart: bool =
            all.iter().all(is_unshared) && ranges.iter().all(covers_nothing) && !addresses.iter().any(bears_on_guard);
        is_apart.then_some(all)
    }
}

/// Whether the links, their MTUs and the rules stay. The first Node that needs one and the last decide those.
fn keeps_links(whole: &Network, Plan { network: old, .. }: &Plan, Plan { network: new, .. }: &Plan) -> bool {
    let keeps_tunnel = |family: Family| {
        let neighbours = |tunnel: &Option<Tunnel>| tunnel.as_ref().map_or(0, |it| it.neighbours.len());
        match (&old.tunnels[family], &new.tunnels[family]) {
            (_, Some(_)) => whole.tunnels[family].is_some(),
            (Some(old), None) => neighbours(&whole.tunnels[family]) > old.neighbours.len(),
            (None, None) => true,
        }
    };
    let keeps_rule = |source: &IpNet| {
        let mut routes = inside(&whole.node_routes, Family::of(source.addr()).everything());
        routes.any(|address| !old.node_routes.contains_key(&address))
    };
    let has_other_multipath = || {
        let mut routes = whole.routes.iter();
        routes.any(|(range, hop)| matches!(hop, Hop::Multipath(_)) && !old.routes.contains_key(range))
    };
    let mtu = |network: &Network| network.wireguard.as_ref().map(|device| device.mtu);
    Family::ALL.into_iter().all(keeps_tunnel)
        && (old.has_multipath() == new.has_multipath() || has_other_multipath())
        && new.node_route_sources.is_subset(&whole.node_route_sources)
        && old.node_route_sources.difference(&new.node_route_sources).all(keeps_rule)
        && (mtu(whole)..=mtu(old)).contains(&mtu(new))
}

fn claims(peer: &Peer) -> impl Iterator<Item = IpNet> {
    peer.pod_ranges.iter().map(IpNet::trunc).chain(peer.addresses.iter().map(|&ip| ip.into()))
}

fn key(peer: &Peer) -> Option<PublicKey> {
    peer.encryption_state.key()
}
