use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use nodeweir_model::arbitrary::{ip, seeded};
use nodeweir_model::directory::*;
use nodeweir_model::policy::*;
use nodeweir_model::services::Name;
use nodeweir_model::{Family, Protocol};
use proptest::collection::vec;
use proptest::prelude::*;

const GRACE: Duration = Duration::from_secs(30);

fn local(host: u8) -> IpAddr {
    ip(Family::V4, 244, host)
}

fn remote(number: u32) -> IpAddr {
    Ipv4Addr::from_bits(0x0b00_0000 + number).into()
}

fn label(key: impl ToString, wanted: bool) -> Selector {
    Selector(vec![Requirement { key: key.to_string().into(), values: Vec::new(), wanted }])
}

fn rule(action: Action, peer: ClusterPeer) -> ClusterRule {
    ClusterRule { name: None, action, peers: Some(vec![peer]), ports: None }
}

fn pods(pods: Selector) -> ClusterPeer {
    ClusterPeer::Pods(PodPeer::Anywhere { namespaces: Selector::default(), pods })
}

fn egress(priority: i64, rules: Vec<ClusterRule>) -> ClusterPolicy {
    ClusterPolicy {
        tier: Tier::Admin,
        priority,
        mode: Default::default(),
        namespaces: Default::default(),
        pods: Default::default(),
        rules: [Vec::new(), rules],
    }
}

fn set_pod(planner: &mut Planner, address: IpAddr, key: &str) {
    let is_local = address < remote(0);
    let labels = Labels::new([(key, "")]);
    planner.set_pod(
        Name::new("a", &address.to_string()),
        Some(Pod { is_local, addresses: [address].into(), labels, ..Pod::default() }),
    );
}

/// With the pod `local(1)`.
fn planner() -> Planner {
    let mut planner = Planner::default();
    planner.set_namespace("a", Some(Namespace::default()));
    set_pod(&mut planner, local(1), "local");
    planner
}

fn allows(planner: &Planner, client: IpAddr, server: IpAddr, now: Instant) -> bool {
    let connection = Connection { client, server: (server, 80).into(), protocol: Protocol::Tcp };
    planner.judge(Direction::Egress.into(), connection, now).is_none_or(|decision| decision.allowed)
}

#[test]
fn a_policy_past_the_limit_fails_closed_and_an_audited_one_takes_no_room_from_any_other() {
    let mut planner = planner();
    (0..1000).for_each(|number| set_pod(&mut planner, remote(number), "crowd"));
    let everyone =
        |action, first: u32| Vec::from_iter((first..first + 600).map(|it| rule(action, pods(label(it, false)))));
    let mut set = |name, policy| {
        planner.set_cluster_policy(Name::new("", name), policy);
        planner.plan();
        let refused: Vec<_> = planner.cluster_refusals().map(|it| it.object.to_string()).collect();
        (refused.concat(), [remote(0), remote(5000)].map(|server| allows(&planner, local(1), server, Instant::now())))
    };
    let audited = ClusterPolicy { mode: Mode::Audit, ..egress(0, everyone(Action::Deny, 0)) };
    assert_eq!(set("audited", Some(audited)), (String::new(), [true; 2]));
    assert_eq!(set("first", Some(egress(1, everyone(Action::Accept, 1000)))), ("audited".into(), [true; 2]));
    assert_eq!(set("second", Some(egress(2, everyone(Action::Deny, 2000)))), ("auditedsecond".into(), [true, false]));
    assert_eq!(set("first", None), ("audited".into(), [false, true]));
}

#[test]
fn a_pod_waits_for_the_labels_that_a_cluster_policy_may_select_it_by() {
    let mut planner = planner();
    let name = Name::new("new", "pod");
    let policy = ClusterPolicy {
        namespaces: label("strict", true),
        ..egress(0, vec![ClusterRule::failing_closed(None, Action::Deny)])
    };
    planner.set_cluster_policy(Name::new("", "strict"), Some(policy));
    planner.set_leases([(local(2), LeaseHolder { pod: name.clone(), uid: None })].into());
    let label_namespace = |planner: &mut Planner, key| {
        planner.set_namespace("new", Some(Namespace { labels: Labels::new([(key, "")]), ..Namespace::default() }));
    };
    let is_open = |planner: &mut Planner| {
        planner.allow_unseen_pod(local(2));
        planner.plan();
        assert_eq!(planner.has_planned(local(2)), allows(planner, local(2), remote(0), Instant::now()));
        planner.has_planned(local(2))
    };
    assert!(!is_open(&mut planner));
    label_namespace(&mut planner, "lax");
    assert!(is_open(&mut planner));
    label_namespace(&mut planner, "strict");
    assert!(!is_open(&mut planner));

    // The watch of namespaces may also lag behind that of pods.
    planner.set_namespace("new", None);
    planner.set_pod(name, Some(Pod { is_local: true, ..Pod::default() }));
    assert!(!is_open(&mut planner));
    label_namespace(&mut planner, "lax");
    assert!(is_open(&mut planner));
}

#[derive(Clone, Debug)]
enum Step {
    /// The patterns of the policy for pods with this label.
    Policy(&'static str, Vec<&'static str>),
    Label(u8, &'static str),
    Answer {
        host: u8,
        name: &'static str,
        server: u32,
        ttl: u64,
    },
    Wait(u64),
    /// A NetworkPolicy hides the Baseline tier, in which the policy for `two` is.
    Isolate(bool),
}

fn step() -> impl Strategy<Value = Step> {
    use prop::sample::{select, subsequence};
    let key = || select(vec!["one", "two"]);
    let host = || 1..3_u8;
    let answer = (host(), select(vec!["a.io", "x.a.io", "y.x.a.io", "xa.io"]), 0..3_u32, 0..60_u64);
    prop_oneof![
        2 => (key(), subsequence(vec!["a.io", "*.a.io", "*.x.a.io", "xa.io"], 0..4)).prop_map(|it| Step::Policy(it.0, it.1)),
        2 => (host(), key()).prop_map(|(host, key)| Step::Label(host, key)),
        6 => answer.prop_map(|(host, name, server, ttl)| Step::Answer { host, name, server, ttl }),
        1 => (0..40_u64).prop_map(Step::Wait),
        1 => any::<bool>().prop_map(Step::Isolate),
    ]
}

fn plainly_matches(pattern: &str, name: &str) -> bool {
    let labels = |text: &str| Vec::from_iter(text.trim_end_matches('.').split('.').map(str::to_lowercase));
    match (&labels(pattern)[..], labels(name)) {
        ([star, parent @ ..], name) if star == "*" => name.len() > parent.len() && name.ends_with(parent),
        (pattern, name) => pattern == name,
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn a_pattern_matches_whole_labels_in_any_case(pattern in r"(\*\.)?([aA]{1,2}\.){1,2}i[oO]\.?", name in r"([aA]{1,2}\.){1,3}[iI]o\.?") {
        let patterns = DomainPatterns::from_iter([pattern.parse().unwrap()]);
        prop_assert_eq!(patterns.matches(&name.parse().unwrap()), plainly_matches(&pattern, &name));
    }

    #[test]
    fn an_address_is_open_for_its_ttl_and_grace_while_a_rule_has_its_name(steps in vec(step(), 1..50)) {
        let mut planner = planner();
        let mut layout = Layout::new(Family::V4);
        let mut now = Instant::now();
        let mut kernel = Expiries::new();
        let mut policies = HashMap::new();
        let mut labels = HashMap::new();
        let mut answers = Vec::new();
        let mut names_in_kernel = HashSet::new();
        let mut is_isolated = false;
        for step in steps {
            match step {
                Step::Policy(key, patterns) => {
                    let names = patterns.iter().map(|it| ClusterPeer::Name(it.parse().unwrap())).collect();
                    let accept = ClusterRule { name: None, action: Action::Accept, peers: Some(names), ports: None };
                    let policy = egress(0, vec![accept, ClusterRule::failing_closed(None, Action::Deny)]);
                    let tier = if key == "two" { Tier::Baseline } else { Tier::Admin };
                    planner.set_cluster_policy(Name::new("", key), Some(ClusterPolicy { tier, pods: label(key, true), ..policy }));
                    policies.insert(key, patterns);
                }
                Step::Label(host, key) => {
                    set_pod(&mut planner, local(host), key);
                    labels.insert(host, key);
                }
                Step::Answer { host, name, server, ttl } => {
                    let answer = Resolution { name: name.parse().unwrap(), address: remote(server), ttl: Duration::from_secs(ttl) };
                    answers.push((host, name, server, now + answer.ttl + GRACE));
                    let records = planner.learnt.lock().learn(local(host), &[answer], now, GRACE);
                    kernel.extend(layout.name_sets().expiries(&planner.learnt.lock(), &records));
                }
                Step::Isolate(isolates) => {
                    let policy = Policy { rules: [None, isolates.then(Vec::new)], ..Policy::default() };
                    planner.set_policy(Name::new("a", "closed"), policy);
                    is_isolated = isolates;
                }
                Step::Wait(seconds) => now += Duration::from_secs(seconds),
            }
            let changes = planner.plan();
            let diff = layout.update(&planner, &changes, UpdateScope::All);
            names_in_kernel.extend(diff.sets.into_iter().map(|(set, _)| set));
            names_in_kernel.retain(|set| !diff.unused_sets.contains(set));
            kernel.extend(diff.expiries);
            kernel.retain(|it, expires| expires.is_some() && !matches!(it, Expiring::Address { names, .. } if !names_in_kernel.contains(names)));
            prop_assert_eq!(&kernel, &Layout::new(Family::V4).update(&planner, &PolicyChanges::default(), UpdateScope::All).expiries);

            let patterns = |host| policies.get(labels.get(&host)?);
            answers.retain(|&(host, name, ..)| patterns(host).into_iter().flatten().any(|it| plainly_matches(it, name)));
            for (host, server) in [1, 2].into_iter().filter(|&it| patterns(it).is_some()).flat_map(|host| [0, 1, 2].map(|it| (host, it))) {
                let expires = answers.iter().filter(|it| (it.0, it.2) == (host, server)).map(|it| it.3).max();
                // It may last up to a second longer.
                if expires != Some(now) && !(is_isolated && labels[&host] == "two") {
                    prop_assert_eq!(allows(&planner, local(host), remote(server), now), expires > Some(now));
                }
            }
        }
    }
}
