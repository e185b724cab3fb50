//! What can be watched.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use ipnet::IpNet;
use nodeweir_model::Digest;
use nodeweir_model::directory::{Namespace, Pod, PodScope};
use nodeweir_model::services::{Interner, Name, Service};
use nodeweir_objects::{self as objects, Object};

use super::answer::Detail;
use super::convert::{self, Node, Problems, TimedSlice};
use super::pods;
use super::query::{Query, Wire};
use crate::runtime::threads::lock;

/// An object, with its resource version.
#[derive(Clone)]
pub struct Versioned<T> {
    pub version: u64,
    pub object: T,
}

pub fn version(object: &impl Object) -> u64 {
    object.meta().resource_version.as_ref().and_then(|text| text.parse().ok()).unwrap_or_default()
}

/// With [`Detail::Metadata`], the Node has nothing from its spec and status.
pub type NodeReport = (Detail, Node);
pub type NodeQuery = Query<objects::Node, NodeReport>;

pub fn nodes() -> NodeQuery {
    let convert = |node: objects::Node, problems: &mut Problems| {
        let detail = if node.status.is_some() { Detail::Whole } else { Detail::Metadata };
        Some((detail, convert::node(node, problems)?))
    };
    Query::new("nodes", convert).in_protobuf(objects::protobuf::node)
}

pub(in crate::sources) fn node_named(name: &str) -> NodeQuery {
    nodes().named(name)
}

pub fn own_node(node_name: &str) -> Query<objects::Node, Node> {
    Query::new("own-node", convert::node).in_protobuf(objects::protobuf::node).named(node_name)
}

/// The Services that we proxy. Those without a ClusterIP arrive too, since servers before 1.31 cannot select by it.
pub fn services() -> Query<objects::Service, Service> {
    Query::new("services", convert::service)
        .in_protobuf(objects::protobuf::service)
        .in_bulk()
        .labels("!service.kubernetes.io/service-proxy-name,!service.kubernetes.io/headless")
}

pub fn slices(node_name: &str) -> Query<objects::EndpointSlice, TimedSlice> {
    let node_name = node_name.to_owned();
    let ports = Mutex::new(Interner::default());
    let convert = move |slice, problems: &mut Problems| convert::slice(slice, &node_name, &mut lock(&ports), problems);
    Query::new("endpointslices", convert)
        .in_protobuf(objects::protobuf::slice)
        .in_bulk()
        .labels("!service.kubernetes.io/headless")
}

pub fn service_ranges() -> Query<objects::ServiceCIDR, Vec<IpNet>> {
    Query::new("servicecidrs", convert::service_ranges).optional().unawaited()
}

/// The Service `default/kubernetes`.
#[derive(Clone, Default)]
pub struct ApiService {
    /// Tells this cluster's agents from those of another on the same link.
    pub cluster: u32,
    pub addresses: Vec<IpAddr>,
}

/// Each feature gives its watch a `name`, since each begins it at another time.
pub fn api_service(name: &'static str) -> Query<objects::Service, ApiService> {
    let convert = |service: objects::Service, _: &mut Problems| {
        let addresses = service.spec.cluster_ips.iter().flatten().filter_map(|text| text.parse().ok()).collect();
        Some(ApiService { cluster: Digest::of(&service.metadata.uid?).short(), addresses })
    };
    Query::new(name, convert).named("kubernetes").namespace(Some("default"))
}

pub fn cluster_dns_service(service: &Name) -> Query<objects::Service, Service> {
    Query::new("cluster-dns-service", convert::service).fields(&format!(
        "metadata.namespace={},metadata.name={}",
        service.namespace(),
        service.name()
    ))
}

pub fn cluster_dns_slices(service: &Name, node_name: &str) -> Query<objects::EndpointSlice, TimedSlice> {
    let all = slices(node_name);
    Query { name: "cluster-dns-endpointslices", wire: Wire { is_bulk: false, ..all.wire }, ..all }
        .namespace(Some(service.namespace()))
        .labels(&format!("{}={}", objects::SERVICE_NAME, service.name()))
}

/// The source that stands for all watches of other nodes' pods.
pub const REMOTE_PODS: &str = "remote-pods";

pub type PodQuery = Query<objects::Pod, Versioned<Arc<Pod>>>;

/// The pods with these `fields` that have not finished and do not use the host network.
pub(in crate::sources) fn pods_with(fields: &str, own_node: &str) -> PodQuery {
    let own_node = own_node.to_owned();
    let convert = move |pod: objects::Pod, problems: &mut Problems| {
        Some(Versioned { version: version(&pod), object: pods::pod(pod, &own_node, problems)?.into() })
    };
    Query::new("pods", convert)
        .in_protobuf(objects::protobuf::pod)
        .fields(&format!("{fields},spec.hostNetwork=false,status.phase!=Succeeded,status.phase!=Failed"))
}

pub fn local_pods(node_name: &str) -> PodQuery {
    pods_with(&format!("spec.nodeName={node_name}"), node_name)
}

/// Other nodes' pods, once they have an address.
pub(in crate::sources) fn remote_pods(scope: &PodScope, own_node: &str) -> PodQuery {
    let all = pods_with(&format!("spec.nodeName!={own_node},status.podIP!="), own_node);
    Query { name: REMOTE_PODS, ..all }.namespace(scope.namespace()).labels(&scope.label_selector())
}

pub fn namespaces() -> Query<objects::Namespace, Namespace> {
    Query::new("namespaces", pods::namespace)
}
