//! Services and EndpointSlices.

use prost::bytes::Bytes;
use prost::{DecodeError, Message};

use super::{KeptLabels, ObjectMeta, list, messages, metadata, optional_text, text};
use crate as objects;

messages! {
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
        21 load_balancer_class: Bytes [bytes = "bytes"],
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

const LABELS: KeptLabels = KeptLabels::Only(objects::SERVICE_NAME);
const ANNOTATIONS: &[&str] = &[objects::SCHEDULER, objects::TRIGGER_TIME];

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
        load_balancer_class: optional_text(spec.load_balancer_class),
        load_balancer_source_ranges: list(spec.source_ranges, text),
        ports: list(spec.ports, port),
        internal_traffic_policy: optional_text(spec.internal_traffic_policy),
        external_traffic_policy: optional_text(spec.external_traffic_policy),
        session_affinity: optional_text(spec.session_affinity),
        session_affinity_config: objects::AffinityConfig { client_ip: objects::ClientIpConfig { timeout_seconds } },
        health_check_node_port: Some(spec.health_check_node_port.into()),
        ..objects::ServiceSpec::default()
    };
    let ingress = list(status.load_balancer.ingress, |it| objects::Ingress {
        ip: text(it.ip),
        ip_mode: optional_text(it.ip_mode),
    });
    let status = objects::ServiceStatus { load_balancer: objects::LoadBalancerStatus { ingress }, conditions: None };
    Ok(objects::Service { metadata: metadata(object, LABELS, ANNOTATIONS), spec, status })
}

pub fn slice(bytes: Bytes) -> Result<objects::EndpointSlice, DecodeError> {
    let EndpointSlice { metadata: object, endpoints, ports, address_type } = EndpointSlice::decode(bytes)?;
    Ok(objects::EndpointSlice {
        metadata: metadata(object, LABELS, ANNOTATIONS),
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
