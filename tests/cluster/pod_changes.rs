//! The workers follow single links and routes. With an hour between syncs, nothing else can put a node right.

use std::collections::BTreeSet;
use std::fs;
use std::net::{IpAddr, SocketAddr};

use nix::sys::signal::Signal;
use nodeweir_lab::policy::{app, policy};
use nodeweir_lab::*;

const FLAGS: &[&str] =
    &["--network-policy", "--lock-tables=false", "--node-local-dns=169.254.20.10", "--iptables-sync-period=1h"];
const SINK: u16 = 4000;

/// A node on which the pod `jailed` may send nothing.
fn node_with_jail(cluster: &Cluster) -> (Node, Pod) {
    cluster.api.apply(&policy("default", "jail", json!({"podSelector": app("jailed"), "policyTypes": ["Egress"]})));
    let node = cluster.node_with("a", Proxy::Nodeweir, FLAGS);
    let jailed = cluster.pod(&node, "default/jailed", json!({}));
    (node, jailed)
}

fn index_of(node: &Node, link: &str) -> String {
    node.ip(&format!("link show {link}")).split(':').next().unwrap().into()
}

/// The folders in which the link has a pinned attachment.
fn pins(node: &Node, index: &str) -> BTreeSet<String> {
    let folders = ["sources/nodeweir_pod", "sources/nodeweir_uplink", "isolation/nodeweir_leave", "dns/links"];
    let has_pin = |folder: &&str| fs::exists(node.folder("bpf-dir").join(folder).join(index)).unwrap();
    folders.into_iter().chain(["fast-path/learn"]).filter(has_pin).map(Into::into).collect()
}

fn has_fast_path() -> bool {
    std::env::var("NODEWEIR_FAST_PATH").ok().is_none_or(|it| it == "true")
}

/// `folders`, and the fast path's if it is on.
fn with_fast_path(folders: &[&str]) -> BTreeSet<String> {
    folders.iter().copied().chain(has_fast_path().then_some("fast-path/learn")).map(Into::into).collect()
}

#[test]
fn a_new_pod_has_its_backstops_when_add_returns() {
    let cluster = Cluster::start();
    let (mut node, jailed) = node_with_jail(&cluster);
    let friend = cluster.pod(&node, "default/friend", json!({}));
    let new = cluster.pod_without_status(&node, "default/new", json!({}));
    node.agent = None;
    node.sh("nft flush ruleset; for link in /proc/sys/net/ipv4/conf/*; do echo 0 >$link/rp_filter; done");

    let sinks = [&new, &friend].map(|pod| pod.sink(SINK));
    let jailbreak = Family::ALL.map(|it| (jailed.udp(it), new.at(it, SINK), b"jailed".to_vec()));
    let forgery = Family::ALL.map(|it| (new.forge(jailed.address(it)), friend.at(it, SINK), b"forged".to_vec()));
    Flood::of(jailbreak.into_iter().chain(forgery).collect()).advance();
    sinks.iter().for_each(Sink::got_nothing);
    Family::ALL.into_iter().for_each(|family| new.reaches(Tcp, friend.at(family, PORT), &["friend"]));
}

#[test]
fn the_backstop_follows_each_pod_in_and_out_of_isolation() {
    let cluster = Cluster::start();
    let (mut node, jailed) = node_with_jail(&cluster);
    let [friend, freed, caught] = [("friend", "friend"), ("freed", "jailed"), ("caught", "free")].map(|(name, app)| {
        cluster.pod(&node, &format!("default/{name}"), json!({"metadata": {"labels": {"app": app}}}))
    });
    for (name, app) in [("freed", "free"), ("caught", "jailed")] {
        let path = format!("/api/v1/namespaces/default/pods/{name}");
        cluster.api.patch(&path, json!({"metadata": {"labels": {"app": app}}}));
    }
    freed.reaches(Udp, friend.at(V6, PORT), &["friend"]);
    caught.becomes_blocked(Udp, friend.at(V6, PORT), (&freed, friend.at(V6, PORT)));
    // Its ADD waits until the backstop has all earlier changes.
    cluster.pod(&node, "default/passing", json!({"metadata": {"labels": {"app": "jailed"}}})).remove();
    node.agent = None;
    node.sh("nft flush ruleset");

    let sink = friend.sink(SINK);
    let streams = |pod: &Pod| Family::ALL.map(|it| (pod.udp(it), friend.at(it, SINK), pod.name.clone().into_bytes()));
    Flood::of([&jailed, &caught].into_iter().flat_map(streams).collect()).advance();
    sink.got_nothing();
    Family::ALL.into_iter().for_each(|family| freed.reaches(Tcp, friend.at(family, PORT), &["friend"]));
}

#[test]
fn programs_come_and_go_with_links_and_routes_even_if_events_are_lost() {
    let cluster = Cluster::start();
    let (node, jailed) = node_with_jail(&cluster);
    let of_pod = with_fast_path(&["sources/nodeweir_pod", "isolation/nodeweir_leave", "dns/links"]);
    let of_uplink = with_fast_path(&["sources/nodeweir_uplink", "isolation/nodeweir_leave"]);
    let pod = cluster.pod(&node, "default/passing", json!({}));
    let index = index_of(&node, &node.link_of(&pod));
    eventually_eq(|| pins(&node, &index), of_pod.clone());
    pod.remove();
    eventually_eq(|| pins(&node, &index), BTreeSet::new());

    // Links that get a route long after they were made, as its first hop and as its second.
    let add_link = |name: &str| {
        node.ip(&format!("link add {name} up type veth peer name {name}-end\nlink set {name}-end up"));
        index_of(&node, name)
    };
    let indexes = ["one", "two"].map(add_link);
    // Its ADD waits for a sync of both backstops.
    let witness = cluster.pod(&node, "default/witness", json!({}));
    assert_eq!(pins(&node, &indexes[1]), BTreeSet::new());
    node.ip("route add default table 7 nexthop dev one nexthop dev two");
    indexes.iter().for_each(|index| eventually_eq(|| pins(&node, index), of_uplink.clone()));
    node.ip("route delete default table 7");
    eventually("the fast path leaves them", || !pins(&node, &indexes[1]).contains("fast-path/learn"));

    let gone = index_of(&node, &node.link_of(&witness));
    node.agent().signal(Signal::SIGSTOP);
    node.ip(&String::from_iter((1..2000).map(|step| format!("link set one mtu {}\n", 1500 + step))));
    let third = add_link("three");
    node.ip(&format!("route add default dev three table 8\nroute delete {}", jailed.address(V4)));
    witness.ip("link delete eth0");
    node.agent().signal(Signal::SIGCONT);
    eventually_eq(|| pins(&node, &third), of_uplink);
    eventually_eq(|| pins(&node, &gone), BTreeSet::new());
    node.reaches(Tcp, jailed.at(V4, PORT), &["jailed"]);
}

#[test]
fn a_pods_route_comes_back_with_its_link() {
    let cluster = Cluster::start();
    let (node, pod) = node_with_jail(&cluster);
    let link = node.link_of(&pod);
    for _ in 0..2 {
        node.ip(&format!("link set {link} down\nlink set {link} up"));
        node.reaches(Tcp, pod.at(V4, PORT), &["jailed"]);
    }
}

#[test]
fn a_new_pod_inherits_nothing_that_reached_its_address_while_it_was_free() {
    let cluster = Cluster::start();
    let node = cluster.node_with("a", Proxy::Nodeweir, FLAGS);
    let old = cluster.pod(&node, "default/old", json!({}));
    let next = |family| match old.address(family) {
        IpAddr::V4(ip) => IpAddr::V4((ip.to_bits() + 1).into()),
        IpAddr::V6(ip) => IpAddr::V6((ip.to_bits() + 1).into()),
    };
    let entries = |ip: IpAddr| {
        let all = node.sh("conntrack -L -f ipv4; conntrack -L -f ipv6");
        all.matches(&format!("dst={ip} ")).count()
    };

    // A packet that finds no route leaves no entry. ADD counts on that.
    for ip in Family::ALL.map(next) {
        assert!(!matches!(old.ask(Udp, SocketAddr::new(ip, SINK)), Outcome::Answered(_)));
        assert_eq!(entries(ip), 0);
    }
    node.ip(&format!("route add {} via {}", next(V4), cluster.router.address(V4)));
    old.udp(V4).send_to(b"early", (next(V4), SINK)).unwrap();
    eventually_eq(|| entries(next(V4)), 1);
    node.ip(&format!("route delete {}", next(V4)));

    let new = cluster.pod(&node, "default/new", json!({}));
    assert_eq!(new.addresses, Family::ALL.map(next));
    assert_eq!(entries(next(V4)), 0);
}
