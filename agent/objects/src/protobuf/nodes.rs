//! Nodes.

use prost::bytes::Bytes;
use prost::{DecodeError, Message};

use super::{KeptLabels, ObjectMeta, list, messages, metadata, optional_text, text};
use crate as objects;

messages! {
    struct Node {
        1 metadata: ObjectMeta [message, required],
        2 spec: NodeSpec [message, required],
        3 status: Option<NodeStatus> [message, optional],
    }
    struct NodeSpec {
        1 pod_cidr: Bytes [bytes = "bytes"],
        4 unschedulable: bool [bool],
        5 taints: Vec<Taint> [message, repeated],
        7 pod_cidrs: Vec<Bytes> [bytes = "bytes", repeated],
    }
    struct Taint {
        1 key: Bytes [bytes = "bytes"],
    }
    struct NodeStatus {
        4 conditions: Vec<NodeCondition> [message, repeated],
        5 addresses: Vec<NodeAddress> [message, repeated],
    }
    struct NodeCondition {
        1 kind: Bytes [bytes = "bytes"],
        2 status: Bytes [bytes = "bytes"],
        5 reason: Bytes [bytes = "bytes"],
        6 message: Bytes [bytes = "bytes"],
    }
    struct NodeAddress {
        1 kind: Bytes [bytes = "bytes"],
        2 address: Bytes [bytes = "bytes"],
    }
}

const ANNOTATIONS: &[&str] = &[objects::ON_LINK, objects::ADDRESS_DIGEST, objects::SETTINGS, objects::WIREGUARD_KEY];

/// A `PartialObjectMetadata` has the same first field, and becomes a Node with no status.
pub fn node(bytes: Bytes) -> Result<objects::Node, DecodeError> {
    let Node { metadata: object, spec, status } = Node::decode(bytes)?;
    let spec = objects::NodeSpec {
        pod_cidr: optional_text(spec.pod_cidr),
        pod_cidrs: list(spec.pod_cidrs, text),
        unschedulable: spec.unschedulable,
        taints: list(spec.taints, |Taint { key }| objects::Taint { key: text(key) }),
    };
    let status = status.map(|NodeStatus { conditions, addresses }| objects::NodeStatus {
        addresses: list(addresses, |it| objects::NodeAddress { kind: text(it.kind), address: text(it.address) }),
        conditions: list(conditions, |it| objects::NodeCondition {
            kind: text(it.kind),
            status: text(it.status),
            reason: text(it.reason),
            message: text(it.message),
        }),
    });
    Ok(objects::Node { metadata: metadata(object, KeptLabels::All, ANNOTATIONS), spec, status })
}
