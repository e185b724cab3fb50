//! The egress addresses' tunnel, routes and routing rules. The table's marks choose among them.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::RouteNetlinkMessage::{DelRule, NewRule};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleFlags, RuleMessage};
use nodeweir_model::Family;
use nodeweir_model::egress::{Plan, Way, tunnel};
use nodeweir_model::pod_network::tunnel as pod_tunnel;

use crate::error::optional;
use crate::netlink::address_family;
use crate::packet_path::{self, egress_mark};
use crate::route::EGRESS_PROTOCOL;
use crate::rule::{is_egress_rule, is_like};
use crate::{Address, Error, Link, Mac, Neighbour, Netlink, Route, Target, Vxlan, sysctl};

/// The mark's number is added to it.
const FIRST_TABLE: u32 = 28672;

/// The priorities of the rules, in their order.
mod priority {
    pub const OTHERS: u32 = 112;
    pub const OWN_PODS: u32 = 113;
    pub const LOOKUP: u32 = 114;
    pub const PASS: u32 = 115;
    pub const DROP: u32 = 116;
    pub const END: u32 = 117;
}

/// What the kernel has, or should have, beside the link itself.
#[derive(Default)]
pub struct Paths {
    /// The index of the tunnel, which has the neighbours.
    tunnel: Option<u32>,
    neighbours: BTreeSet<Neighbour>,
    routes: BTreeSet<Route>,
    rules: Vec<RuleMessage>,
}

impl Paths {
    /// Without the tunnel's index, what would take the tunnel is dropped.
    pub fn of(plan: &Plan, tunnel: Option<u32>) -> Self {
        let mut this = Self { tunnel, ..Self::default() };
        for family in packet_path::families() {
            this.add_fixed_rules(plan, family);
        }
        for (&address, lane) in &plan.lanes {
            let family = Family::of(address);
            let mark = egress_mark::of_lane(lane.number);
            match &lane.way {
                Way::Nowhere => {}
                &Way::Tunnel(end) => {
                    let mac = tunnel::request_mac(end, address);
                    this.add_tunnel_route(mark, family.everything(), tunnel::next_hop(address), mac, end);
                }
                Way::Here(exit) if exit.routes.is_empty() => this.rules.push(pass(family, mark)),
                Way::Here(exit) => {
                    for route in &exit.routes {
                        let link = route.link;
                        let target =
                            route.gateway.map_or(Target::Link(link), |address| Target::Gateway { address, link });
                        this.add_route(mark, Route::new(route.destination, target));
                    }
                }
            }
        }
        for (&end, ranges) in plan.clients.iter() {
            let mac = pod_tunnel::mac(end);
            for &range in ranges.iter().filter(|range| packet_path::has_family(Family::of(range.addr()))) {
                this.add_tunnel_route(egress_mark::ANSWER, range, pod_tunnel::gateway(range, end), mac, end);
            }
        }
        this
    }

    fn add_fixed_rules(&mut self, plan: &Plan, family: Family) {
        use RuleAttribute::{Destination, FwMark, FwMask, Goto};
        let of_any_lane = || vec![FwMark(egress_mark::KIND), FwMask(egress_mark::KIND_FIELD)];
        // All other packets skip the lanes' rules.
        let mut others = rule(family, priority::OTHERS, RuleAction::Goto, of_any_lane());
        others.attributes.push(Goto(priority::END));
        others.header.flags = RuleFlags::Invert;
        self.rules.extend([
            rule(family, priority::END, RuleAction::Nop, Vec::new()),
            rule(family, priority::DROP, RuleAction::Blackhole, of_any_lane()),
            pass(family, egress_mark::ANSWER),
            others,
        ]);
        // With `src_valid_mark`, which VPNs set, reverse-path filtering looks a pod up with its packet's mark.
        for range in family.ranges(&plan.own_ranges) {
            let attributes = vec![Destination(range.network()), Goto(priority::END)];
            let mut own_pods = rule(family, priority::OWN_PODS, RuleAction::Goto, attributes);
            own_pods.header.dst_len = range.prefix_len();
            self.rules.push(own_pods);
        }
    }

    fn add_tunnel_route(&mut self, mark: u32, range: IpNet, next_hop: IpAddr, mac: Mac, end: IpAddr) {
        let Some(link) = self.tunnel else { return };
        self.neighbours.extend([Neighbour::Gateway { ip: next_hop, mac }, Neighbour::Remote { ip: end, mac }]);
        self.add_route(mark, Route::new(range, Target::Gateway { address: next_hop, link }));
    }

    fn add_route(&mut self, mark: u32, route: Route) {
        use RuleAttribute::{FwMark, FwMask, Table};
        let table = FIRST_TABLE + (mark & !egress_mark::KIND);
        let attributes = vec![FwMark(mark), FwMask(egress_mark::FIELD), Table(table)];
        let lookup = rule(Family::of(route.destination.addr()), priority::LOOKUP, RuleAction::ToTable, attributes);
        if !self.rules.contains(&lookup) {
            self.rules.push(lookup);
        }
        self.routes.insert(Route { protocol: EGRESS_PROTOCOL, table, ..route });
    }

    fn has_rule(&self, rule: &RuleMessage) -> bool {
        self.rules.iter().any(|own| is_like(own, rule) || is_like(rule, own))
    }
}

fn rule(family: Family, priority: u32, action: RuleAction, attributes: Vec<RuleAttribute>) -> RuleMessage {
    let mut message = RuleMessage::default();
    message.header.family = address_family(family);
    message.header.action = action;
    message.attributes = attributes;
    message.attributes.extend([RuleAttribute::Priority(priority), RuleAttribute::Protocol(EGRESS_PROTOCOL.into())]);
    message
}

/// Packets with this mark go on to the node's own routes.
fn pass(family: Family, mark: u32) -> RuleMessage {
    use RuleAttribute::{FwMark, FwMask, Goto};
    rule(family, priority::PASS, RuleAction::Goto, vec![FwMark(mark), FwMask(egress_mark::FIELD), Goto(priority::END)])
}

/// The agent deletes such a rule only together with all others.
pub(crate) fn is_fixed_egress_rule(rule: &RuleMessage) -> bool {
    is_egress_rule(rule) && rule.attributes.contains(&RuleAttribute::Priority(priority::DROP))
}

fn vxlan(plan: &Plan) -> Vxlan {
    Vxlan { id: tunnel::NETWORK_ID, port: plan.port, local: Some(plan.end) }
}

impl Netlink {
    /// The link, if it has the plan's settings.
    pub fn fitting_egress_tunnel(&mut self, plan: &Plan) -> Result<Option<Link>, Error> {
        let fits = |link: &Link| link.vxlan == Some(vxlan(plan)) && link.mac == pod_tunnel::mac(plan.end);
        Ok(self.link(tunnel::LINK)?.filter(fits))
    }

    /// Makes the link if need be, and leaves a new one down.
    pub fn make_egress_tunnel(&mut self, plan: &Plan) -> Result<Link, Error> {
        if let Some(link) = self.fitting_egress_tunnel(plan)? {
            return Ok(link);
        }
        self.delete_link(tunnel::LINK)?;
        self.create_vxlan(tunnel::LINK, pod_tunnel::mac(plan.end), vxlan(plan))
    }

    pub fn start_egress_tunnel(&mut self, link: &Link, plan: &Plan) -> Result<(), Error> {
        if link.mtu != plan.mtu {
            self.set_mtu(tunnel::LINK, plan.mtu)?;
        }
        if packet_path::has_family(Family::V6) {
            sysctl::enable_ipv6(tunnel::LINK)?;
        }
        // Any source may come in here. Loose filtering needs some route to it, so it is only the second choice.
        let filter = if sysctl::get("net/ipv4/conf/all/rp_filter")? == 0 { 0 } else { 2 };
        sysctl::set(&format!("net/ipv4/conf/{}/rp_filter", tunnel::LINK), filter)?;
        if !link.up {
            self.set_up(tunnel::LINK)?;
        }
        let end = Address { link: link.index, net: plan.end.into() };
        if self.addresses()?.contains(&end) { Ok(()) } else { self.add_address(end) }
    }

    pub fn egress_paths(&mut self) -> Result<Paths, Error> {
        let tunnel = self.link(tunnel::LINK)?.map(|link| link.index);
        let neighbours = tunnel.map(|link| self.neighbours(link)).transpose()?;
        let routes = self.routes_of_all_tables()?.map(|whole| whole.route);
        Ok(Paths {
            tunnel,
            neighbours: neighbours.into_iter().flatten().collect(),
            routes: routes.filter(|route| route.protocol == EGRESS_PROTOCOL).collect(),
            rules: self.all_rules()?.into_iter().filter(is_egress_rule).collect(),
        })
    }

    /// Call it before the table gives a mark a new meaning, or its packets would take the old one's route.
    pub fn close_egress_paths(&mut self, present: &Paths, wanted: &Paths) -> Result<(), Error> {
        present.routes.difference(&wanted.routes).try_for_each(|&stale| self.delete_whole_route(stale))?;
        for stale in present.rules.iter().filter(|rule| !wanted.has_rule(rule)) {
            optional(self.ask("delete a routing rule for egress addresses", DelRule(stale.clone()), 0))?;
        }
        Ok(())
    }

    pub fn open_egress_paths(&mut self, present: &Paths, wanted: &Paths) -> Result<(), Error> {
        if let Some(link) = wanted.tunnel {
            self.write_egress_neighbours(link, present, wanted)?;
        }
        wanted.routes.difference(&present.routes).try_for_each(|&new| self.replace_route(new))?;
        for new in wanted.rules.iter().filter(|rule| !present.has_rule(rule)) {
            self.ask("add a routing rule for egress addresses", NewRule(new.clone()), NLM_F_CREATE | NLM_F_EXCL)?;
        }
        Ok(())
    }

    fn write_egress_neighbours(&mut self, link: u32, present: &Paths, wanted: &Paths) -> Result<(), Error> {
        // The tunnel's entries come last in their order, and must be there before a neighbour leads to them.
        for &new in wanted.neighbours.iter().rev().filter(|it| !present.neighbours.contains(it)) {
            self.set_neighbour(link, new)?;
        }
        let next_hop = |it: &Neighbour| if let Neighbour::Gateway { ip, .. } = *it { Some(ip) } else { None };
        let next_hops: BTreeSet<IpAddr> = wanted.neighbours.iter().filter_map(next_hop).collect();
        for &stale in present.neighbours.difference(&wanted.neighbours) {
            if next_hop(&stale).is_none_or(|ip| !next_hops.contains(&ip)) {
                self.delete_neighbour(link, stale)?;
            }
        }
        Ok(())
    }

    /// Returns the names of what it has removed.
    pub fn remove_egress_paths(&mut self) -> Result<Vec<String>, Error> {
        let present = self.egress_paths()?;
        let link = self.link(tunnel::LINK)?.map(|link| format!("link {}", link.name));
        self.close_egress_paths(&present, &Paths::default())?;
        self.delete_link(tunnel::LINK)?;
        if packet_path::has_family(Family::V6) {
            self.shun_sources(&BTreeSet::new())?;
        }
        Ok(link
            .into_iter()
            .chain((!present.rules.is_empty()).then(|| "routing rules for egress addresses".into()))
            .collect())
    }
}
