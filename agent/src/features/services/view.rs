//! The Service proxy's view of the cluster and the node, and the plans and table settings derived from it.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use k8s_openapi::jiff::Timestamp;
use nodeweir_kernel::services::{Pods, Settings};
use nodeweir_model::Family;
use nodeweir_model::services::{AskedScheduler, LocalNode, Name, Planner, Service, ServiceChanges};

use crate::options::{DetectPods, ProxyOptions};
use crate::runtime::Due;
use crate::sources::api::Node;
use crate::sources::{Facts, SliceChange};

pub struct ClusterView {
    pub options: ProxyOptions,
    detect_pods: DetectPods,
    /// The node's own pods keep their source, whichever address of a Service they dial.
    spares_own_pods: bool,
    pub planner: Planner,
    pub node: Node,
    service_ranges: BTreeMap<Name, Vec<IpNet>>,
    /// Reads the pod ranges of all Nodes.
    pod_ranges: Box<dyn Fn() -> Vec<IpNet> + Send>,
    /// The planner has the current ranges of pods and of ClusterIPs.
    has_told_ranges: bool,
    /// The planner lacks a change of the Nodes' ranges, but one that concerns none of `external_ips`.
    has_withheld_ranges: bool,
    /// Of the Services that have any. Only they are checked against the ranges.
    external_ips: BTreeMap<Name, Vec<IpAddr>>,
    /// The addresses on the node's links, or `None` when they must be read again.
    pub addresses: Option<Vec<IpAddr>>,
    pub api_server: Vec<SocketAddr>,
    /// The trigger times of the changes that are not in the kernel yet, for the programming latency metric.
    pub triggers: Vec<(Family, Timestamp)>,
    pub has_planned: bool,
}

impl ClusterView {
    pub fn new(options: ProxyOptions, facts: &Facts, pod_ranges: impl Fn() -> Vec<IpNet> + Send + 'static) -> Self {
        let has_pod_network = facts.pod_network.is_published();
        let by_default = if has_pod_network { DetectPods::NodeRanges } else { DetectPods::ClusterRanges };
        Self {
            detect_pods: options.detect_pods.clone().unwrap_or(by_default),
            spares_own_pods: has_pod_network && facts.pod_isolation.is_published() && !options.masquerade_all,
            options,
            planner: Planner::default(),
            node: Node::default(),
            service_ranges: BTreeMap::new(),
            pod_ranges: Box::new(pod_ranges),
            has_told_ranges: false,
            has_withheld_ranges: false,
            external_ips: BTreeMap::new(),
            addresses: None,
            api_server: Vec::new(),
            triggers: Vec::new(),
            has_planned: false,
        }
    }

    pub fn set_service(&mut self, name: Name, mut service: Option<Service>) {
        if let Some(Service { scheduler: asked @ AskedScheduler::Unstated, .. }) = &mut service {
            *asked = AskedScheduler::Known(self.options.scheduler);
        }
        match service.as_ref().filter(|service| !service.external_ips.is_empty()) {
            Some(service) => {
                self.has_told_ranges &= !self.has_withheld_ranges;
                self.external_ips.insert(name.clone(), service.external_ips.to_vec());
            }
            None => _ = self.external_ips.remove(&name),
        }
        self.planner.set_service(name, service);
    }

    pub fn set_slice(&mut self, SliceChange { name, new, .. }: SliceChange) {
        let trigger = new.as_ref().and_then(|timed| Some((timed.slice.family, timed.triggered?)));
        let is_changed = self.planner.set_slice(name, new.map(|timed| timed.slice));
        if let Some(trigger) = trigger.filter(|_| is_changed && self.has_planned) {
            self.triggers.push(trigger);
        }
    }

    pub fn set_service_ranges(&mut self, name: Name, ranges: Option<Vec<IpNet>>) {
        match ranges {
            Some(ranges) => self.service_ranges.insert(name, ranges),
            None => self.service_ranges.remove(&name),
        };
        self.has_told_ranges = false;
    }

    /// Keeps the last settings when the Node is deleted, since pods may still be running.
    pub fn set_own_node(&mut self, _: Name, node: Option<Node>) {
        let Some(node) = node else { return };
        self.has_told_ranges &= node.peer.pod_ranges == self.node.peer.pod_ranges;
        self.node = node;
    }

    /// Call with a Node's ranges before and after their change.
    pub fn note_pod_ranges(&mut self, ranges: &[IpNet]) -> Due {
        let matters = self.external_ips.values().flatten().any(|ip| ranges.iter().any(|range| range.contains(ip)));
        self.has_withheld_ranges = true;
        self.has_told_ranges &= !matters;
        Due::soon_if(matters)
    }

    pub fn plan(&mut self) -> ServiceChanges {
        self.planner.set_node(self.local_node());
        if !std::mem::replace(&mut self.has_told_ranges, true) {
            self.has_withheld_ranges = false;
            let pod_ranges = (self.pod_ranges)();
            let listed = pod_ranges.iter().chain(self.service_ranges.values().flatten());
            let ranges = listed.chain(&self.options.cluster_ranges).chain(&self.node.peer.pod_ranges);
            self.planner.set_reserved_ranges(ranges.copied());
        }
        // The first load must have every Service, or it would remove rules that traffic needs.
        if std::mem::replace(&mut self.has_planned, true) { self.planner.plan_a_turn() } else { self.planner.plan() }
    }

    pub fn service_ranges(&self, family: Family) -> Vec<IpNet> {
        IpNet::aggregate(&self.service_ranges.values().flat_map(|ranges| family.ranges(ranges)).collect())
    }

    pub fn settings(&self, family: Family) -> Settings {
        let options = &self.options;
        let first = |ranges| family.ranges(ranges).pop().map(Pods::Range);
        Settings {
            masquerade_all: options.masquerade_all,
            spares_own_pods: self.spares_own_pods,
            masquerade_mark: options.masquerade_mark,
            pods: match &self.detect_pods {
                DetectPods::ClusterRanges => first(&options.cluster_ranges),
                DetectPods::NodeRanges => first(&self.node.peer.pod_ranges),
                DetectPods::Link(name) => Some(Pods::Link(name.clone())),
            },
            node_port_ranges: options.node_port_addresses.ranges(family, &self.primary()),
        }
    }

    fn local_node(&self) -> LocalNode {
        let options = &self.options;
        let addresses = self.primary();
        let ranges = Family::ALL.map(|family| options.node_port_addresses.ranges(family, &addresses)).concat();
        let answers = |ip: &&IpAddr| ranges.iter().any(|range| range.contains(*ip));
        let node_port_addresses = self.addresses.iter().flatten().filter(answers).copied().collect();
        let health = options.health_address.iter().flat_map(|it| addresses.iter().map(|&ip| (ip, it.port()).into()));
        let protected_addresses = self.api_server.iter().copied().chain(health).collect();
        LocalNode { zone: self.node.zone.clone(), addresses, node_port_addresses, protected_addresses }
    }

    fn primary(&self) -> Vec<IpAddr> {
        let of =
            |family: Family| self.options.node_address.filter(|&ip| family.has(ip)).or(self.node.peer.address(family));
        Family::ALL.into_iter().filter_map(of).collect()
    }
}

#[test]
fn node_ports_answer_on_the_nodes_primary_address_unless_a_flag_replaces_it() {
    let [listed, bound]: [IpAddr; 2] = [[192, 0, 2, 1].into(), [192, 0, 2, 2].into()];
    for (flags, expected) in
        [("--proxy-mode=nftables", listed), ("--proxy-mode=nftables --bind-address=192.0.2.2", bound)]
    {
        let mut view =
            ClusterView::new(crate::options::Options::from_flags(flags).unwrap().proxy, &Facts::default(), Vec::new);
        view.node.peer.addresses = vec![listed];
        view.addresses = Some(vec![listed, bound]);
        view.plan();
        assert_eq!(view.planner.node().node_port_addresses, [expected]);
        assert_eq!(view.settings(Family::V4).node_port_ranges, [expected.into()]);
    }
}

#[test]
fn a_nodes_range_needs_a_plan_only_once_it_holds_an_external_ip() {
    use std::sync::{Arc, Mutex};
    let listed: Arc<Mutex<Vec<IpNet>>> = Arc::default();
    let read = listed.clone();
    let options = crate::options::Options::from_flags("--proxy-mode=nftables").unwrap().proxy;
    let mut view = ClusterView::new(options, &Facts::default(), move || read.lock().unwrap().clone());
    let refused = |view: &mut ClusterView| {
        view.plan();
        view.planner.refused_ips().len()
    };
    assert_eq!(refused(&mut view), 0);

    let range: IpNet = "10.244.2.0/24".parse().unwrap();
    listed.lock().unwrap().push(range);
    assert_eq!(view.note_pod_ranges(&[range]), Due::Never);
    let service = Service {
        cluster_ips: [[10, 96, 0, 7].into()].into(),
        external_ips: [IpAddr::from([10, 244, 2, 2])].into(),
        ..Service::default()
    };
    view.set_service(Name::new("default", "thief"), Some(service));
    assert_eq!(refused(&mut view), 1);

    listed.lock().unwrap().clear();
    assert_eq!(view.note_pod_ranges(&[range]), Due::SOON);
    assert_eq!(refused(&mut view), 0);
}
