//! The allocator of load balancer addresses, with several leaders, stale watches and crashes.

mod store;

use std::collections::BTreeMap;
use std::net::IpAddr;

use nodeweir_model::arbitrary::seeded;
use nodeweir_model::directory::{Labels, Requirement, Selector};
use nodeweir_model::load_balancer::{Addresses, Applicant, Asked, NodeAddresses, Pool, Request};
use nodeweir_model::services::Name;
use nodeweir_model::{Family, Protocol};
use proptest::collection::vec;
use proptest::prelude::*;
use store::{Job, Store, Write};

/// Its namespace is the only one that the pool `private` selects.
const INSIDER: u8 = 0;
const NODE: u8 = 2;

fn address(number: u8) -> IpAddr {
    [192, 0, 2, number].into()
}

fn name(service: u8) -> Name {
    Name::new(if service == INSIDER { "inside" } else { "outside" }, &service.to_string())
}

fn set_pool(store: &mut Store, name: &str, first: u8, last: u8, namespaces: Selector) {
    let mut addresses = Addresses::default();
    addresses.add_range(address(first), address(last)).unwrap();
    let version = store.next_version();
    let new = || Pool { created: version as i64, auto_assign: true, namespaces, ..Pool::default() };
    let pool = store.now.pools.entry(Name::new("", name)).or_insert_with(new);
    pool.version = version;
    pool.addresses = addresses;
    pool.condition = None;
}

/// Three addresses are for all, since one of the four is a Node's, and one more is for the insider.
fn cluster() -> Store {
    let mut store = Store::default();
    store.now.namespaces = ["inside", "outside"].map(|it| (Name::new("", it), Labels::new([(it, "")]))).into();
    store.now.nodes.insert(Name::new("", "a"), NodeAddresses { own: vec![address(NODE)], ..NodeAddresses::default() });
    set_pool(&mut store, "public", 1, 4, Selector::default());
    let inside = Requirement { key: "inside".into(), values: Vec::new(), wanted: true };
    set_pool(&mut store, "private", 5, 5, Selector(vec![inside]));
    store
}

/// Services with the same port cannot share.
fn set_service(store: &mut Store, service: u8, asks: Option<u8>, sharing_key: Option<&str>) {
    let version = store.next_version();
    let new = || Applicant { uid: version.to_string(), created: version as i64, ..Applicant::default() };
    let applicant = store.now.services.entry(name(service)).or_insert_with(new);
    applicant.version = version;
    applicant.request = Some(Request {
        families: vec![Family::V4],
        needs_all_families: true,
        asked: Ok(Asked { addresses: asks.map(address).into_iter().collect(), pool: None }),
        sharing_key: sharing_key.map(Into::into),
        ports: [(Protocol::Tcp, u16::from(service % 3))].into(),
        local_pods: None,
    });
}

/// Services 3 and up share, always under one key.
fn key_of(service: u8) -> Option<&'static str> {
    (service >= 3).then_some("key")
}

fn is_safe(store: &Store) {
    let mut users: BTreeMap<IpAddr, Vec<u8>> = BTreeMap::new();
    for (name, service) in &store.now.services {
        for &address in &service.addresses {
            users.entry(address).or_default().push(name.name().parse().unwrap());
            assert!(store.now.leases[&address].holders.iter().any(|holder| holder.uid == service.uid));
        }
    }
    for (given, services) in users {
        let may_share = |one: &u8, other: &u8| key_of(*one.min(other)).is_some() && one % 3 != other % 3;
        assert!(services.iter().all(|one| services.iter().all(|other| one == other || may_share(one, other))));
        assert!(given != address(NODE) && given <= address(5), "{given} is given out");
        assert!(given != address(5) || services == [INSIDER]);
    }
}

#[derive(Clone, Debug)]
enum Step {
    Ask(u8, Option<u8>),
    Delete(u8),
    Plan([usize; 3]),
    /// The next request of one of the jobs that any leader has ever planned.
    Write(usize),
}

fn step() -> impl Strategy<Value = Step> {
    let lag = || prop_oneof![Just(0), 0..12_usize];
    prop_oneof![
        2 => (0..7_u8, proptest::option::of(1..7_u8)).prop_map(|(service, asks)| Step::Ask(service, asks)),
        1 => (0..7_u8).prop_map(Step::Delete),
        3 => [lag(), lag(), lag()].prop_map(Step::Plan),
        12 => (0..100_usize).prop_map(Step::Write),
    ]
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn no_address_goes_to_two_services_and_none_is_lost(steps in vec(step(), 1..250)) {
        let mut store = cluster();
        let mut jobs: Vec<Job> = Vec::new();
        for step in steps {
            match step {
                Step::Ask(service, asks) => set_service(&mut store, service, asks, key_of(service)),
                Step::Delete(service) => {
                    store.next_version();
                    store.now.services.remove(&name(service));
                }
                Step::Plan(lags) => jobs.extend(store.plan(lags)),
                Step::Write(choice) => {
                    jobs.retain(|job| !job.is_empty());
                    if let Some(place) = choice.checked_rem(jobs.len()) {
                        store.step(&mut jobs[place]);
                    }
                }
            }
            is_safe(&store);
        }
        let before = store.now.services.clone();
        store.settle();
        is_safe(&store);
        for (address, lease) in &store.now.leases {
            assert!(lease.holders.iter().all(|holder| store.addresses(&holder.service).contains(address)));
        }
        let is_full = [1, 3, 4].iter().all(|&number| store.now.leases.contains_key(&address(number)));
        for (name, old) in before.iter().filter(|(_, it)| it.request.as_ref().unwrap().asked == Ok(Asked::default())) {
            assert!(old.addresses.is_empty() || old.addresses == store.addresses(name), "{name} has a new address");
            assert!(is_full || !store.addresses(name).is_empty(), "{name} is pending");
        }
    }
}

#[test]
fn addresses_are_adopted_and_of_two_services_with_one_the_older_keeps_it() {
    let mut store = cluster();
    for (service, has) in [(1, 4), (2, 4), (3, 3), (4, 3), (5, 99)] {
        set_service(&mut store, service, None, key_of(service));
        store.now.services.get_mut(&name(service)).unwrap().addresses = vec![address(has)];
    }
    store.settle();
    assert_eq!([1, 2, 3, 4, 5].map(|service| store.addresses(&name(service))[0]), [4, 1, 3, 3, 99].map(address));
    assert_eq!(store.now.services[&name(5)].condition, None);
}

#[test]
fn an_edit_that_overlaps_a_newer_pool_harms_neither_and_a_range_can_move_between_them() {
    let mut store = cluster();
    [INSIDER, 1].into_iter().for_each(|service| set_service(&mut store, service, None, None));
    let is_ready =
        |store: &Store| Vec::from_iter(store.now.pools.values().map(|it| it.condition.as_ref().unwrap().is_met));
    let has_kept =
        |store: &Store| assert_eq!([INSIDER, 1].map(|it| store.addresses(&name(it))[0]), [5, 1].map(address));
    store.settle();
    has_kept(&store);

    set_pool(&mut store, "public", 1, 5, Selector::default());
    store.settle();
    assert_eq!(is_ready(&store), [true, false]);
    has_kept(&store);

    set_pool(&mut store, "private", 6, 6, Selector::default());
    store.settle();
    assert_eq!(is_ready(&store), [true, true]);
    has_kept(&store);
}

fn numbers<const N: usize>(store: &mut Store, services: [u8; N]) -> [Vec<IpAddr>; N] {
    store.settle();
    services.map(|service| store.addresses(&name(service)).to_vec())
}

#[test]
fn a_status_that_is_never_written_or_is_cleared_costs_one_address_and_always_the_same() {
    let mut store = cluster();
    set_service(&mut store, 1, Some(3), None);
    store.settle();
    set_service(&mut store, 1, None, None);
    store.now.services.get_mut(&name(1)).unwrap().addresses.clear();
    for _ in 0..5 {
        for mut job in store.plan([0; 3]) {
            job.retain(|write| !matches!(write, Write::Status(_)));
            while store.step(&mut job) {}
        }
        assert_eq!(Vec::from_iter(store.now.leases.keys()), [&address(3)]);
    }
    assert_eq!(numbers(&mut store, [1]), [[address(3)]]);
}

#[test]
fn a_service_follows_its_pools_edit_but_waits_for_one_that_is_deleted_or_bad() {
    let mut store = cluster();
    let public = Name::new("", "public");
    let is_met = |store: &Store| store.now.services[&name(1)].condition.as_ref().unwrap().is_met;
    set_service(&mut store, 1, None, None);
    store.settle();
    set_pool(&mut store, "spare", 50, 59, Selector::default());
    store.now.pools.remove(&public);
    assert_eq!(numbers(&mut store, [1]), [[address(1)]]);
    assert!(!is_met(&store));

    set_pool(&mut store, "public", 1, 50, Selector::default());
    assert_eq!(numbers(&mut store, [1]), [[address(1)]]);
    set_pool(&mut store, "public", 1, 4, Selector::default());
    assert_eq!(numbers(&mut store, [1]), [[address(1)]]);
    assert!(is_met(&store));

    set_pool(&mut store, "public", 3, 4, Selector::default());
    assert_eq!(numbers(&mut store, [1]), [[address(50)]]);
}

#[test]
fn of_two_that_can_no_longer_share_the_one_that_has_changed_moves() {
    for changed in [3, 4] {
        let mut store = cluster();
        [3, 4].into_iter().for_each(|service| set_service(&mut store, service, None, Some("key")));
        assert_eq!(numbers(&mut store, [3, 4]), [[address(1)]; 2]);
        set_service(&mut store, changed, None, Some("other"));
        assert_eq!(numbers(&mut store, [changed, 7 - changed]), [[address(3)], [address(1)]]);
    }
}

#[test]
fn a_service_that_names_an_address_gets_it_before_an_older_one_that_does_not() {
    let mut store = cluster();
    set_service(&mut store, 1, None, None);
    set_service(&mut store, 2, Some(1), None);
    assert_eq!(numbers(&mut store, [1, 2]), [[address(3)], [address(1)]]);
}
