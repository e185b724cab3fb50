//! The Service table's sets, and the model's elements in them.

use std::collections::{BTreeMap, HashMap};

use nodeweir_model::Frontend;
use nodeweir_model::services::{self as model, AffinityId, Diff, EndpointMap, Kind, List, Policy, Scope, ServiceRoute};

use super::{chains, invalid};
use crate::nft::Field::{self, Destination, Port, Source};
use crate::nft::{Batch, Data, Element, Holds, Set, Value};

const NUMBER: Field = Field::constant(0);
const BY_ADDRESS: &[Field] = &[Destination, Field::Protocol, Port, NUMBER];
const BY_NODE_PORT: &[Field] = &[Field::Protocol, Port, NUMBER];
const BY_INDEX: &[Field] = &[Field::Protocol, NUMBER];

const ADDRESSES: Set = Set::new("addresses", &[Destination, Field::Protocol, Port], Holds::Verdicts);
const NODE_PORTS: Set = Set::new("node-ports", &[Field::Protocol, Port], Holds::Verdicts);
pub const CLUSTER_IPS: Set = Set::new("cluster-ips", &[Destination], Holds::Keys);
pub const HAIRPINS: Set = Set::new("hairpins", &[Source, Destination], Holds::Keys);
pub const AFFINITY: Set =
    Set { limit: Some(1 << 20), ..Set::new("affinity", &[Source, NUMBER, NUMBER], Holds::Records) };

/// A set that is loaded with this many elements gets a fixed size.
const LARGE: usize = 8192;

/// The most elements that a load puts in each set. The default leaves every set to grow.
#[derive(Default)]
pub struct Sizes(HashMap<Home, usize>);

impl Sizes {
    pub fn of<'a>(routes: impl Iterator<Item = (Frontend, &'a ServiceRoute)>) -> Self {
        let mut sizes = HashMap::new();
        let mut add = |home, count| *sizes.entry(home).or_default() += count;
        for (frontend, ServiceRoute { kind, plan }) in routes {
            add(Home::Verdicts(Scope::of(frontend)), 1);
            for policy in [Policy::Cluster, Policy::Local].into_iter().filter(|_| !plan.shares_endpoints) {
                let list = List::of(frontend, policy, plan.endpoints(policy));
                add(Home::Endpoints(EndpointMap::Common(list)), list.count as usize);
            }
            if *kind == Kind::ClusterIp {
                add(Home::ClusterIps, 1);
                add(Home::Hairpins, plan.selection.hairpin.len());
            }
        }
        Self(sizes)
    }

    fn apply<'a>(&self, home: Home, set: Set<'a>) -> Set<'a> {
        self.0.get(&home).filter(|&&count| count >= LARGE).map_or(set, |&count| set.with_room_for(count))
    }

    /// The sets that every table has.
    pub fn fixed(&self) -> [Set<'static>; 7] {
        let [addresses, node_ports] = Scope::ALL.map(|scope| self.apply(Home::Verdicts(scope), *verdicts(scope)));
        [
            addresses,
            node_ports,
            self.apply(Home::ClusterIps, CLUSTER_IPS),
            self.apply(Home::Hairpins, HAIRPINS),
            AFFINITY,
            invalid::SERVERS,
            invalid::FRONTENDS,
        ]
    }

    pub fn add_map(&self, batch: &mut Batch, map: EndpointMap) {
        batch.add_set(&self.apply(Home::Endpoints(map), endpoints(map, &map_name(map))));
    }
}

pub fn verdicts(scope: Scope) -> &'static Set<'static> {
    match scope {
        Scope::Address => &ADDRESSES,
        Scope::NodePort => &NODE_PORTS,
    }
}

pub fn map_name(map: EndpointMap) -> String {
    match map {
        EndpointMap::Common(list) => format!("endpoints{}", suffix(list)),
        EndpointMap::Shared(list) => format!("endpoints-{}", list.id),
    }
}

/// The suffix in the names of a list's map and chain.
pub fn suffix(List { scope, policy, count }: List) -> String {
    let scope = if scope == Scope::NodePort { "-node-port" } else { "" };
    let policy = if policy == Policy::Local { "-local" } else { "" };
    format!("{scope}{policy}-{count}")
}

pub fn endpoints(map: EndpointMap, name: &str) -> Set<'_> {
    let key = match map {
        EndpointMap::Common(List { scope: Scope::Address, .. }) => BY_ADDRESS,
        EndpointMap::Common(List { scope: Scope::NodePort, .. }) => BY_NODE_PORT,
        EndpointMap::Shared(_) => BY_INDEX,
    };
    Set::new(name, key, Holds::Endpoints)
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
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Home {
    Endpoints(EndpointMap),
    Verdicts(Scope),
    ClusterIps,
    Hairpins,
}

impl Home {
    pub fn of(element: &model::Element) -> Self {
        match *element {
            model::Element::Verdict { frontend, .. } => Self::Verdicts(Scope::of(frontend)),
            model::Element::Endpoint { list, .. } => Self::Endpoints(EndpointMap::Common(list)),
            model::Element::SharedEndpoint { list, .. } => Self::Endpoints(EndpointMap::Shared(list)),
            model::Element::ClusterIp(_) => Self::ClusterIps,
            model::Element::Hairpin(_) => Self::Hairpins,
        }
    }

    pub fn with_set<T>(self, work: impl FnOnce(&Set) -> T) -> T {
        match self {
            Self::Endpoints(map) => work(&endpoints(map, &map_name(map))),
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
