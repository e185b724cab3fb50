//! The Service table's sets, and the model's elements in them.

use std::collections::BTreeMap;

use nodeweir_model::Frontend;
use nodeweir_model::services::{self as model, AffinityId, Diff, Kind, List, Policy, Route, Scope, SharedList};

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
    let copies = usize::from(!plan.shares_endpoints);
    let list = |policy| (endpoints(List { scope, policy }), copies * plan.endpoints(policy).len());
    let first = usize::from(*kind == Kind::ClusterIp);
    [
        (verdicts(scope), 1),
        list(Policy::Cluster),
        list(Policy::Local),
        (&CLUSTER_IPS, first),
        (&HAIRPINS, first * plan.selection.hairpin.len()),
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

pub fn shared_name(list: SharedList) -> String {
    format!("endpoints-{}", list.id)
}

pub fn shared(name: &str) -> Set<'_> {
    const KEY: &[Field] = &[Field::Protocol, NUMBER];
    Set::new(name, KEY, Holds::Endpoints)
}

pub fn write(batch: &mut Batch, diff: &Diff) {
    let mut homes = BTreeMap::<_, [Vec<&model::Element>; 2]>::new();
    for (side, elements) in [&diff.removed, &diff.added].into_iter().enumerate() {
        elements.iter().for_each(|element| homes.entry(Home::of(element)).or_default()[side].push(element));
    }
    for (home, [removed, added]) in homes {
        home.with_set(|set| {
            batch.delete_elements(set, removed.into_iter().map(encode));
            batch.add_elements(set, added.into_iter().map(encode));
        });
    }
}

/// The set that an element is in. Endpoints come before the verdicts that lead to them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Home {
    Endpoints(List),
    Shared(SharedList),
    Verdicts(Scope),
    ClusterIps,
    Hairpins,
}

impl Home {
    pub fn of(element: &model::Element) -> Self {
        match *element {
            model::Element::Verdict { frontend, .. } => Self::Verdicts(Scope::of(frontend)),
            model::Element::Endpoint { list, .. } => Self::Endpoints(list),
            model::Element::SharedEndpoint { list, .. } => Self::Shared(list),
            model::Element::ClusterIp(_) => Self::ClusterIps,
            model::Element::Hairpin(_) => Self::Hairpins,
        }
    }

    pub fn with_set<T>(self, work: impl FnOnce(&Set) -> T) -> T {
        match self {
            Self::Endpoints(list) => work(endpoints(list)),
            Self::Shared(list) => work(&shared(&shared_name(list))),
            Self::Verdicts(scope) => work(verdicts(scope)),
            Self::ClusterIps => work(&CLUSTER_IPS),
            Self::Hairpins => work(&HAIRPINS),
        }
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
        model::Element::SharedEndpoint { list, index, endpoint } => {
            Element { key: Value::EMPTY.protocol(list.protocol).number(index), data: Data::Value(endpoint.into()) }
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
