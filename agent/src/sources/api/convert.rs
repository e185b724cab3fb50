//! API objects to model types. A malformed part is skipped and reported, and the rest is kept.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use nodeweir_model::directory::Labels;
use nodeweir_model::pod_network::{Peer, SharedSettings};
use nodeweir_model::services::{
    DEFAULT_AFFINITY, Endpoint, Interner, Locality, Name, Policy, Service, ServicePort, Slice, SlicePort,
};
use nodeweir_model::{Digest, Family, Protocol};
use nodeweir_objects as objects;

use crate::options::{parse_ip, parse_range};

#[derive(Debug, Default)]
pub struct Problems(pub Vec<String>);

impl Problems {
    /// Records an error under `field`.
    pub fn check<T>(&mut self, field: &str, outcome: Result<T, String>) -> Option<T> {
        match outcome {
            Ok(value) => Some(value),
            Err(problem) => {
                self.0.push(format!("{field}: {problem}"));
                None
            }
        }
    }

    /// Returns what can be parsed, and records the rest.
    pub fn parse_all<T>(
        &mut self,
        field: &str,
        texts: impl IntoIterator<Item = String>,
        parse: fn(&str) -> Result<T, String>,
    ) -> Vec<T> {
        texts.into_iter().filter_map(|text| self.check(field, parse(&text))).collect()
    }

    /// Zero means that the port is not set.
    pub fn port(&mut self, field: &str, port: Option<i64>) -> Option<u16> {
        let port = port.filter(|&port| port != 0)?;
        self.check(field, port.try_into().map_err(|_| format!("{port} is not a port")))
    }

    pub fn protocol(&mut self, port: &objects::Port) -> Option<Protocol> {
        self.check("ports", port.protocol.as_deref().unwrap_or("TCP").parse())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    pub uid: String,
    pub peer: Peer,
    pub labels: Labels,
    /// All its internal and external addresses. `peer` has only the first of each family.
    pub addresses: Vec<IpAddr>,
    pub zone: Option<Box<str>>,
    /// The Node is about to be deleted, so load balancers should stop using it.
    pub leaving: bool,
    pub is_cordoned: bool,
    /// Its kubelet has seen the machine begin to shut down.
    pub is_shutting_down: bool,
    /// The reason of the condition NetworkUnavailable, while that is true.
    pub network_unavailable: Option<String>,
    /// Its condition Ready was false or unknown when the whole Node was last read.
    pub is_down: bool,
    /// Empty if its agent has published none.
    pub settings: SharedSettings,
    /// What its agent has published as its [`address_digest`](Self::address_digest).
    pub published_digest: Option<String>,
}

impl Node {
    /// Agents of all versions compare this. It only says when to read the Node, so a false one gains nothing.
    pub fn address_digest(&self) -> String {
        let addresses = self.addresses.iter().map(IpAddr::to_string);
        let all: Vec<String> = addresses.chain(self.peer.pod_ranges.iter().map(IpNet::to_string)).collect();
        Digest::of(&format_args!("{}", all.join(","))).to_string()
    }

    /// This Node's metadata, with the spec and the status of `whole`.
    pub fn with_body_of(self, whole: &Self) -> Self {
        let Self { peer, addresses, leaving, is_cordoned, is_shutting_down, network_unavailable, is_down, .. } =
            whole.clone();
        let peer = Peer { addresses: peer.addresses, pod_ranges: peer.pod_ranges, ..self.peer };
        Self { peer, addresses, leaving, is_cordoned, is_shutting_down, network_unavailable, is_down, ..self }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct TimedSlice {
    pub slice: Arc<Slice>,
    /// When the change behind this version happened, such as a pod turning ready.
    pub triggered: Option<Timestamp>,
}

pub fn service(object: objects::Service, problems: &mut Problems) -> Option<Service> {
    let created = created(&object);
    let scheduler = object.annotations().get(objects::SCHEDULER).map(|it| it.as_str().into()).unwrap_or_default();
    let objects::Service { spec, status, .. } = object;
    let mut cluster_ips = spec.cluster_ips.unwrap_or_else(|| spec.cluster_ip.into_iter().collect());
    cluster_ips.retain(|ip| !ip.is_empty() && ip != "None");
    if cluster_ips.is_empty() || spec.kind == "ExternalName" {
        return None;
    }

    let range_texts = spec.load_balancer_source_ranges.unwrap_or_default();
    let source_ranges = problems.parse_all("loadBalancerSourceRanges", range_texts.iter().cloned(), parse_range);
    let ingress = status.load_balancer.ingress.into_iter().flatten();
    let ingress = ingress.filter(|entry| !entry.ip.is_empty() && entry.ip_mode.as_deref() != Some("Proxy"));
    let mut load_balancer_ips = problems.parse_all("loadBalancer.ingress", ingress.map(|entry| entry.ip), parse_ip);
    // A family without source ranges is open to all. If a malformed range leaves a family none, drop its addresses.
    if source_ranges.len() < range_texts.len() {
        load_balancer_ips.retain(|&ip| !Family::of(ip).ranges(&source_ranges).is_empty());
    }

    let port = |port: objects::Port| {
        Some(ServicePort {
            protocol: problems.protocol(&port)?,
            port: problems.port("ports", port.port)?,
            node_port: problems.port("nodePort", port.node_port),
            name: port.name.unwrap_or_default().into(),
        })
    };
    let policy = |policy: Option<&str>| if policy == Some("Local") { Policy::Local } else { Policy::Cluster };
    let timeout = match spec.session_affinity_config.client_ip.timeout_seconds {
        Some(seconds) => seconds.clamp(1, 86400) as u32,
        None => DEFAULT_AFFINITY,
    };
    Some(Service {
        created,
        ports: spec.ports.into_iter().flatten().filter_map(port).collect(),
        cluster_ips: problems.parse_all("clusterIPs", cluster_ips, parse_ip).into(),
        external_ips: problems.parse_all("externalIPs", spec.external_ips.into_iter().flatten(), parse_ip).into(),
        load_balancer_ips: load_balancer_ips.into(),
        has_other_balancer: spec.load_balancer_class.is_some_and(|class| class != objects::LOAD_BALANCER_CLASS),
        source_ranges: source_ranges.into(),
        internal_policy: policy(spec.internal_traffic_policy.as_deref()),
        external_policy: policy(spec.external_traffic_policy.as_deref()),
        affinity_seconds: (spec.session_affinity.as_deref() == Some("ClientIP")).then_some(timeout),
        scheduler,
        health_check_port: problems.port("healthCheckNodePort", spec.health_check_node_port),
    })
}

pub fn slice(
    object: objects::EndpointSlice,
    own_node: &str,
    known_ports: &mut Interner<SlicePort>,
    problems: &mut Problems,
) -> Option<TimedSlice> {
    let family = Family::ALL.into_iter().find(|family| family.name() == object.address_type)?;
    let service = Name::new(object.metadata.namespace.as_deref()?, object.labels().get(objects::SERVICE_NAME)?);
    let triggered = object.annotations().get(objects::TRIGGER_TIME).and_then(|time| time.parse().ok());

    let port = |port: objects::Port| {
        Some(SlicePort {
            protocol: problems.protocol(&port)?,
            port: problems.port("ports", port.port)?,
            name: port.name.unwrap_or_default().into(),
        })
    };
    let ports = object.ports.into_iter().flatten().filter_map(port).collect();
    let place = |nodes: &[&str]| match nodes {
        [] => Locality::Unstated,
        _ if nodes.contains(&own_node) => Locality::Here,
        _ => Locality::Elsewhere,
    };
    let endpoint = |objects::Endpoint { addresses, conditions, node_name, hints }| {
        let in_family = |ip| if family.has(ip) { Ok(ip) } else { Err(format!("{ip} is not {family}")) };
        let ip = parse_ip(addresses?.first()?).and_then(in_family);
        let hinted_nodes: Vec<&str> = hints.for_nodes.iter().flatten().map(|node| &*node.name).collect();
        Some(Endpoint {
            ip: problems.check("endpoints", ip)?,
            ready: conditions.ready.unwrap_or(true),
            serving: conditions.serving.unwrap_or(true),
            terminating: conditions.terminating.unwrap_or(false),
            runs: place(node_name.as_deref().as_slice()),
            node_hint: place(&hinted_nodes),
            zone_hints: hints.for_zones.into_iter().flatten().map(|zone| zone.name.into()).collect(),
        })
    };
    let endpoints = object.endpoints.into_iter().flatten().filter_map(endpoint).collect();
    let mut slice = Slice { service, family, ports, endpoints };
    known_ports.share(&mut slice.ports);
    Some(TimedSlice { slice: slice.into(), triggered })
}

pub fn service_ranges(object: objects::ServiceCIDR, problems: &mut Problems) -> Option<Vec<IpNet>> {
    Some(problems.parse_all("cidrs", object.spec.cidrs.into_iter().flatten(), parse_range))
}

pub fn node(object: objects::Node, problems: &mut Problems) -> Option<Node> {
    let created = created(&object);
    let zone = object.labels().get("topology.kubernetes.io/zone").map(|zone| zone.as_str().into());
    let prefixes = |text: &str| text.split_terminator(',').map(parse_range).collect();
    let annotations = object.annotations();
    let on_link = annotations.get(objects::ON_LINK).and_then(|text| problems.check(objects::ON_LINK, prefixes(text)));
    let settings = annotations.get(objects::SETTINGS).map(|text| SharedSettings::read(text)).unwrap_or_default();
    let key_text = annotations.get(objects::WIREGUARD_KEY);
    let key = key_text.and_then(|text| problems.check(objects::WIREGUARD_KEY, text.parse()));
    let encryption_state = settings.encryption_state(key);
    let labels = labels(&object);
    let published_digest = annotations.get(objects::ADDRESS_DIGEST).cloned();
    let objects::Node { metadata, spec, status } = object;
    let status = status.unwrap_or_default();
    let unready = status.conditions.iter().flatten().find(|it| it.kind == "Ready" && it.status != "True");
    let is_down = unready.is_some();
    let is_shutting_down = unready.is_some_and(|condition| condition.message.contains("node is shutting down"));
    let mut conditions = status.conditions.into_iter().flatten();
    let unavailable = conditions.find(|it| it.kind == objects::NETWORK_UNAVAILABLE && it.status == "True");
    let listed = status.addresses.unwrap_or_default();
    let of_kind = |kind| listed.iter().filter(move |entry| entry.kind == kind).map(|entry| entry.address.clone());
    let addresses = problems.parse_all("addresses", of_kind("InternalIP").chain(of_kind("ExternalIP")), parse_ip);
    let pod_ranges = spec.pod_cidrs.unwrap_or_else(|| spec.pod_cidr.into_iter().collect());
    let usable = |text: &str| nodeweir_cni::Pool::try_from(parse_range(text)?).map(nodeweir_cni::Pool::range);
    let pod_ranges = problems.parse_all("podCIDRs", pod_ranges, usable);
    let is_tainted = spec.taints.iter().flatten().any(|taint| taint.key == "ToBeDeletedByClusterAutoscaler");
    Some(Node {
        uid: metadata.uid.unwrap_or_default(),
        peer: Peer { addresses: first_of_each_family(&addresses), pod_ranges, created, on_link, encryption_state },
        labels,
        addresses,
        zone,
        leaving: is_tainted || metadata.deletion_timestamp.is_some(),
        is_cordoned: spec.unschedulable,
        is_shutting_down,
        network_unavailable: unavailable.map(|condition| condition.reason),
        is_down,
        settings,
        published_digest,
    })
}

fn first_of_each_family(addresses: &[IpAddr]) -> Vec<IpAddr> {
    let mut firsts: Vec<IpAddr> = Vec::new();
    for &ip in addresses {
        if !firsts.iter().any(|&first| Family::of(first).has(ip)) {
            firsts.push(ip);
        }
    }
    firsts
}

pub fn created(object: &impl kube::Resource) -> i64 {
    object.meta().creation_timestamp.as_ref().map_or(0, |time| time.0.as_second())
}

pub fn labels(object: &impl ResourceExt) -> Labels {
    Labels::new(object.labels().iter().map(|(key, value)| (&**key, &**value)))
}

pub fn name(object: &impl kube::Resource) -> Name {
    let metadata = object.meta();
    Name::new(metadata.namespace.as_deref().unwrap_or_default(), metadata.name.as_deref().unwrap_or_default())
}
