//! What a Service may cost, and what becomes of one that is refused. The large cases are never built.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};

use nodeweir_model::arbitrary::{ready_endpoint, seeded};
use nodeweir_model::services::*;
use nodeweir_model::{Family, Frontend, Protocol};
use proptest::collection::{btree_map, btree_set, vec};
use proptest::prelude::*;

fn address(network: u8, host: u32) -> IpAddr {
    Ipv4Addr::from_bits(u32::from(network) << 24 | host).into()
}

fn service(number: u32, ports: impl IntoIterator<Item = u16>, external_ips: u32) -> Option<Service> {
    let port =
        |port: u16| ServicePort { name: port.to_string().into(), protocol: Protocol::Tcp, port, node_port: None };
    Some(Service {
        cluster_ips: [address(10, number)].into(),
        external_ips: (0..external_ips).map(|host| address(11, number << 16 | host)).collect(),
        ports: ports.into_iter().map(port).collect(),
        ..Service::default()
    })
}

fn slice(service: &Name, ports: impl IntoIterator<Item = u16>, hosts: std::ops::Range<u32>) -> Option<Slice> {
    let port = |port: u16| SlicePort { name: port.to_string().into(), protocol: Protocol::Tcp, port };
    let endpoint = |host| ready_endpoint(address(12, host), Locality::Elsewhere);
    let ports = ports.into_iter().map(port).collect();
    let endpoints = hosts.map(endpoint).collect();
    Some(Slice { service: service.clone(), family: Family::V4, ports, endpoints })
}

fn set(planner: &mut Planner, name: &Name, number: u32, [ports, external_ips, endpoints]: [u16; 3]) {
    planner.set_service(name.clone(), service(number, 0..ports, external_ips.into()));
    planner.set_slice(name.clone(), slice(name, 0..ports, 0..endpoints.into()));
}

fn refused(planner: &mut Planner) -> Vec<String> {
    while planner.has_more() {
        planner.plan();
    }
    planner.refusals().map(|refusal| refusal.object.to_string()).collect()
}

#[test]
fn a_services_addresses_share_its_endpoints() {
    let mut planner = Planner::default();
    let mut layout = Layout::new(Masquerade::Never);
    let name = Name::new("a", "x");
    let mut commit =
        |planner: &mut Planner| layout.update(planner.plan().routes.iter().map(|it| (it.0, it.1.as_ref())));
    set(&mut planner, &name, 1, [100, 100, 1000]);
    assert_eq!(commit(&mut planner).added.len(), 100 * 101 + 100 * 1000 + (100 * 2 + 2) + 1);
    planner.set_slice(name.clone(), slice(&name, 0..100, 1..1001));
    let diff = commit(&mut planner);
    assert_eq!((diff.removed.len(), diff.added.len(), diff.chains.len()), (100, 100, 0));
}

#[test]
fn a_services_ports_and_addresses_share_its_source_ranges() {
    let mut planner = Planner::default();
    let name = Name::new("a", "x");
    let load_balancer_ips = (0..10).map(|host| address(14, host)).collect();
    let source_ranges = (0..40_000).map(|host| address(13, 2 * host).into()).collect();
    planner
        .set_service(name.clone(), service(1, 0..100, 0).map(|it| Service { load_balancer_ips, source_ranges, ..it }));
    planner.set_slice(name.clone(), slice(&name, 0..100, 0..3));
    let diff = Layout::new(Masquerade::Never).update(planner.plan().routes.iter().map(|it| (it.0, it.1.as_ref())));
    assert_eq!((planner.refusals().len(), diff.source_ranges.len(), diff.chains.len()), (0, 1, 3));
}

#[test]
fn every_product_is_bounded() {
    let name = Name::new("a", "x");
    let ranges = |count| (0..count).map(|host| address(13, 2 * host).into()).collect();
    let balanced = |ranges, it| Service { load_balancer_ips: [address(14, 1)].into(), source_ranges: ranges, ..it };
    let sticky = |it| Service { affinity_seconds: Some(1), ..it };
    for (service, ports, endpoints) in [
        (service(1, 0..10_000, 10_000), 0, 0),
        (service(1, 0..10_000, 0), 10_000, 50_000),
        (service(1, 0..100, 0).map(sticky), 100, 1000),
        (service(1, 0..1, 0).map(|it| balanced(ranges(50_000), it)), 0, 0),
    ] {
        let mut planner = Planner::default();
        planner.set_service(name.clone(), service);
        planner.set_slice(name.clone(), slice(&name, 0..ports, 0..endpoints));
        let changes = planner.plan();
        assert_eq!((changes.routes.len(), changes.refusals.len()), (0, 1));
    }
}

#[test]
fn a_full_namespace_or_node_refuses_only_the_greedy_and_only_until_there_is_room() {
    let mut planner = Planner::default();
    // Each costs just under 199,000 elements.
    let large = |planner: &mut Planner, namespace: &str, number: u32| {
        let name = Name::new(namespace, &number.to_string());
        set(planner, &name, number, [100, 0, 1785]);
    };
    (0..6).for_each(|number| large(&mut planner, "a", number));
    (6..16).for_each(|number| large(&mut planner, if number < 11 { "b" } else { "c" }, number));
    assert_eq!(refused(&mut planner), ["a/5"]);
    large(&mut planner, "d", 16);
    set(&mut planner, &Name::new("e", "modest"), 17, [10, 0, 900]);
    set(&mut planner, &Name::new("f", "modest"), 18, [9, 0, 900]);
    set(&mut planner, &Name::new("g", "modest"), 19, [9, 0, 900]);
    set(&mut planner, &Name::new("h", "modest"), 20, [9, 0, 900]);
    assert_eq!(refused(&mut planner), ["a/5", "d/16"]);
    (0..3).for_each(|number| planner.set_service(Name::new("a", &number.to_string()), None));
    assert_eq!(refused(&mut planner), [""; 0]);
}

#[test]
fn a_small_change_waits_for_one_large_change_at_most() {
    let mut planner = Planner::default();
    let bystander = Name::new("b", "small");
    (0..4).for_each(|number| set(&mut planner, &Name::new("a", &number.to_string()), number, [20, 0, 1000]));
    (4..100).for_each(|number| set(&mut planner, &Name::new("a", &number.to_string()), number, [4, 0, 1000]));
    let mut turns = 0;
    while planner.has_more() && turns < 6 {
        set(&mut planner, &bystander, 200, [1, 0, turns + 1]);
        let two = [planner.plan_a_turn(), planner.plan_a_turn()].map(|changes| changes.routes);
        assert!(two.iter().flatten().flat_map(|it| &it.1).any(|route| route.plan.service == bystander));
        assert!(two.iter().all(|routes| routes.len() <= 20));
        turns += 1;
    }
    assert_eq!((turns, refused(&mut planner).len(), planner.routes().count()), (6, 0, 4 * 20 + 96 * 4 + 1));
}

#[derive(Clone, Debug)]
enum Step {
    Spec { ports: Vec<u16>, too_large: bool },
    Endpoint(u32),
    Delete,
    Plan { kernel_refuses: bool },
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        3 => (btree_set(0..3_u16, 1..4), any::<bool>()).prop_map(|(ports, too_large)| Step::Spec { ports: ports.into_iter().collect(), too_large }),
        2 => (0..3_u32).prop_map(Step::Endpoint),
        1 => Just(Step::Delete),
        4 => prop::bool::weighted(0.2).prop_map(|kernel_refuses| Step::Plan { kernel_refuses }),
    ]
}

/// A spec and its slice.
#[derive(Clone, Debug)]
struct Version {
    /// Each with whether it is ready, and whether it runs here.
    endpoints: BTreeMap<u32, (bool, bool)>,
    clients: BTreeSet<u32>,
    is_local: bool,
    /// So many that they alone are past the limit.
    has_many_ranges: bool,
}

impl Version {
    fn apply(&self, planner: &mut Planner, name: &Name, too_large: bool) {
        let padding = (100..50_100).filter(|_| too_large && self.has_many_ranges && !self.clients.is_empty());
        let spec =
            service(1, (0..1).chain((100..400).filter(|_| too_large)), 200 * u32::from(too_large)).map(|it| Service {
                load_balancer_ips: [address(14, 1)].into(),
                source_ranges: self
                    .clients
                    .iter()
                    .copied()
                    .chain(padding)
                    .map(|it| address(13, 2 * it).into())
                    .collect(),
                external_policy: if self.is_local { Policy::Local } else { Policy::Cluster },
                has_other_balancer: false,
                health_check_port: self.is_local.then_some(30_000),
                ..it
            });
        let endpoint = |(&host, &(ready, is_here)): (&u32, &(bool, bool))| {
            let runs: Locality = if is_here { Locality::Here } else { Locality::Elsewhere };
            Endpoint { ready, serving: ready, ..ready_endpoint(address(12, host), runs) }
        };
        let endpoints = self.endpoints.iter().map(endpoint).collect();
        planner.set_service(name.clone(), spec);
        planner.set_slice(name.clone(), slice(name, 0..1, 0..0).map(|it| Slice { endpoints, ..it }));
    }

    fn ready(&self, policy: Policy) -> Vec<IpAddr> {
        let usable = self.endpoints.iter().filter(|&(_, &(ready, here))| ready && (here || policy == Policy::Cluster));
        usable.map(|(&host, _)| address(12, host)).collect()
    }
}

fn version() -> impl Strategy<Value = Version> {
    let endpoints = btree_map(0..6_u32, (prop::bool::weighted(0.7), any::<bool>()), 0..5);
    (endpoints, btree_set(0..4_u32, 0..3), any::<bool>(), prop::bool::weighted(0.1)).prop_map(
        |(endpoints, clients, is_local, has_many_ranges)| Version { endpoints, clients, is_local, has_many_ranges },
    )
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn a_refused_service_allows_no_more_than_its_objects_do_and_grows_no_larger(good in version(), later in vec(version(), 1..4)) {
        let mut planner = Planner::default();
        let name = Name::new("a", "x");
        good.apply(&mut planner, &name, false);
        let mut health_checks: Vec<HealthCheck> = planner.plan().health_checks.pop().map(|it| it.1).unwrap_or_default();
        let room: usize = good.ready(Policy::Cluster).len();
        for version in later {
            version.apply(&mut planner, &name, true);
            health_checks = planner.plan().health_checks.pop().map_or(health_checks, |it| it.1);
            prop_assert!(planner.refusal(&name).is_some());
            let balancer = Frontend::Address { ip: address(14, 1), protocol: Protocol::Tcp, port: 0 };
            let plan: &PortPlan = &planner.route(balancer).unwrap().plan;
            for policy in Policy::ALL {
                let ready: Vec<IpAddr> = version.ready(policy);
                prop_assert!(plan.endpoints(policy).iter().all(|it| ready.contains(&it.ip())));
                prop_assert_eq!(plan.endpoints(policy).len(), ready.len().min(room));
            }
            let local: Option<usize> = version.is_local.then(|| plan.endpoints(Policy::Local).len());
            prop_assert_eq!(health_checks.first().map(|it| it.local_endpoints), local);
            prop_assert_eq!(plan.external_policy == Policy::Local, version.is_local);
            for client in 0..4 {
                let is_admitted: bool = plan.source_ranges.as_ref().is_none_or(|it| it.admits(address(13, 2 * client)));
                let is_allowed: bool = version.clients.is_empty() || version.clients.contains(&client);
                let may_lack_room: bool = version.has_many_ranges && !good.clients.contains(&client);
                prop_assert!(is_admitted == is_allowed || is_allowed && may_lack_room);
            }
        }
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn change_refusal_and_deletion_in_any_order_leave_the_current_endpoint_on_the_last_good_ports_still_asked_for(steps in vec(step(), 1..25)) {
        let mut planner = Planner::default();
        let name = Name::new("a", "x");
        planner.set_slice(name.clone(), slice(&name, 0..3, 0..1));
        // Each port's endpoint: as the planner has told it, and as it should be.
        let mut told = BTreeMap::<Frontend, ServiceRoute>::new();
        let mut expected = BTreeMap::<u16, u32>::new();
        let mut spec = None::<(Vec<u16>, bool)>;
        let mut endpoint = 0;
        let mut changed = false;
        for step in steps.into_iter().chain([Step::Delete, Step::Plan { kernel_refuses: false }]) {
            match step {
                Step::Spec { ports, too_large } => {
                    let padding = (100..400).filter(|_| too_large);
                    planner.set_service(name.clone(), service(1, ports.iter().copied().chain(padding), 200 * u32::from(too_large)));
                    changed |= spec.replace((ports.clone(), too_large)) != Some((ports, too_large));
                }
                Step::Endpoint(host) => {
                    changed |= planner.set_slice(name.clone(), slice(&name, 0..3, host..host + 1));
                    endpoint = host;
                }
                Step::Delete => {
                    planner.set_service(name.clone(), None);
                    spec = None;
                    expected = BTreeMap::new();
                }
                Step::Plan { kernel_refuses } => {
                    let mut routes = planner.plan().routes;
                    if let Some((ports, too_large)) = spec.as_ref().filter(|_| std::mem::take(&mut changed)) {
                        if kernel_refuses && !too_large {
                            planner.revert_refused(nodeweir_model::Refusal { object: name.clone(), cause: String::new() });
                            routes.extend(planner.plan().routes);
                        }
                        expected.retain(|port, _| ports.contains(port));
                        expected.values_mut().for_each(|host| *host = endpoint);
                        expected.extend(ports.iter().map(|&port| (port, endpoint)).filter(|_| !too_large && !kernel_refuses));
                        prop_assert_eq!(planner.refusal(&name).is_some(), *too_large || kernel_refuses);
                    }
                    for (frontend, route) in routes {
                        told.remove(&frontend);
                        told.extend(route.map(|route| (frontend, route)));
                    }
                    let served: Vec<_> = told.iter().map(|(at, route)| (at.port(), route.plan.endpoints(Policy::Cluster)[0].ip())).collect();
                    prop_assert_eq!(served, expected.iter().map(|(&port, &host)| (port, address(12, host))).collect::<Vec<_>>());
                }
            }
        }
        prop_assert_eq!((told.len(), planner.refusals().len(), planner.has_more()), (0, 0, false));
    }
}

#[test]
fn a_change_of_the_reserved_ranges_replans_only_the_services_that_it_concerns() {
    let mut planner = Planner::default();
    for (number, external_ips) in [(1, 0), (2, 1), (3, 1)] {
        set(&mut planner, &Name::new("a", &number.to_string()), number, [1, external_ips, 1]);
    }
    planner.plan();
    let ranges: [ipnet::IpNet; 3] = ["fd00::/64", "11.2.0.0/16", "10.0.0.0/8"].map(|range| range.parse().unwrap());
    for (ranges, is_served) in [(&ranges[..], false), (&[], true)] {
        planner.set_reserved_ranges(ranges.iter().copied());
        let changes: ServiceChanges = planner.plan();
        let routes: Vec<_> = changes.routes.iter().map(|(at, route)| (at.ip().unwrap(), route.is_some())).collect();
        assert_eq!(routes, [(address(10, 2), true), (address(11, 2 << 16), is_served)]);
        assert_eq!(planner.refused_ips().len(), usize::from(!is_served));
    }
}
