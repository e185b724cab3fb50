//! The Service table's sets, and the model's elements in them.

use nodeweir_model::services::{self as model, AffinityId, Diff, List, Policy, Scope};

use super::chains;
use crate::nft::Field::{self, Destination, Port, Source};
use crate::nft::{Batch, Data, Element, Holds, Set, Value};

const NUMBER: Field = Field::constant(0);
const BY_ADDRESS: &[Field] = &[Destination, Field::Protocol, Port, NUMBER];
const BY_NODE_PORT: &[Field] = &[Field::Protocol, Port, NUMBER];

const ADDRESSES: Set = Set { name: "addresses", key: &[Destination, Field::Protocol, Port], holds: Holds::Verdicts };
const NODE_PORTS: Set = Set { name: "node-ports", key: &[Field::Protocol, Port], holds: Holds::Verdicts };
const ENDPOINTS: Set = Set { name: "endpoints", key: BY_ADDRESS, holds: Holds::Endpoints };
const LOCAL_ENDPOINTS: Set = Set { name: "local-endpoints", ..ENDPOINTS };
const NODE_PORT_ENDPOINTS: Set = Set { name: "node-port-endpoints", key: BY_NODE_PORT, holds: Holds::Endpoints };
const NODE_PORT_LOCAL_ENDPOINTS: Set = Set { name: "node-port-local-endpoints", ..NODE_PORT_ENDPOINTS };
pub const CLUSTER_IPS: Set = Set { name: "cluster-ips", key: &[Destination], holds: Holds::Keys };
pub const HAIRPINS: Set = Set { name: "hairpins", key: &[Source, Destination], holds: Holds::Keys };
pub const AFFINITY: Set =
    Set { name: "affinity", key: &[Source, NUMBER, NUMBER], holds: Holds::Records { limit: 1 << 20 } };

pub const ALL: [Set; 9] = [
    ENDPOINTS,
    LOCAL_ENDPOINTS,
    NODE_PORT_ENDPOINTS,
    NODE_PORT_LOCAL_ENDPOINTS,
    ADDRESSES,
    NODE_PORTS,
    CLUSTER_IPS,
    HAIRPINS,
    AFFINITY,
];

pub fn verdicts(scope: Scope) -> &'static Set<'static> {
    match scope {
        Scope::Address => &ADDRESSES,
        Scope::NodePort => &NODE_PORTS,
    }
}

pub fn endpoints(list: List) -> &'static Set<'static> {
    match (list.scope, list.policy) {
        (Scope::Address, Policy::Cluster) => &ENDPOINTS,
        (Scope::Address, Policy::Local) => &LOCAL_ENDPOINTS,
        (Scope::NodePort, Policy::Cluster) => &NODE_PORT_ENDPOINTS,
        (Scope::NodePort, Policy::Local) => &NODE_PORT_LOCAL_ENDPOINTS,
    }
}

pub fn write(batch: &mut Batch, diff: &Diff) {
    fn members<'a>(set: &'a Set<'a>, elements: &'a [model::Element]) -> impl Iterator<Item = Element> + 'a {
        elements.iter().filter(|element| home(element).name == set.name).map(encode)
    }
    for set in &ALL {
        batch.delete_elements(set, members(set, &diff.removed));
        batch.add_elements(set, members(set, &diff.added));
    }
}

pub fn home(element: &model::Element) -> &'static Set<'static> {
    match *element {
        model::Element::Verdict { frontend, .. } => verdicts(Scope::of(frontend)),
        model::Element::Endpoint { list, .. } => endpoints(list),
        model::Element::ClusterIp(_) => &CLUSTER_IPS,
        model::Element::Hairpin(_) => &HAIRPINS,
    }
}

pub fn encode(element: &model::Element) -> Element {
    match *element {
        model::Element::Verdict { frontend, ref step } => {
            Element { key: frontend.into(), data: Data::Verdict(chains::verdict(step)) }
        }
        model::Element::Endpoint { frontend, index, endpoint, .. } => {
            Element { key: Value::from(frontend).number(index), data: Data::Value(endpoint.into()) }
        }
        model::Element::ClusterIp(ip) => Element::key(ip.into()),
        model::Element::Hairpin(ip) => Element::key(Value::from(ip).ip(ip)),
    }
}

pub fn affinity_key(AffinityId([first, second]): AffinityId) -> [Field; 3] {
    [Source, Field::constant(first), Field::constant(second)]
}

pub fn affinity_id(key: &[u8]) -> Option<AffinityId> {
    let (rest, second) = key.split_last_chunk()?;
    Some(AffinityId([*rest.last_chunk()?, *second].map(u32::from_ne_bytes)))
}
