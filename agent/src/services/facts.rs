//! All that is known of the cluster and the node, and what follows from it for the tables.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use k8s_openapi::jiff::Timestamp;
use nodeweir_kernel::services::{Pods, Settings};
use nodeweir_model::Family;
use nodeweir_model::services::{LocalNode, Name, Planner};

use super::Event;
use crate::api::{Node, TimedSlice, Update};
use crate::options::{DetectPods, Options};

#[derive(Default)]
pub struct Facts {
    pub planner: Planner,
    node: Node,
    service_ranges: BTreeMap<Name, Vec<IpNet>>,
    /// The addresses on the node's links, or `None` when they must be read again.
    pub addresses: Option<Vec<IpAddr>>,
    pub api_server: Vec<SocketAddr>,
    /// When the changes happened that are not in the kernel yet.
    pub triggers: Vec<(Family, Timestamp)>,
    /// Another program has changed a table.
    pub disturbed: bool,
    services_listed: bool,
    slices_listed: bool,
    node_listed: bool,
}

impl Facts {
    pub(super) fn learn(&mut self, event: Event) {
        match event {
            Event::Service(Update::Set(name, service)) => self.planner.set_service(name, service),
            Event::Slice(Update::Set(name, None)) => drop(self.planner.set_slice(name, None)),
            Event::Slice(Update::Set(name, Some(TimedSlice { slice, triggered }))) => {
                let family = slice.family;
                if self.planner.set_slice(name, Some(slice)) && self.is_complete() {
                    self.triggers.extend(triggered.map(|time| (family, time)));
                }
            }
            Event::Ranges(Update::Set(name, Some(ranges))) => drop(self.service_ranges.insert(name, ranges)),
            Event::Ranges(Update::Set(name, None)) => drop(self.service_ranges.remove(&name)),
            Event::Node(Update::Set(_, Some(node))) => self.node = node,
            // A deleted Node may still have pods, which keep its last settings. Not every cluster lists ranges.
            Event::Node(Update::Set(_, None)) | Event::Ranges(Update::Listed) => {}
            Event::Service(Update::Listed) => self.services_listed = true,
            Event::Slice(Update::Listed) => self.slices_listed = true,
            Event::Node(Update::Listed) => self.node_listed = true,
            Event::Addresses => self.addresses = None,
            Event::Interference => self.disturbed = true,
        }
    }

    /// Until then, writing would remove rules that an earlier run left and traffic needs.
    pub fn is_complete(&self) -> bool {
        self.services_listed && self.slices_listed && self.node_listed
    }

    pub fn service_ranges(&self, family: Family) -> Vec<IpNet> {
        IpNet::aggregate(&self.service_ranges.values().flat_map(|ranges| family.ranges(ranges)).collect())
    }

    pub fn settings(&self, options: &Options, family: Family) -> Settings {
        let first = |ranges| family.ranges(ranges).pop().map(Pods::Range);
        Settings {
            masquerade_all: options.masquerade_all,
            masquerade_mark: options.masquerade_mark,
            pods: match &options.detect_pods {
                DetectPods::ClusterRanges => first(&options.configuration.cluster_cidr.0),
                DetectPods::NodeRanges => first(&self.node.peer.pod_ranges),
                DetectPods::Link(name) => Some(Pods::Link(name.clone())),
            },
            node_port_ranges: options.node_port_addresses.ranges(family, &self.primary(options)),
        }
    }

    pub fn local_node(&self, options: &Options) -> LocalNode {
        let addresses = self.primary(options);
        let ranges = Family::ALL.map(|family| options.node_port_addresses.ranges(family, &addresses)).concat();
        let answers = |ip: &&IpAddr| ranges.iter().any(|range| range.contains(*ip));
        let node_port_addresses = self.addresses.iter().flatten().filter(answers).copied().collect();
        let health = options.health_address.iter().flat_map(|it| addresses.iter().map(|&ip| (ip, it.port()).into()));
        let lifelines = self.api_server.iter().copied().chain(health).collect();
        LocalNode { zone: self.node.zone.clone(), addresses, node_port_addresses, lifelines }
    }

    fn primary(&self, options: &Options) -> Vec<IpAddr> {
        let of = |family: Family| options.node_address.filter(|&ip| family.has(ip)).or(self.node.peer.address(family));
        Family::ALL.into_iter().filter_map(of).collect()
    }
}
