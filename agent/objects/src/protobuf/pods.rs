//! Pods.

use prost::bytes::Bytes;
use prost::{DecodeError, Message};

use super::{KeptLabels, ObjectMeta, list, messages, metadata, optional_text, text};
use crate as objects;

messages! {
    struct Pod {
        1 metadata: ObjectMeta [message, required],
        2 spec: PodSpec [message, required],
        3 status: PodStatus [message, required],
    }
    struct PodSpec {
        2 containers: Vec<Container> [message, repeated],
        10 node_name: Bytes [bytes = "bytes"],
        11 host_network: bool [bool],
        20 init_containers: Vec<Container> [message, repeated],
    }
    struct Container {
        6 ports: Vec<ContainerPort> [message, repeated],
    }
    struct ContainerPort {
        1 name: Bytes [bytes = "bytes"],
        3 container_port: i32 [int32],
        4 protocol: Bytes [bytes = "bytes"],
    }
    struct PodStatus {
        12 pod_ips: Vec<PodIp> [message, repeated],
    }
    struct PodIp {
        1 ip: Bytes [bytes = "bytes"],
    }
}

pub fn pod(bytes: Bytes) -> Result<objects::Pod, DecodeError> {
    let Pod { metadata: object, spec, status } = Pod::decode(bytes)?;
    let spec = objects::PodSpec {
        node_name: optional_text(spec.node_name),
        host_network: spec.host_network,
        containers: list(spec.containers, container),
        init_containers: list(spec.init_containers, container),
    };
    let status = objects::PodStatus { pod_ips: list(status.pod_ips, |PodIp { ip }| objects::PodIp { ip: text(ip) }) };
    Ok(objects::Pod { metadata: metadata(object, KeptLabels::All, &[objects::MIRROR]), spec, status })
}

fn container(Container { ports }: Container) -> objects::Container {
    let port = |ContainerPort { name, container_port, protocol }| objects::Port {
        name: optional_text(name),
        protocol: optional_text(protocol),
        container_port: Some(container_port.into()),
        ..objects::Port::default()
    };
    objects::Container { ports: list(ports, port) }
}
