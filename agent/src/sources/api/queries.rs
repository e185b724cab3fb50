//! What can be watched.

use std::sync::Mutex;

use ipnet::IpNet;
use kube::api::WatchParams;
use nodeweir_model::directory::{Namespace, Pod};
use nodeweir_model::services::{Interner, Name, Service};
use nodeweir_objects::{self as objects, Object};

use super::convert::{self, Node, Problems, TimedSlice};
use super::pods;
use super::protobuf::Decoder;
use crate::runtime::threads::lock;

/// Returns `None` for an object that does not concern us.
type Convert<K, T> = Box<dyn Fn(K, &mut Problems) -> Option<T> + Send + Sync>;

/// Some objects of kind `K`, and how they become a `T`.
pub struct Query<K, T> {
    /// It appears in `status` and in metrics.
    pub name: &'static str,
    pub selectors: WatchParams,
    pub(super) convert: Convert<K, T>,
    /// Only large lists have one. They come in protobuf, each over a connection of its own.
    pub(super) decoder: Option<Decoder<K>>,
    /// A cluster may lack the kind.
    pub is_optional: bool,
    /// The kind is a custom one, whose objects stay in force until we know that they are gone.
    pub(super) is_custom: bool,
    /// What an earlier agent had. It stands in for the first list while the server withholds that.
    pub(super) remembered: Vec<K>,
    /// Workers that follow this query do not sync before its first list is complete.
    pub is_awaited: bool,
}

impl<K: Object, T> Query<K, T> {
    pub fn new(name: &'static str, convert: impl Fn(K, &mut Problems) -> Option<T> + Send + Sync + 'static) -> Self {
        Self {
            name,
            selectors: WatchParams::default(),
            convert: Box::new(convert),
            decoder: None,
            is_optional: false,
            is_custom: false,
            remembered: Vec::new(),
            is_awaited: true,
        }
    }

    pub fn labels(self, selector: &str) -> Self {
        Self { selectors: self.selectors.labels(selector), ..self }
    }

    pub fn fields(self, selector: &str) -> Self {
        Self { selectors: self.selectors.fields(selector), ..self }
    }

    fn in_protobuf(self, decoder: Decoder<K>) -> Self {
        Self { decoder: Some(decoder), ..self }
    }

    pub fn optional(self) -> Self {
        Self { is_optional: true, ..self }
    }

    /// For an optional kind from a CustomResourceDefinition. `remembered` is what an earlier run has stored.
    pub fn custom(self, remembered: Vec<K>) -> Self {
        Self { is_custom: true, remembered, ..self.optional() }
    }

    /// Workers sync without waiting for its first list.
    pub fn unawaited(self) -> Self {
        Self { is_awaited: false, ..self }
    }

    /// Passes each converted object through `change`.
    pub fn map<U>(self, change: impl Fn(T) -> U + Send + Sync + 'static) -> Query<K, U>
    where
        T: 'static,
    {
        let Self { name, selectors, convert, decoder, is_optional, is_custom, remembered, is_awaited } = self;
        let convert = Box::new(move |object, problems: &mut Problems| convert(object, problems).map(&change));
        Query { name, selectors, convert, decoder, is_optional, is_custom, remembered, is_awaited }
    }
}

pub fn nodes() -> Query<objects::Node, Node> {
    Query::new("nodes", convert::node)
}

pub fn own_node(node_name: &str) -> Query<objects::Node, Node> {
    Query::new("own-node", convert::node).fields(&format!("metadata.name={node_name}"))
}

/// The Services that we proxy. Those without a ClusterIP arrive too, since servers before 1.31 cannot select by it.
pub fn services() -> Query<objects::Service, Service> {
    Query::new("services", convert::service)
        .in_protobuf(objects::protobuf::service)
        .labels("!service.kubernetes.io/service-proxy-name,!service.kubernetes.io/headless")
}

pub fn slices(node_name: &str) -> Query<objects::EndpointSlice, TimedSlice> {
    let node_name = node_name.to_owned();
    let ports = Mutex::new(Interner::default());
    let convert = move |slice, problems: &mut Problems| convert::slice(slice, &node_name, &mut lock(&ports), problems);
    Query::new("endpointslices", convert)
        .in_protobuf(objects::protobuf::slice)
        .labels("!service.kubernetes.io/headless")
}

pub fn service_ranges() -> Query<objects::ServiceCIDR, Vec<IpNet>> {
    Query::new("servicecidrs", convert::service_ranges).optional().unawaited()
}

pub fn cluster_dns_service(service: &Name) -> Query<objects::Service, Service> {
    Query::new("cluster-dns-service", convert::service).fields(&format!(
        "metadata.namespace={},metadata.name={}",
        service.namespace(),
        service.name()
    ))
}

pub fn cluster_dns_slices(service: &Name, node_name: &str) -> Query<objects::EndpointSlice, TimedSlice> {
    Query { name: "cluster-dns-endpointslices", decoder: None, ..slices(node_name) }
        .fields(&format!("metadata.namespace={}", service.namespace()))
        .labels(&format!("{}={}", objects::SERVICE_NAME, service.name()))
}

/// The pods that have not finished and do not use the host network.
pub fn pods(node_name: &str) -> Query<objects::Pod, Pod> {
    let node_name = node_name.to_owned();
    Query::new("pods", move |pod, problems| pods::pod(pod, &node_name, problems))
        .fields("status.phase!=Succeeded,status.phase!=Failed")
}

pub fn namespaces() -> Query<objects::Namespace, Namespace> {
    Query::new("namespaces", pods::namespace)
}
