//! The routing that a device needs in its pod, beyond the routes that it names.

use ipnet::IpNet;

use super::claim::Attachment;
use super::parameters::{MAIN_TABLE, RouteEntry, RuleEntry};
use crate::Family;

/// A route of the device would take traffic from the pod's primary interface. So the primary's default route is saved,
/// and copied into `table` for each of `ranges`.
#[derive(Debug, PartialEq, Eq)]
pub struct PrimaryRoutes {
    pub family: Family,
    pub table: u32,
    /// Empty for a default route that covers none of the cluster's ranges.
    pub ranges: Vec<IpNet>,
}

/// A routing rule, for one family.
#[derive(Debug, PartialEq, Eq)]
pub struct PodRule {
    pub priority: u32,
    pub source: IpNet,
    pub destination: IpNet,
    pub table: u32,
}

/// What keeps the cluster's ranges on the pod's primary interface.
pub fn primary_routes(attachment: &Attachment, cluster_ranges: &[IpNet]) -> Vec<PrimaryRoutes> {
    let mut routes = attachment.all_routes();
    // A table that only some sources look in takes nothing from the primary interface.
    routes.retain(|route| serves_all_sources(route.table(), &attachment.rules));
    let subnet_route = |destination| RouteEntry::new(destination, None);
    let subnets = attachment.all_addresses().into_iter().map(subnet_route);

    let mut needed = Vec::new();
    for route in routes.iter().copied().chain(subnets) {
        let ranges = covered_ranges(&route, &routes, cluster_ranges);
        let is_default = route.destination.prefix_len() == 0;
        if is_default || !ranges.is_empty() {
            needed.push(PrimaryRoutes { family: Family::of(route.destination.addr()), table: route.table(), ranges });
        }
    }
    needed
}

fn serves_all_sources(table: u32, rules: &[RuleEntry]) -> bool {
    let is_for_all = |rule: &RuleEntry| rule.source.is_none_or(|source| source.prefix_len() == 0);
    table == MAIN_TABLE || rules.iter().any(|rule| rule.table == table && is_for_all(rule))
}

/// The ranges that `route` would take. A range that is itself the destination of one of the claim's routes is left to
/// that route.
fn covered_ranges(route: &RouteEntry, all: &[RouteEntry], cluster_ranges: &[IpNet]) -> Vec<IpNet> {
    let is_named = |range: &IpNet| all.iter().chain([route]).any(|it| it.destination.trunc() == *range);
    cluster_ranges.iter().filter(|range| route.destination.contains(*range) && !is_named(range)).copied().collect()
}

/// A rule that names no address is for the families that its table has routes of.
pub fn pod_rules(attachment: &Attachment) -> Vec<PodRule> {
    let routes = attachment.all_routes();
    let mut rules = Vec::new();
    for rule in &attachment.rules {
        for family in Family::ALL {
            let applies = match rule.family() {
                Some(own) => own == family,
                None => routes.iter().any(|it| it.table() == rule.table && family.has(it.destination.addr())),
            };
            if applies {
                rules.push(PodRule {
                    priority: rule.priority(),
                    source: rule.source.unwrap_or(family.everything()),
                    destination: rule.destination.unwrap_or(family.everything()),
                    table: rule.table,
                });
            }
        }
    }
    rules
}
