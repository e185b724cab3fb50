//! The Service table's sets, and the model's elements in them.

use std::collections::BTreeMap;

use nodeweir_model::services::{
    self as model, Diff, EndpointMap, FrontendKind, List, Policy, PortNumber, Scope, ServiceRoute, Tag,
};
use nodeweir_model::{Frontend, Protocol};

use super::{handshakes, invalid, names};
use crate::nft::Field::{self, Destination, Port, Scratch, Source};
use crate::nft::{Batch, Data, Element, Holds, Set, Value};

const NUMBER: Field = Field::constant(0);
const BY_ADDRESS: &[Field] = &[Destination, Field::Protocol, Port, NUMBER];
const BY_NODE_PORT: &[Field] = &[Field::Protocol, Port, NUMBER];
const BY_INDEX: &[Field] = &[Field::Protocol, NUMBER];

const ADDRESSES: Set = Set::new("addresses", &[Destination, Field::Protocol, Port], Holds::Numbers);
const NODE_PORTS: Set = Set::new("node-ports", &[Field::Protocol, Port], Holds::Numbers);
pub const VERDICTS: Set = Set::new("classes", &[Scratch], Holds::Verdicts);
pub const CLUSTER_IPS: Set = Set::new("cluster-ips", &[Destination], Holds::Keys);
pub const HAIRPINS: Set = Set::new("hairpins", &[Source, Destination], Holds::Keys);

const SCHEDULED_ADDRESSES: Set = Set { name: "scheduled-addresses", ..ADDRESSES };
const SCHEDULED_NODE_PORTS: Set = Set { name: "scheduled-node-ports", ..NODE_PORTS };
const SLOTS: Set = Set::new("slots", &[Scratch, Scratch], Holds::Numbers);
const LOCAL_SLOTS: Set = Set { name: "slots-local", ..SLOTS };
/// `nft` would not restore a translation of the port by a key without the protocol.
const MEMBERS: Set = Set::new("members", &[Field::Protocol, Scratch, Scratch], Holds::Endpoints);
const LOCAL_MEMBERS: Set = Set { name: "members-local", ..MEMBERS };
/// The affinity records: from a client and a port's number to a tag.
pub const CLIENTS: Set =
    Set { limit: Some(1 << 20), ..Set::new("clients", &[Source, Scratch], Holds::RecordedNumbers) };

/// A set that is loaded with this many elements gets a fixed size.
const LARGE: usize = 8192;

/// The most elements that a load puts in each set. The default leaves every set to grow.
#[derive(Default)]
pub struct Sizes(BTreeMap<SetId, usize>);

impl Sizes {
    pub fn of<'a>(routes: impl Iterator<Item = (Frontend, &'a ServiceRoute)>) -> Self {
        let mut sizes = BTreeMap::new();
        let mut add = |set_id, count| *sizes.entry(set_id).or_default() += count;
        for (frontend, ServiceRoute { kind, plan }) in routes {
            add(SetId::Classes(Scope::of(frontend)), 1);
            for policy in Policy::ALL.into_iter().filter(|&policy| plan.uses(policy)) {
                let list = List::of(frontend, policy, plan.endpoints(policy));
                let count = list.count as usize;
                match plan.is_scheduled() {
                    false if plan.shares_endpoints => {}
                    false => add(SetId::Endpoints(EndpointMap::Common(list)), count),
                    true if *kind == FrontendKind::ClusterIp => {
                        add(SetId::Slots(policy), plan.scheduler.slots(count));
                        add(SetId::Members(policy), count);
                    }
                    true => {}
                }
            }
            add(SetId::Ports(Scope::of(frontend)), usize::from(plan.is_scheduled()));
            if *kind == FrontendKind::ClusterIp {
                add(SetId::ClusterIps, 1);
                add(SetId::Hairpins, plan.selection.hairpin.len());
            }
        }
        Self(sizes)
    }

    fn apply<'a>(&self, set_id: SetId, set: Set<'a>) -> Set<'a> {
        self.0.get(&set_id).filter(|&&count| count >= LARGE).map_or(set, |&count| set.with_room_for(count))
    }

    /// The sets that every table has.
    pub fn fixed(&self) -> Vec<Set<'static>> {
        let by_scope = Scope::ALL.map(|it| [(SetId::Classes(it), classes(it)), (SetId::Ports(it), ports(it))]);
        let by_policy = Policy::ALL.map(|it| [(SetId::Slots(it), slots(it)), (SetId::Members(it), members(it))]);
        let addresses = [(SetId::ClusterIps, &CLUSTER_IPS), (SetId::Hairpins, &HAIRPINS)];
        let sized = by_scope.into_iter().chain(by_policy).chain([addresses]).flatten();
        sized
            .map(|(set_id, set)| self.apply(set_id, *set))
            .chain([VERDICTS, CLIENTS, invalid::SERVERS, invalid::FRONTENDS])
            .chain(handshakes::SETS)
            .collect()
    }

    pub fn add_map(&self, batch: &mut Batch, map: EndpointMap) {
        batch.add_set(&self.apply(SetId::Endpoints(map), endpoints(map, &names::map(map))));
    }
}

pub fn classes(scope: Scope) -> &'static Set<'static> {
    [&ADDRESSES, &NODE_PORTS][scope as usize]
}

pub fn ports(scope: Scope) -> &'static Set<'static> {
    [&SCHEDULED_ADDRESSES, &SCHEDULED_NODE_PORTS][scope as usize]
}

pub fn slots(policy: Policy) -> &'static Set<'static> {
    [&SLOTS, &LOCAL_SLOTS][policy as usize]
}

pub fn members(policy: Policy) -> &'static Set<'static> {
    [&MEMBERS, &LOCAL_MEMBERS][policy as usize]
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
    let mut by_set = BTreeMap::<_, [Vec<&model::Element>; 2]>::new();
    for (side, elements) in [&diff.removed, &diff.added].into_iter().enumerate() {
        for element in elements {
            by_set.entry(SetId::of(element)).or_default()[side].push(element);
        }
    }
    for (set_id, [removed, added]) in by_set {
        set_id.with_set(|set| {
            batch.delete_elements(set, removed.into_iter().map(encode));
            batch.add_elements(set, added.into_iter().map(encode));
        });
    }
}

/// The set that an element is in.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum SetId {
    Endpoints(EndpointMap),
    Members(Policy),
    Slots(Policy),
    Ports(Scope),
    Verdicts,
    Classes(Scope),
    ClusterIps,
    Hairpins,
}

impl SetId {
    pub fn of(element: &model::Element) -> Self {
        match *element {
            model::Element::Class { frontend, .. } => Self::Classes(Scope::of(frontend)),
            model::Element::Verdict { .. } => Self::Verdicts,
            model::Element::Endpoint { list, .. } => Self::Endpoints(EndpointMap::Common(list)),
            model::Element::SharedEndpoint { list, .. } => Self::Endpoints(EndpointMap::Shared(list)),
            model::Element::Port { frontend, .. } => Self::Ports(Scope::of(frontend)),
            model::Element::Slot { policy, .. } => Self::Slots(policy),
            model::Element::Member { policy, .. } => Self::Members(policy),
            model::Element::ClusterIp(_) => Self::ClusterIps,
            model::Element::Hairpin(_) => Self::Hairpins,
        }
    }

    pub fn with_set<T>(self, work: impl FnOnce(&Set) -> T) -> T {
        match self {
            Self::Endpoints(map) => work(&endpoints(map, &names::map(map))),
            Self::Members(policy) => work(members(policy)),
            Self::Slots(policy) => work(slots(policy)),
            Self::Ports(scope) => work(ports(scope)),
            Self::Verdicts => work(&VERDICTS),
            Self::Classes(scope) => work(classes(scope)),
            Self::ClusterIps => work(&CLUSTER_IPS),
            Self::Hairpins => work(&HAIRPINS),
        }
    }
}

pub fn member(protocol: Protocol, port: PortNumber, tag: Tag) -> Value {
    Value::EMPTY.protocol(protocol).number(port.0).number(tag.0)
}

pub fn encode(element: &model::Element) -> Element {
    let number = |number| Value::EMPTY.number(number);
    let pair = |key, value| Element { key, data: Data::Value(value) };
    match *element {
        model::Element::Class { frontend, class } => pair(frontend.into(), number(class.0)),
        model::Element::Verdict { class, ref step } => {
            Element { key: number(class.0), data: Data::Verdict(names::verdict(step)) }
        }
        model::Element::Endpoint { frontend, index, endpoint, .. } => {
            pair(Value::from(frontend).number(index), endpoint.into())
        }
        model::Element::SharedEndpoint { list, index, endpoint } => {
            pair(Value::EMPTY.protocol(list.protocol).number(index), endpoint.into())
        }
        model::Element::Port { frontend, port } => pair(frontend.into(), number(port.0)),
        model::Element::Slot { port, index, tag, .. } => pair(number(port.0).number(index), number(tag.0)),
        model::Element::Member { port, protocol, tag, endpoint, .. } => {
            pair(member(protocol, port, tag), endpoint.into())
        }
        model::Element::ClusterIp(ip) => Element::key(ip.into()),
        model::Element::Hairpin(ip) => Element::key(Value::from(ip).ip(ip)),
    }
}
