//! Schedulers as users choose them: by annotation, and by IPVS mode's setting.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;

use nodeweir_lab::*;

fn annotated(scheduler: &str) -> Value {
    json!({"metadata": {"annotations": {"nodeweir.io/scheduler": scheduler}}})
}

fn node_port(scheduler: &str) -> Value {
    merge(annotated(scheduler), json!({"spec": {"type": "NodePort"}}))
}

fn explained(node: &Node, arguments: &str) -> Value {
    let mut answer: Value =
        serde_json::from_str(&node.run(&format!("explain {arguments} --output json")).unwrap()).unwrap();
    answer["frontends"][0].take()
}

/// The pods that `explain` gives the client.
fn predicted(node: &Node, to: SocketAddr, from: impl std::fmt::Display, pods: &[Pod]) -> Vec<String> {
    let frontend = explained(node, &format!("{to} --protocol TCP --from {from}"));
    let chosen = frontend["paths"][0]["endpoints"].as_array().unwrap().iter().filter(|it| it["chosen"] == true);
    let addresses: Vec<SocketAddr> = chosen.map(|it| it["address"].as_str().unwrap().parse().unwrap()).collect();
    let has = |pod: &&Pod| addresses.iter().any(|it| pod.addresses.contains(&it.ip()));
    pods.iter().filter(has).map(|pod| pod.name.clone()).collect()
}

fn uses(node: &Node, service: &str, scheduler: &str) {
    eventually("the node has the Service", || node.run(&format!("explain default/{service}")).is_ok());
    eventually_eq(|| explained(node, &format!("default/{service}"))["scheduler"].take(), json!(scheduler));
}

#[track_caller]
fn takes_turns(client: &Host, protocol: Protocol, to: SocketAddr, pods: &[&str]) {
    client.reaches(protocol, to, pods);
    // A datagram from a port that was used before would belong to the old flow, and take no turn.
    static NEXT_PORT: AtomicU16 = AtomicU16::new(10_000);
    let from = || SocketAddr::new(Family::of(to.ip()).unspecified(), NEXT_PORT.fetch_add(1, Relaxed));
    let turns: Vec<_> = (0..12).map(|_| client.ask_from(protocol, from(), to).label()).collect();
    assert!(turns.windows(pods.len()).all(|round| BTreeSet::from_iter(round).len() == pods.len()), "{to}: {turns:?}");
}

#[test]
fn a_hash_gives_a_client_one_endpoint_on_every_node_and_explain_names_it() {
    let cluster = Cluster::start();
    let a = cluster.node("a", Proxy::Nodeweir);
    let mut b = cluster.node("b", Proxy::Nodeweir);
    let pods = [(&a, "one"), (&a, "two"), (&b, "three"), (&b, "four")].map(|(node, name)| node.pod(name));
    let outside = cluster.host("outside", Subnet::Near);
    let clients = Vec::from_iter((200..210).map(|host| Family::ALL.map(|family| Subnet::Near.address(family, host))));
    for [v4, v6] in &clients {
        outside.ip(&format!("address add {v4}/24 dev eth0\naddress add {v6}/64 dev eth0 nodad"));
    }
    // One node sees a history, and the other only the outcome.
    b.agent = None;
    let web = cluster.service("web", node_port("source-hash"), &[&pods[3], &pods[1]]);
    eventually("it answers", || matches!(outside.ask(Tcp, web.node_port(&a, V4)), Outcome::Answered(_)));
    web.set_pods(&pods.each_ref());
    b.start(Proxy::Nodeweir, &[]);
    for node in [&a, &b] {
        let listed =
            || explained(node, &web.cluster_ip(V6).to_string())["paths"][0]["endpoints"].as_array().map(Vec::len);
        eventually_eq(listed, Some(4));
    }

    let mut met = BTreeSet::new();
    for &client in clients.as_flattened() {
        let family = Family::of(client);
        let from = SocketAddr::new(client, 0);
        let ways = [&a, &b].into_iter().flat_map(|node| PROTOCOLS.map(|it| (it, web.node_port(node, family))));
        let seen = BTreeSet::from_iter(ways.map(|(protocol, to)| outside.ask_from(protocol, from, to).label()));
        assert_eq!(Vec::from_iter(seen.clone()), predicted(&a, web.node_port(&a, family), client, &pods), "{client}");
        met.extend(seen);
    }
    assert_eq!(met.len(), 4);
    let text = a.run(&format!("explain default/web --from {}", clients[0][0])).unwrap();
    assert!(text.contains("scheduler source-hash") && text.contains("the client's hash selects it"), "{text}");

    web.patch(annotated("maglev"));
    [&a, &b].into_iter().for_each(|node| uses(node, "web", "maglev"));
    let to = web.node_port(&a, V4);
    assert!(a.run(&format!("explain {to} --from {}", clients[0][0])).unwrap().contains("--from ADDRESS:PORT"));
    let by_port = |port| {
        let from = SocketAddr::new(clients[0][0], port);
        let seen = [&a, &b].map(|node| outside.ask_from(Tcp, from, web.node_port(node, V4)).label());
        assert!(
            seen[0] == seen[1] && seen[..1] == predicted(&b, web.node_port(&b, V4), from, &pods),
            "{from}: {seen:?}"
        );
        seen[0].clone()
    };
    assert_eq!(BTreeSet::from_iter((5000..5024).map(by_port)).len(), 4);
}

#[test]
fn schedulers_obey_policies_hints_and_terminating_endpoints_also_on_localhost() {
    let cluster = Cluster::start();
    let a = cluster.node("a", Proxy::Nodeweir);
    let b = cluster.node("b", Proxy::Nodeweir);
    let client = a.pod("client");
    let pods = [a.pod("one"), a.pod("two"), b.pod("far")];
    let web = cluster.service("web", node_port("round-robin"), &pods.each_ref());
    let localhost = SocketAddr::new(V4.localhost(), web.number("/spec/ports/0/nodePort"));
    let everywhere = |expected: &[&str]| {
        for protocol in [Tcp, Udp] {
            takes_turns(&client, protocol, web.cluster_ip(V6), expected);
            takes_turns(&a, protocol, localhost, expected);
        }
    };
    everywhere(&["one", "two", "far"]);
    let hinted = |pod: &Pod, node| pod.endpoint(json!({"hints": {"forNodes": [{"name": node}]}}));
    web.set_slice("main", &[hinted(&pods[0], "a"), hinted(&pods[1], "b"), hinted(&pods[2], "a")]);
    everywhere(&["one", "far"]);
    web.patch(json!({"spec": {"internalTrafficPolicy": "Local", "externalTrafficPolicy": "Local"}}));
    let draining = json!({"conditions": {"ready": false, "serving": true, "terminating": true}});
    web.set_slice(
        "main",
        &[pods[0].endpoint(draining.clone()), pods[1].endpoint(draining), pods[2].endpoint(json!({}))],
    );
    everywhere(&["one", "two"]);

    web.patch(annotated("source-hash"));
    uses(&a, "web", "source-hash");
    let by_address = |host| {
        let from = SocketAddr::new([127, 0, 0, host].into(), 0);
        let seen = BTreeSet::from_iter([Tcp, Udp, Tcp].map(|protocol| a.ask_from(protocol, from, localhost).label()));
        assert_eq!(Vec::from_iter(seen.clone()), predicted(&a, localhost, from.ip(), &pods));
        seen
    };
    assert_eq!(Vec::from_iter(BTreeSet::from_iter((2..14).flat_map(by_address))), ["one", "two"]);
}

#[test]
fn an_unknown_scheduler_serves_at_random_and_is_reported_until_it_is_mended() {
    let cluster = Cluster::start();
    let node = cluster.node("a", Proxy::Nodeweir);
    let [client, one, two] = ["client", "one", "two"].map(|name| node.pod(name));
    let web = cluster.service("web", annotated("least-connection"), &[&one, &two]);
    client.reaches(Tcp, web.cluster_ip(V4), &["one", "two"]);
    cluster.api.has_event(
        ("Service", "web"),
        "SchedulerRefused",
        "\"least-connection\" is none of random, round-robin",
    );
    uses(&node, "web", "random");
    assert!(node.run("explain default/web").unwrap().contains("served at random, as the scheduler"));
    let refused = node.status()["refused"][0].take();
    assert_eq!([&refused["kind"], &refused["name"]], ["Scheduler", "default/web"]);
    assert_eq!(node.metric("nodeweir_scheduler_refusals_total"), 1.0);

    web.patch(annotated("round-robin"));
    uses(&node, "web", "round-robin");
    takes_turns(&client, Sctp, web.cluster_ip(V4), &["one", "two"]);
    assert_eq!(node.status()["refused"], json!([]));
}

#[test]
fn ipvs_modes_scheduler_is_the_default() {
    let cluster = Cluster::start();
    let mut node = cluster.node("a", Proxy::Nodeweir);
    let [client, one, two] = ["client", "one", "two"].map(|name| node.pod(name));
    let web = cluster.service("web", json!({}), &[&one, &two]);
    cluster.service("own", annotated("random"), &[&one, &two]);
    for (mode, name, expected, warning) in [
        ("ipvs", "lc", "random", Some("only rr, sh and mh")),
        ("nftables", "sh", "random", Some("the mode is not ipvs")),
        ("ipvs", "sh", "source-hash", None),
        ("ipvs", "mh", "maglev", None),
        ("ipvs", "rr", "round-robin", None),
    ] {
        node.start(Proxy::Nodeweir, &[&format!("--proxy-mode={mode}"), &format!("--ipvs-scheduler={name}")]);
        uses(&node, "web", expected);
        uses(&node, "own", "random");
        let warnings = node.agent().lines_with("IPVS scheduler");
        assert_eq!(warnings.len(), warning.iter().len(), "{warnings:?}");
        assert!(warnings.iter().zip(warning).all(|(line, why)| line.contains(why) && line.contains("is random")));
    }
    takes_turns(&client, Tcp, web.cluster_ip(V4), &["one", "two"]);
    node.finds("schedulers", "ok", &[]);
}

#[test]
fn explain_names_the_endpoint_that_a_client_sticks_to() {
    let cluster = Cluster::start();
    let node = cluster.node("a", Proxy::Nodeweir);
    let client = node.pod("client");
    let pods = ["one", "two"].map(|name| node.pod(name));
    let web = cluster.service("web", json!({"spec": {"sessionAffinity": "ClientIP"}}), &pods.each_ref());
    uses(&node, "web", "random");
    let prediction = || predicted(&node, web.cluster_ip(V4), client.address(V4), &pods);
    eventually_eq(prediction, ["one", "two"]);
    assert_eq!([client.ask(Tcp, web.cluster_ip(V4)).label()], *prediction());
    assert_eq!(explained(&node, "default/web")["inKernel"], true);
}
