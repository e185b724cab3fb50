//! Reads EgressAddresses, and words their status.

use std::net::IpAddr;

use ipnet::IpNet;
use nodeweir_model::directory::{Requirement, Selector};
use nodeweir_model::egress::{Conflict, EgressAddress, Record, Status};
use nodeweir_model::load_balancer::Condition;
use nodeweir_model::{Family, IPV6_LINK_LOCAL, PerFamily};

use crate::options::{parse_ip, parse_range};
use crate::sources::api::conditions::condition;
use crate::sources::api::convert::{Problems, created, name};
use crate::sources::api::objects::custom::{Announcement, StatusCondition};
use crate::sources::api::objects::egress_address::{EgressAddressStatus, GatewayStatus};
use crate::sources::api::{Query, objects, pods, queries};

const READY: &str = "Ready";
const OUTRANKED: &str = "Outranked";

pub fn query() -> Query<objects::EgressAddress, EgressAddress> {
    Query::new("egressaddresses", |object, _| Some(convert(object))).custom(Vec::new())
}

/// The object's status reports what is malformed.
fn convert(object: objects::EgressAddress) -> EgressAddress {
    let name = name(&object).name().to_owned();
    let version = queries::version(&object);
    let created = created(&object);
    let objects::EgressAddress { metadata, spec, status } = object;
    let mut problems = Problems::default();
    // No label has an empty key. To select all instead would cut off every pod.
    let nothing = || Selector(vec![Requirement { key: "".into(), values: Vec::new(), wanted: true }]);
    let mut select = |labels| pods::selector(labels, &mut problems).unwrap_or_else(nothing);
    let namespaces = select(spec.namespace_selector);
    let pods = select(spec.pod_selector);
    let nodes = select(spec.node_selector);
    let addresses = addresses(spec.addresses, &mut problems);
    let named = spec.destinations.len();
    let mut destinations: Vec<IpNet> = problems.parse_all("destinations", spec.destinations, parse_range);
    // A range that we cannot read may be any.
    if named == 0 || destinations.len() < named {
        destinations = Family::ALL.map(Family::everything).into();
    }
    EgressAddress {
        name,
        version,
        generation: metadata.generation.unwrap_or_default(),
        created,
        addresses,
        namespaces,
        pods,
        destinations: destinations.iter().map(IpNet::trunc).collect(),
        nodes,
        floats: spec.announce.contains(&Announcement::L2),
        uses_bgp: spec.announce.contains(&Announcement::Bgp),
        flaw: problems.0.into_iter().next(),
        status: status.map(read_status).unwrap_or_default(),
    }
}

fn addresses(texts: Vec<String>, problems: &mut Problems) -> PerFamily<Option<IpAddr>> {
    let mut addresses = PerFamily::<Option<IpAddr>>::default();
    for address in problems.parse_all("addresses", texts, parse_ip) {
        let is_of_link = match address {
            IpAddr::V4(address) => address.is_link_local() || address.is_broadcast(),
            IpAddr::V6(_) => IPV6_LINK_LOCAL.contains(&address),
        };
        if is_of_link || address.is_unspecified() || address.is_loopback() || address.is_multicast() {
            problems.0.push(format!("addresses: no packet can leave a node with {address}"));
        } else if addresses[Family::of(address)].replace(address).is_some() {
            problems.0.push(format!("addresses: there are two of {}", Family::of(address)));
        }
    }
    addresses
}

fn read_status(EgressAddressStatus { ipv4, ipv6, conditions }: EgressAddressStatus) -> Status {
    let record = |status: &Option<GatewayStatus>| {
        let GatewayStatus { address, gateway, fixed, lost, outranked_by, shared_pod } = status.clone()?;
        let conflict = outranked_by.zip(shared_pod).map(|(winner, pod)| Conflict { winner, pod });
        Some(Record { address: address.parse().ok()?, gateway, is_fixed: fixed, is_lost: lost, conflict })
    };
    let ready = conditions.into_iter().find(|condition| condition.kind == READY).unwrap_or_default();
    Status {
        generation: ready.observed_generation.unwrap_or_default(),
        records: PerFamily::from_fn(|family| record(if family == Family::V4 { &ipv4 } else { &ipv6 })),
        fault: (ready.status != "True").then_some(ready.message),
    }
}

pub fn write_status(object: &EgressAddress, status: &Status) -> EgressAddressStatus {
    let gateway = |family: Family| {
        status.records[family].clone().map(|record| GatewayStatus {
            address: record.address.to_string(),
            gateway: record.gateway,
            fixed: record.is_fixed,
            lost: record.is_lost,
            outranked_by: record.conflict.as_ref().map(|conflict| conflict.winner.clone()),
            shared_pod: record.conflict.map(|conflict| conflict.pod),
        })
    };
    let message = status.fault.clone().unwrap_or_else(|| "each address has a gateway".into());
    let unready = if object.flaw.is_some() { "Invalid" } else { "NoGateway" };
    let ready = condition(READY, &Condition { is_met: status.fault.is_none(), message }, ["HasGateway", unready]);
    let message = status.conflict().map_or("no other EgressAddress takes its traffic".into(), |it| {
        format!("EgressAddress {} also selects pod {}, and goes first for some or all destinations", it.winner, it.pod)
    });
    let outranked =
        condition(OUTRANKED, &Condition { is_met: status.conflict().is_some(), message }, ["SharedPod", "NoSharedPod"]);
    let observed = |condition| StatusCondition { observed_generation: Some(status.generation), ..condition };
    EgressAddressStatus {
        ipv4: gateway(Family::V4),
        ipv6: gateway(Family::V6),
        conditions: vec![observed(ready), observed(outranked)],
    }
}
