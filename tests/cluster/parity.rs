//! One table of scenarios, against nodeweir and against kube-proxy.
//!
//! Each scenario is tried from every client, on every frontend, family and protocol, and the two proxies
//! must agree on the endpoints reached, the source address seen, and refusal or silence.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::thread;

use nodeweir_lab::*;

struct Scenario {
    name: &'static str,
    service: Value,
    /// Slices of pods, each with what differs from a ready endpoint. `a1` and `a2` run on the node under test.
    slices: Vec<Vec<(&'static str, Value)>>,
    /// Client, frontend and outcomes, so that two proxies which fail alike do not pass.
    landmark: (&'static str, &'static str, &'static [&'static str]),
}

#[rustfmt::skip]
fn scenarios() -> Vec<Scenario> {
    let ready = |pod| (pod, json!({}));
    let state = |pod, ready, serving, terminating| (pod, json!({"conditions": {"ready": ready, "serving": serving, "terminating": terminating}}));
    let unready = |pod| state(pod, false, false, false);
    let draining = |pod| state(pod, false, true, true);
    let ending = |pod| state(pod, false, false, true);
    let zoned = |pod, zone: &str| (pod, json!({"hints": {"forZones": [{"name": zone}]}}));
    let hinted = |pod, zone: &str, node: &str| (pod, json!({"hints": {"forZones": [{"name": zone}], "forNodes": [{"name": node}]}}));
    let plain = || json!({});
    let external = || json!({"spec": {"externalTrafficPolicy": "Local"}});
    let internal = || json!({"spec": {"internalTrafficPolicy": "Local"}});
    let sources = |ranges: &[&str]| json!({"spec": {"loadBalancerSourceRanges": ranges}});
    let row = |name, service, slices: &[&[(&'static str, Value)]], landmark| Scenario { name, service, slices: slices.iter().map(|it| it.to_vec()).collect(), landmark };
    vec![
        row("spread", plain(), &[&[ready("a1"), ready("b1")]], ("outside", "node-port", &["a1", "b1"])),
        row("hairpin", plain(), &[&[ready("a1")]], ("a1", "cluster-ip", &["a1"])),
        row("empty", plain(), &[&[]], ("client", "cluster-ip", &["refused"])),
        row("unready", plain(), &[&[unready("a1"), ending("b1")]], ("outside", "balancer", &["refused"])),
        row("slices", plain(), &[&[ready("a1"), ready("b1")], &[ready("b1")], &[unready("a2")]], ("client", "cluster-ip", &["a1", "b1"])),
        row("ready-first", plain(), &[&[draining("a1"), ready("b1")]], ("client", "cluster-ip", &["b1"])),
        row("draining", plain(), &[&[draining("a1"), draining("b1"), ending("a2")]], ("client", "cluster-ip", &["a1", "b1"])),
        row("external-local", external(), &[&[ready("a1"), ready("b1")]], ("outside", "node-port", &["a1"])),
        row("external-starved", external(), &[&[ready("b1")]], ("outside", "balancer", &["dropped"])),
        row("external-draining", external(), &[&[draining("a1"), ready("b1")]], ("outside", "external-ip", &["a1"])),
        row("external-empty", external(), &[&[]], ("outside", "node-port", &["refused"])),
        row("internal-local", internal(), &[&[ready("a1"), ready("b1")]], ("client", "cluster-ip", &["a1"])),
        row("internal-starved", internal(), &[&[ready("b1")]], ("client", "cluster-ip", &["dropped"])),
        row("both-local", merge(internal(), external()), &[&[ready("a2"), ready("b1")]], ("client", "node-port", &["a2", "b1"])),
        row("sources-pods", sources(&["10.244.0.0/16", " fd00:244::/48"]), &[&[ready("a2")]], ("outside", "balancer", &["dropped"])),
        row("sources-hosts", sources(&["192.168.10.0/24", "fd00:10::/64"]), &[&[ready("b1")]], ("client", "balancer", &["dropped"])),
        row("sources-one-family", sources(&["203.0.113.0/24"]), &[&[ready("a2")]], ("outside", "node-port", &["a2"])),
        row("balancer-proxies", json!({"mode": "Proxy"}), &[&[ready("a2")]], ("outside", "balancer", &["dropped"])),
        row("other-proxy", json!({"metadata": {"labels": {"service.kubernetes.io/service-proxy-name": "other"}}}), &[&[ready("a2")]], ("client", "cluster-ip", &["dropped"])),
        row("same-zone", plain(), &[&[zoned("a2", "zone-b"), zoned("b1", "zone-a")]], ("client", "cluster-ip", &["b1"])),
        row("other-zones", plain(), &[&[zoned("a2", "zone-b"), zoned("b1", "zone-c")]], ("client", "cluster-ip", &["a2", "b1"])),
        row("some-hints", plain(), &[&[zoned("a2", "zone-a"), ready("b1")]], ("client", "cluster-ip", &["a2", "b1"])),
        row("same-node", plain(), &[&[hinted("a2", "zone-a", "a"), hinted("b1", "zone-a", "b")]], ("client", "cluster-ip", &["a2"])),
        row("node-then-zone", plain(), &[&[hinted("a2", "zone-b", "c"), hinted("b1", "zone-a", "b")]], ("client", "cluster-ip", &["b1"])),
        row("hints-and-local", external(), &[&[zoned("a2", "zone-b"), zoned("b1", "zone-a")]], ("outside", "node-port", &["a2"])),
    ]
}

/// Scenario, client, frontend, family, protocol.
type Cell = (&'static str, &'static str, &'static str, Family, Protocol);
type Observations = BTreeMap<Cell, BTreeSet<Outcome>>;

fn observe(proxy: Proxy, flags: &[&str], scenarios: &[Scenario]) -> Observations {
    let cluster = Cluster::start();
    let mut a = cluster.idle_node("a", Subnet::Near);
    let mut b = cluster.idle_node("b", Subnet::Near);
    let outside = cluster.host("outside", Subnet::Near);
    for node in [&mut a, &mut b] {
        node.start_agent(&["--pod-network", "--services=false"]);
    }
    let pods = [a.pod("a1"), a.pod("a2"), b.pod("b1"), a.pod("client")];
    let pod = |name| pods.iter().find(|pod| pod.name == name).unwrap();
    // Outside clients send Service addresses to the node, and what the node does not take ends at the router.
    for range in ["10.96.0.0/14", "198.51.100.0/23", "fd00:96::/64", "2001:db8::/32"] {
        outside.ip(&format!("route add {range} via {}", a.address(if range.contains(':') { V6 } else { V4 })));
    }
    cluster.router.ip("route add blackhole 0.0.0.0/0\nroute add blackhole ::/0");
    a.sysctl("net/ipv4/conf/all/send_redirects", 0);
    a.sysctl("net/ipv4/conf/eth0/send_redirects", 0);
    outside.sysctl("net/ipv6/conf/eth0/accept_redirects", 0);

    let mut targets = Vec::new();
    for (number, scenario) in (1..).zip(scenarios) {
        let at = |[v4, v6]: [String; 2]| [v4, v6].map(|ip| SocketAddr::new(ip.parse().unwrap(), 80));
        let cluster_ips = at([format!("10.96.1.{number}"), format!("fd00:96::1:{number}")]);
        let balancers = at([format!("198.51.100.{number}"), format!("2001:db8::1:{number}")]);
        let externals = at([format!("198.51.101.{number}"), format!("2001:db8::2:{number}")]);
        let mut more = scenario.service.clone();
        let mode = more.as_object_mut().unwrap().remove("mode").unwrap_or("VIP".into());
        let base = json!({
            "spec": {"type": "LoadBalancer", "clusterIP": cluster_ips[0].ip(), "clusterIPs": cluster_ips.map(|it| it.ip()), "externalIPs": externals.map(|it| it.ip())},
            "status": {"loadBalancer": {"ingress": balancers.map(|it| json!({"ip": it.ip(), "ipMode": mode}))}},
        });
        let service = cluster.service(scenario.name, merge(base, more), &[]);
        for (number, slice) in scenario.slices.iter().enumerate() {
            let endpoints: Vec<_> = slice.iter().map(|(name, more)| pod(*name).endpoint(more.clone())).collect();
            service.set_slice(&number.to_string(), &endpoints);
        }
        for family in Family::ALL {
            let [cluster_ip, balancer, external] = [cluster_ips, balancers, externals].map(|it| it[family as usize]);
            let mut frontends = vec![
                ("cluster-ip", cluster_ip),
                ("node-port", service.node_port(&a, family)),
                ("balancer", balancer),
                ("external-ip", external),
            ];
            if number == 1 {
                let unallocated = at(["10.97.0.1".into(), "fd00:96::9:1".into()])[family as usize];
                frontends
                    .extend([("unknown-port", SocketAddr::new(cluster_ip.ip(), 81)), ("unallocated", unallocated)]);
            }
            targets.extend(frontends.into_iter().map(|(frontend, to)| (scenario.name, frontend, family, to)));
        }
    }
    a.start(proxy, flags);
    // Without it, whether the node refuses SCTP would depend on which probes have a socket open.
    let _server = a.serve(PORT);
    // Fills the neighbour tables, which would otherwise lose some of the first burst.
    let clients = [("client", &**pod("client")), ("a1", &**pod("a1")), ("node", &a.host), ("outside", &outside)];
    for (_, client) in clients {
        for &(_, _, _, to) in targets.iter().filter(|target| (target.0, target.1) == ("spread", "node-port")) {
            client.reaches(Tcp, to, &["a1", "b1"]);
        }
    }

    // A drop shows only as a time-out, so many cells wait at once.
    thread::scope(|scope| {
        let mut workers = Vec::new();
        for ((name, client), protocol) in clients.into_iter().flat_map(|it| PROTOCOLS.map(|protocol| (it, protocol))) {
            for some in targets.chunks(targets.len().div_ceil(4)) {
                let look = move |&(scenario, frontend, family, to)| {
                    ((scenario, name, frontend, family, protocol), settled(|| client.survey(protocol, to)))
                };
                workers.push(scope.spawn(move || some.iter().map(look).collect::<Vec<_>>()));
            }
        }
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    })
}

/// A busy machine can make one answer late, so silence counts only when it repeats.
fn settled(survey: impl Fn() -> BTreeSet<Outcome>) -> BTreeSet<Outcome> {
    Some(survey()).filter(|outcomes| !outcomes.contains(&Outcome::Dropped)).unwrap_or_else(survey)
}

fn compare(flags: &[&str], scenarios: &[Scenario]) -> Observations {
    let flags = &[flags, &["--feature-gates=PreferSameTrafficDistribution=true"]].concat();
    let [ours, theirs] = [Proxy::Nodeweir, Proxy::KubeProxy]
        .map(|proxy| thread::scope(|scope| scope.spawn(|| observe(proxy, flags, scenarios)).join().unwrap()));
    let differs = |(cell, outcomes): (&Cell, &BTreeSet<Outcome>)| {
        (theirs[cell] != *outcomes).then(|| format!("{cell:?}: nodeweir {outcomes:?}, kube-proxy {:?}", theirs[cell]))
    };
    let differences: Vec<_> = ours.iter().filter_map(differs).collect();
    assert!(
        differences.is_empty(),
        "{} of {} differ:\n{}",
        differences.len(),
        ours.len(),
        differences[..differences.len().min(20)].join("\n")
    );

    for Scenario { name, landmark: (client, frontend, expected), .. } in scenarios {
        for (cell, outcomes) in ours.iter().filter(|(cell, _)| (cell.0, cell.1, cell.2) == (name, client, frontend)) {
            assert_eq!(outcomes.iter().map(Outcome::label).collect::<Vec<_>>(), *expected, "{cell:?}");
        }
    }
    check_controls(&ours, scenarios);
    ours
}

/// A dead endpoint is silent too. So where a client hears nothing, each endpoint must answer it in another cell.
fn check_controls(seen: &Observations, scenarios: &[Scenario]) {
    let mut heard = BTreeSet::new();
    for (&(_, client, _, family, protocol), outcomes) in seen {
        heard.extend(outcomes.iter().map(|outcome| (client, family, protocol, outcome.label())));
    }
    for (cell @ &(name, client, _, family, protocol), _) in seen.iter().filter(|it| it.1.contains(&Outcome::Dropped)) {
        for &(pod, _) in scenarios.iter().filter(|it| it.name == name).flat_map(|it| it.slices.iter().flatten()) {
            assert!(heard.contains(&(client, family, protocol, pod.into())), "{cell:?} has no control at {pod}");
        }
    }
}

fn few() -> Vec<Scenario> {
    scenarios().into_iter().filter(|it| ["spread", "external-local"].contains(&it.name)).collect()
}

/// The addresses that the endpoints of the first scenario see from `client`.
fn sources(observations: &Observations, client: &'static str) -> Vec<String> {
    let source =
        |outcome: &Outcome| if let Outcome::Answered(it) = outcome { it.source.to_string() } else { outcome.label() };
    observations[&("spread", client, "cluster-ip", V4, Tcp)].iter().map(source).collect()
}

#[test]
fn the_whole_service_api() {
    let seen = compare(&["--cluster-cidr=10.244.0.0/16,fd00:244::/48"], &scenarios());
    assert_eq!(sources(&seen, "client"), ["10.244.1.4", "10.244.1.4"]);
    assert_eq!(sources(&seen, "outside"), ["10.244.1.1", "192.168.10.10"]);
    assert_eq!(seen[&("spread", "client", "unknown-port", V6, Udp)], [Outcome::Refused].into());
    assert_eq!(seen[&("spread", "client", "unallocated", V4, Tcp)], [Outcome::Dropped].into());
}

#[test]
fn masquerade_all() {
    let seen = compare(&["--masquerade-all", "--detect-local-mode=NodeCIDR", "--iptables-masquerade-bit=3"], &few());
    assert_eq!(sources(&seen, "client"), ["10.244.1.1", "192.168.10.10"]);
}

#[test]
fn pods_detected_by_their_links() {
    let seen = compare(&["--detect-local-mode=InterfaceNamePrefix", "--pod-interface-name-prefix=nwp"], &few());
    assert_eq!(sources(&seen, "client"), ["10.244.1.4", "10.244.1.4"]);
}

#[test]
fn a_bridge_that_no_pod_is_on() {
    let seen = compare(&["--detect-local-mode=BridgeInterface", "--pod-bridge-interface=nwp"], &few());
    assert_eq!(sources(&seen, "client"), ["10.244.1.1", "192.168.10.10"]);
}
