//! Random inputs for property tests. They are drawn from small pools, so that they often collide.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr};

use proptest::collection::{btree_set, vec};
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::services::{
    AskedScheduler, Endpoint, LocalNode, Locality, Name, Planner, Policy, Scheduler, Service, ServicePort, Slice,
    SlicePort,
};
use crate::{Family, Protocol};

/// The same cases in every run.
pub fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

/// Bytes in which small lengths are common, so that a parser gets past its first header.
pub fn noise(most: usize) -> impl Strategy<Value = Vec<u8>> {
    vec(prop_oneof![6 => Just(0), 3 => 0..40_u8, 1 => any::<u8>()], 0..most)
}

#[derive(Clone, Debug)]
pub enum Change {
    Service(Name, Option<Service>),
    Slice(Name, Option<Slice>),
    Node(LocalNode),
}

impl Change {
    pub fn apply(&self, planner: &mut Planner) {
        match self.clone() {
            Self::Service(name, service) => planner.set_service(name, service),
            Self::Slice(name, slice) => _ = planner.set_slice(name, slice),
            Self::Node(node) => planner.set_node(node),
        }
    }

    /// A planner that has seen only the last version of each object.
    pub fn outcome<'a>(changes: impl Iterator<Item = &'a Self>) -> Planner {
        let key = |change: &'a Self| match change {
            Self::Slice(name, _) => (0, Some(name)),
            Self::Service(name, _) => (1, Some(name)),
            Self::Node(_) => (2, None),
        };
        let last: BTreeMap<_, _> = changes.map(|change| (key(change), change)).collect();
        let mut planner = Planner::default();
        last.values().for_each(|change| change.apply(&mut planner));
        planner.plan();
        planner
    }
}

pub fn change() -> impl Strategy<Value = Change> {
    prop_oneof![
        4 => (name(4), option::weighted(0.85, service())).prop_map(|(name, service)| Change::Service(name, service)),
        6 => (name(8), option::weighted(0.85, slice())).prop_map(|(name, slice)| Change::Slice(name, slice)),
        1 => (option::of(zone()), vec(frontend_ip(), 0..2)).prop_map(|(zone, addresses)| {
            Change::Node(LocalNode { zone, node_port_addresses: addresses.clone(), addresses, protected_addresses: Vec::new() })
        }),
    ]
}

pub fn ip(family: Family, network: u8, host: u8) -> IpAddr {
    match family {
        Family::V4 => [10, network, 0, host].into(),
        Family::V6 => Ipv6Addr::new(0xfd00, network.into(), 0, 0, 0, 0, 0, host.into()).into(),
    }
}

/// It has no hints.
pub fn ready_endpoint(ip: IpAddr, runs: Locality) -> Endpoint {
    Endpoint {
        ip,
        ready: true,
        serving: true,
        terminating: false,
        runs,
        node_hint: Locality::Unstated,
        zone_hints: [].into(),
    }
}

fn name(count: u8) -> impl Strategy<Value = Name> {
    (0..count).prop_map(|number| Name::new("default", &number.to_string()))
}

fn zone() -> impl Strategy<Value = Box<str>> {
    select(&["east", "west"][..]).prop_map(Into::into)
}

fn frontend_ip() -> impl Strategy<Value = IpAddr> {
    (select(&Family::ALL[..]), 1..5_u8).prop_map(|(family, host)| ip(family, 96, host))
}

fn port_name(protocol: Protocol) -> Box<str> {
    protocol.name().into()
}

prop_compose! {
    fn service()(
        (created, host, dual) in (0..3_i64, 1..5_u8, any::<bool>()),
        (external_ips, load_balancer_ips) in (vec(frontend_ip(), 0..3), vec(frontend_ip(), 0..2)),
        sources in vec(frontend_ip(), 0..2),
        protocols in btree_set(select(&[Protocol::Tcp, Protocol::Udp][..]), 1..3),
        (port, node_port) in (80..82_u16, option::of(80..83_u16)),
        policies in [select(&[Policy::Cluster, Policy::Local][..]), select(&[Policy::Cluster, Policy::Local][..])],
        affinity_seconds in option::weighted(0.25, 10..12_u32),
        scheduler in prop_oneof![Just(Scheduler::Random), select(&Scheduler::ALL[..])],
    ) -> Service {
        let port = |protocol| ServicePort { name: port_name(protocol), protocol, port, node_port };
        Service {
            created,
            cluster_ips: Family::ALL.iter().take(1 + usize::from(dual)).map(|&family| ip(family, 96, host)).collect(),
            external_ips: external_ips.into(),
            load_balancer_ips: load_balancer_ips.into(),
            source_ranges: sources.into_iter().map(Into::into).collect(),
            ports: protocols.into_iter().map(port).collect(),
            internal_policy: policies[0],
            external_policy: policies[1],
            affinity_seconds,
            scheduler: AskedScheduler::Known(scheduler),
            health_check_port: node_port,
            has_other_balancer: false,
        }
    }
}

pub fn slice() -> impl Strategy<Value = Slice> {
    // Now and then, enough endpoints for a port to get a map of its own.
    let crowd = prop_oneof![9 => Just(0), 1 => 130..140_u8];
    (name(4), select(&Family::ALL[..]), 8080..8082_u16, crowd).prop_flat_map(|(service, family, port, crowd)| {
        let crowded = move |mut endpoints: Vec<Endpoint>| {
            let first = endpoints.first().cloned();
            endpoints
                .extend((0..crowd).filter_map(|host| Some(Endpoint { ip: ip(family, 245, host), ..first.clone()? })));
            endpoints
        };
        vec(endpoint(family), 0..6).prop_map(crowded).prop_map(move |endpoints| Slice {
            service: service.clone(),
            family,
            ports: [Protocol::Tcp, Protocol::Udp]
                .map(|protocol| SlicePort { name: port_name(protocol), protocol, port })
                .into(),
            endpoints: endpoints.into(),
        })
    })
}

prop_compose! {
    fn endpoint(family: Family)(
        host in 1..8_u8,
        (ready, serving, terminating) in (prop::bool::weighted(0.7), any::<bool>(), prop::bool::weighted(0.3)),
        places in vec(select(&[Locality::Here, Locality::Elsewhere, Locality::Unstated][..]), 2),
        zone_hints in vec(zone(), 0..3),
    ) -> Endpoint {
        Endpoint { ip: ip(family, 244, host), ready, serving, terminating, runs: places[0], node_hint: places[1], zone_hints: zone_hints.into() }
    }
}
