//! The fields that we read of each message, by their numbers in Kubernetes' `generated.proto`.
//!
//! Texts are read as bytes, since the server stores some without checking their encoding, and one object that failed to
//! parse would fail its whole list.

use std::borrow::Cow;
use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1 as meta;
use k8s_openapi::jiff::Timestamp;
use prost::bytes::Bytes;
use prost::{DecodeError, Message};

use crate as objects;

macro_rules! messages {
    ($(struct $name:ident { $($number:literal $field:ident: $type:ty [$($kind:tt)*],)* })*) => {$(
        #[derive(Message)]
        struct $name { $(#[prost($($kind)*, tag = $number)] $field: $type,)* }
    )*};
}

messages! {
    struct ListMeta {
        2 resource_version: Option<String> [string, optional],
        3 continue_token: Option<String> [string, optional],
    }
    struct Status {
        1 metadata: ListMeta [message, required],
        3 message: Bytes [bytes = "bytes"],
        4 reason: Bytes [bytes = "bytes"],
        6 code: i32 [int32],
    }
    struct ObjectMeta {
        1 name: Bytes [bytes = "bytes"],
        3 namespace: Bytes [bytes = "bytes"],
        8 created: Time [message, required],
        11 labels: Vec<Pair> [message, repeated],
        12 annotations: Vec<Pair> [message, repeated],
    }
    struct Time {
        1 seconds: i64 [int64],
    }
    struct Pair {
        1 key: Bytes [bytes = "bytes"],
        2 value: Bytes [bytes = "bytes"],
    }
    struct Port {
        1 name: Bytes [bytes = "bytes"],
        2 protocol: Bytes [bytes = "bytes"],
        3 port: i32 [int32],
        5 node_port: i32 [int32],
    }

    struct Service {
        1 metadata: ObjectMeta [message, required],
        2 spec: ServiceSpec [message, required],
        3 status: ServiceStatus [message, required],
    }
    struct ServiceSpec {
        1 ports: Vec<Port> [message, repeated],
        3 cluster_ip: Bytes [bytes = "bytes"],
        4 kind: Bytes [bytes = "bytes"],
        5 external_ips: Vec<Bytes> [bytes = "bytes", repeated],
        7 session_affinity: Bytes [bytes = "bytes"],
        9 source_ranges: Vec<Bytes> [bytes = "bytes", repeated],
        11 external_traffic_policy: Bytes [bytes = "bytes"],
        12 health_check_node_port: i32 [int32],
        14 session_affinity_config: AffinityConfig [message, required],
        18 cluster_ips: Vec<Bytes> [bytes = "bytes", repeated],
        22 internal_traffic_policy: Bytes [bytes = "bytes"],
    }
    struct AffinityConfig {
        1 client_ip: ClientIpConfig [message, required],
    }
    struct ClientIpConfig {
        1 timeout_seconds: Option<i32> [int32, optional],
    }
    struct ServiceStatus {
        1 load_balancer: LoadBalancerStatus [message, required],
    }
    struct LoadBalancerStatus {
        1 ingress: Vec<Ingress> [message, repeated],
    }
    struct Ingress {
        1 ip: Bytes [bytes = "bytes"],
        3 ip_mode: Bytes [bytes = "bytes"],
    }

    struct EndpointSlice {
        1 metadata: ObjectMeta [message, required],
        2 endpoints: Vec<Endpoint> [message, repeated],
        3 ports: Vec<Port> [message, repeated],
        4 address_type: Bytes [bytes = "bytes"],
    }
    struct Endpoint {
        1 addresses: Vec<Bytes> [bytes = "bytes", repeated],
        2 conditions: Conditions [message, required],
        6 node_name: Option<Bytes> [bytes = "bytes", optional],
        8 hints: Hints [message, required],
    }
    struct Conditions {
        1 ready: Option<bool> [bool, optional],
        2 serving: Option<bool> [bool, optional],
        3 terminating: Option<bool> [bool, optional],
    }
    struct Hints {
        1 for_zones: Vec<Named> [message, repeated],
        2 for_nodes: Vec<Named> [message, repeated],
    }
    struct Named {
        1 name: Bytes [bytes = "bytes"],
    }
}

fn text<T: for<'a> From<Cow<'a, str>>>(bytes: Bytes) -> T {
    String::from_utf8_lossy(&bytes).into()
}

/// Protobuf has an empty text where JSON leaves the field out.
fn optional_text<T: for<'a> From<Cow<'a, str>>>(bytes: Bytes) -> Option<T> {
    if bytes.is_empty() { None } else { Some(text(bytes)) }
}

/// Protobuf has an empty list where JSON leaves the field out.
fn list<T, U>(items: Vec<T>, convert: impl Fn(T) -> U) -> Option<Vec<U>> {
    if items.is_empty() { None } else { Some(items.into_iter().map(convert).collect()) }
}

pub fn list_metadata(bytes: Bytes) -> Result<meta::ListMeta, DecodeError> {
    ListMeta::decode(bytes).map(Into::into)
}

impl From<ListMeta> for meta::ListMeta {
    fn from(ListMeta { resource_version, continue_token }: ListMeta) -> Self {
        Self { resource_version, continue_: continue_token, ..Self::default() }
    }
}

pub fn status(bytes: Bytes) -> Result<kube::core::Status, DecodeError> {
    Status::decode(bytes).map(Into::into)
}

impl From<Status> for kube::core::Status {
    fn from(Status { metadata, message, reason, code }: Status) -> Self {
        let status = Self::failure(&text::<String>(message), &text::<String>(reason))
            .with_code(code.try_into().unwrap_or_default());
        Self { metadata: Some(metadata.into()), ..status }
    }
}

fn metadata(ObjectMeta { name, namespace, created, labels, annotations }: ObjectMeta) -> meta::ObjectMeta {
    let only = |pairs: Vec<Pair>, keys: &[&str]| {
        let wanted = pairs.into_iter().filter(|pair| keys.iter().any(|key| pair.key == key));
        Some(wanted.map(|pair| (text(pair.key), text(pair.value))).collect::<BTreeMap<_, _>>())
    };
    meta::ObjectMeta {
        name: Some(text(name)),
        namespace: optional_text(namespace),
        creation_timestamp: Timestamp::from_second(created.seconds).ok().map(meta::Time),
        labels: only(labels, &[objects::SERVICE_NAME]),
        annotations: only(annotations, &[objects::SCHEDULER, objects::TRIGGER_TIME]),
        ..meta::ObjectMeta::default()
    }
}

fn port(Port { name, protocol, port, node_port }: Port) -> objects::Port {
    objects::Port {
        name: optional_text(name),
        protocol: optional_text(protocol),
        port: Some(port.into()),
        node_port: Some(node_port.into()),
        container_port: None,
    }
}

pub fn service(bytes: Bytes) -> Result<objects::Service, DecodeError> {
    let Service { metadata: object, spec, status } = Service::decode(bytes)?;
    let timeout_seconds = spec.session_affinity_config.client_ip.timeout_seconds.map(Into::into);
    let spec = objects::ServiceSpec {
        kind: text(spec.kind),
        cluster_ip: optional_text(spec.cluster_ip),
        cluster_ips: list(spec.cluster_ips, text),
        external_ips: list(spec.external_ips, text),
        load_balancer_source_ranges: list(spec.source_ranges, text),
        ports: list(spec.ports, port),
        internal_traffic_policy: optional_text(spec.internal_traffic_policy),
        external_traffic_policy: optional_text(spec.external_traffic_policy),
        session_affinity: optional_text(spec.session_affinity),
        session_affinity_config: objects::AffinityConfig { client_ip: objects::ClientIpConfig { timeout_seconds } },
        health_check_node_port: Some(spec.health_check_node_port.into()),
    };
    let ingress = list(status.load_balancer.ingress, |it| objects::Ingress {
        ip: text(it.ip),
        ip_mode: optional_text(it.ip_mode),
    });
    let status = objects::ServiceStatus { load_balancer: objects::LoadBalancerStatus { ingress } };
    Ok(objects::Service { metadata: metadata(object), spec, status })
}

pub fn slice(bytes: Bytes) -> Result<objects::EndpointSlice, DecodeError> {
    let EndpointSlice { metadata: object, endpoints, ports, address_type } = EndpointSlice::decode(bytes)?;
    Ok(objects::EndpointSlice {
        metadata: metadata(object),
        address_type: text(address_type),
        endpoints: list(endpoints, endpoint),
        ports: list(ports, port),
    })
}

fn endpoint(Endpoint { addresses, conditions, node_name, hints }: Endpoint) -> objects::Endpoint {
    let Conditions { ready, serving, terminating } = conditions;
    let named = |Named { name }| objects::Named { name: text(name) };
    objects::Endpoint {
        addresses: list(addresses, text),
        conditions: objects::Conditions { ready, serving, terminating },
        node_name: node_name.map(text),
        hints: objects::Hints { for_zones: list(hints.for_zones, named), for_nodes: list(hints.for_nodes, named) },
    }
}
