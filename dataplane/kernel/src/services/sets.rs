//! The Service table's sets, and the model's elements in them.

use nodeweir_model::Frontend;
use nodeweir_model::services::{self as model, AffinityId, Diff, Kind, List, Policy, Route, Scope};

use super::chains;
use crate::nft::Field::{self, Destination, Port, Source};
use crate::nft::{Batch, Data, Element, Holds, Set, Value};

const NUMBER: Field = Field::constant(0);
const BY_ADDRESS: &[Field] = &[Destination, Field::Protocol, Port, NUMBER];
const BY_NODE_PORT: &[Field] = &[Field::Protocol, Port, NUMBER];

const ADDRESSES: Set = Set::new("addresses", &[Destination, Field::Protocol, Port], Holds::Verdicts);
const NODE_PORTS: Set = Set::new("node-ports", &[Field::Protocol, Port], Holds::Verdicts);
const ENDPOINTS: Set = Set::new("endpoints", BY_ADDRESS, Holds::Endpoints);
const LOCAL_ENDPOINTS: Set = Set { name: "local-endpoints", ..ENDPOINTS };
const NODE_PORT_ENDPOINTS: Set = Set::new("node-port-endpoints", BY_NODE_PORT, Holds::Endpoints);
const NODE_PORT_LOCAL_ENDPOINTS: Set = Set { name: "node-port-local-endpoints", ..NODE_PORT_ENDPOINTS };
pub const CLUSTER_IPS: Set = Set::new("cluster-ips", &[Destination], Holds::Keys);
pub const HAIRPINS: Set = Set::new("hairpins", &[Source, Destination], Holds::Keys);
pub const AFFINITY: Set =
    Set { limit: Some(1 << 20), ..Set::new("affinity", &[Source, NUMBER, NUMBER], Holds::Records) };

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

/// Growing a set past this, as it fills, takes the kernel longer than all the rest of a load.
const LARGE: usize = 8192;

/// [`ALL`], where those that these routes make large have a fixed size, with room to double.
pub fn sized_for<'a>(routes: impl Iterator<Item = (Frontend, &'a Route)>) -> [Set<'static>; 9] {
    let mut counts = ALL.map(|set| (set, 0));
    for (home, share) in routes.flat_map(|(frontend, route)| shares(Scope::of(frontend), route)) {
        counts.iter_mut().find(|(set, _)| set.name == home.name).into_iter().for_each(|(_, count)| *count += share);
    }
    counts.map(|(set, count)| match u32::try_from((2 * count).next_power_of_two()) {
        Ok(limit) if count >= LARGE => Set { limit: Some(limit), ..set },
        _ => set,
    })
}

/// The most elements that a route puts in each set.
fn shares(scope: Scope, Route { kind, plan }: &Route) -> [(&'static Set<'static>, usize); 5] {
    let list = |policy| (endpoints(List { scope, policy }), plan.endpoints(policy).len());
    [
        (verdicts(scope), 1),
        list(Policy::Cluster),
        list(Policy::Local),
        (&CLUSTER_IPS, usize::from(*kind == Kind::ClusterIp)),
        (&HAIRPINS, plan.selection.hairpin.len()),
    ]
}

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
