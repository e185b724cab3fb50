//! The feature's start and end, its limits, and what the operator sees.

use aya::maps::{HashMap, Map, MapData};
use aya::programs::{SchedClassifier, TcAttachType};
use nodeweir_lab::*;

use super::{
    OFF, ON, bypasses, cached_flow, each_way, node, remains, start_without_ebpf, takes_the_stack, tunnelled_nodes,
};

#[test]
fn traffic_goes_on_through_a_restart_and_the_end_of_the_feature() {
    let cluster = Cluster::start();
    let [mut a, b] = tunnelled_nodes(&cluster, V4);
    let client = a.pod("client");
    let web = b.pod("web");
    let service = cluster.service("web", json!({}), &[&web]);
    let flow =
        |(family, protocol), a: &Node| cached_flow(&client, protocol, service.cluster_ip(family), &web, &[a, &b]);
    let watched = flow((V4, Tcp), &a);
    let flows: Vec<_> = each_way().map(|way| flow(way, &a)).collect();
    let traffic = Traffic::of(move || flows.iter().map(Flow::ask).collect());
    let restart = |node: &mut Node, flags: &[&str]| {
        node.start(Proxy::Nodeweir, &[&["--underlay=vxlan"], flags].concat());
        traffic.advance();
    };
    // The other traffic adds to the stack's count too, but only while the cache is off.
    let is_cached = |node: &Node| bypasses(&watched, &web, &[(node, "forwarded")]);

    a.agent = None;
    is_cached(&a);
    flow((V6, Udp), &a);
    for _ in 0..2 {
        restart(&mut a, &[ON]);
        eventually("the new programs run", || a.metric("nodeweir_fast_path_hits_total") > 100.0);
        is_cached(&a);
    }
    restart(&mut a, &[OFF]);
    assert_eq!(remains(&a), "");
    takes_the_stack(&watched, &web, &a);
    assert_eq!(a.finding("fast-path")["detail"], "off, since the agent runs without --fast-path");
    restart(&mut a, &[ON]);
    is_cached(&a);
    traffic.finish_unharmed();

    // A link drops packets while it gets its first qdisc, so this comes after the count.
    for flags in [&[ON, "--bpf-clsact"][..], &[ON]] {
        a.start(Proxy::Nodeweir, &[&["--underlay=vxlan"], flags].concat());
        eventually("the new programs run", || {
            watched.ask().label() == "web" && a.metric("nodeweir_fast_path_hits") > 9.0
        });
    }
    let near = a.pod("near");
    let local = cached_flow(&client, Tcp, near.at(V4, PORT), &near, &[&a]);
    a.agent = None;
    assert!(a.run("cleanup").unwrap().contains("the fast path's programs on eth0"));
    assert_eq!(remains(&a), "");
    takes_the_stack(&local, &near, &a);
}

#[test]
fn without_the_right_to_load_programs_the_agent_says_so_and_goes_on() {
    let cluster = Cluster::start();
    let mut node = node(&cluster, "a", &[]);
    let client = node.pod("client");
    let web = node.pod("web");
    let flow = cached_flow(&client, Tcp, web.at(V4, PORT), &web, &[&node]);
    start_without_ebpf(&mut node, ON);
    assert!(node.agent().logs("packets take the ordinary path").contains("CAP_BPF"));
    assert_eq!(node.status()["features"]["fast-path"]["state"], "Unavailable");
    let finding = node.finding("fast-path");
    assert!(finding["result"] == "fault" && finding["detail"].as_str().unwrap().contains("CAP_BPF"), "{finding}");
    assert!(finding["fix"].as_str().unwrap().starts_with("run the agent privileged"), "{finding}");
    takes_the_stack(&flow, &web, &node);

    let refused = output(node.agent_command().arg(ON)).unwrap_err();
    assert!(refused.contains("--fast-path: it needs --pod-network"), "{refused}");
}

#[test]
fn without_a_place_for_its_pins_doctor_fails_and_names_the_mount() {
    let cluster = Cluster::start();
    let node = node(&cluster, "a", &["--bpf-dir=/proc/none"]);
    let finding = node.finds("fast-path", "fault", &["/proc/none"]);
    assert!(finding["fix"].as_str().unwrap().contains("make that path a folder of the node"), "{finding}");
    assert!(node.run("doctor").is_err());
}

#[test]
fn status_metrics_doctor_and_explain_show_the_cache() {
    let cluster = Cluster::start();
    let node = node(&cluster, "a", &["--bpf-clsact"]);
    let [client, idle, web] = ["client", "idle", "web"].map(|name| node.pod(name));
    let service = cluster.service("web", json!({}), &[&web]);
    let busy = BusyFlow::of(cached_flow(&client, Udp, service.cluster_ip(V6), &web, &[&node]));
    eventually_eq(|| node.status()["fastPath"][0]["entries"].take(), 2);
    let status = node.status()["fastPath"][0].take();
    assert!(status["hits"].as_u64() > status["misses"].as_u64() && status["misses"].as_u64() >= Some(2), "{status}");
    assert!(node.run("status").unwrap().contains("FAST PATH ENTRIES"));
    eventually_eq(
        || ["entries", "capacity"].map(|it| node.metric(&format!("nodeweir_fast_path_{it}"))),
        [2.0, 65536.0],
    );
    assert!(node.metric("nodeweir_fast_path_hits_total") >= status["hits"].as_f64().unwrap());
    assert!(node.metric("nodeweir_fast_path_misses_total") >= 2.0);

    let flows = |from: &Pod| {
        let command = format!("explain {} --from {} --output json", service.cluster_ip(V6), from.address(V6));
        let mut answer: Value = serde_json::from_str(&node.run(&command).unwrap()).unwrap();
        let frontends = answer["frontends"].as_array_mut().unwrap();
        frontends.iter_mut().find(|it| it["protocol"] == "UDP").unwrap()["fastPath"]["flows"].take()
    };
    eventually_eq(|| [&client, &idle].map(flows), [1, 0]);
    assert!(node.run("explain default/web").unwrap().contains("fast path: none, as it carries only TCP and UDP"));

    eventually_eq(|| node.finding("fast-path")["detail"].take(), "on, with programs on 4 links");
    within(std::time::Duration::from_secs(20), || {
        node.try_sh("tc qdisc delete dev eth0 clsact && tc qdisc add dev eth0 ingress")
    });
    let expected = "off on some links: eth0 has an ingress qdisc, and so no room for clsact";
    eventually_eq(|| node.finding("fast-path")["detail"].take(), expected);
    drop(busy);
    eventually_eq(|| node.metric("nodeweir_fast_path_entries"), 0.0);
}

/// Those that have ended included.
fn stored_flows(node: &Node) -> usize {
    let (_, programs) = node.enter(|| SchedClassifier::query_tcx("eth0", TcAttachType::Ingress)).unwrap();
    let program = programs.iter().find(|it| it.name() == b"nodeweir_fast").unwrap();
    let mut maps = program.map_ids().unwrap().unwrap().into_iter().map(|id| MapData::from_id(id).unwrap());
    let flows = maps.find(|map| map.info().unwrap().name() == b"flows").unwrap();
    HashMap::<_, [u8; 40], [u8; size_of::<nodeweir_ebpf_common::fast_path::Flow>()]>::try_from(Map::LruHashMap(flows))
        .unwrap()
        .keys()
        .count()
}

#[test]
fn one_pods_many_flows_fill_the_map_and_take_nothing_from_a_busy_one() {
    let cluster = Cluster::start();
    let node = node(&cluster, "a", &[]);
    let outside = cluster.host("outside", Subnet::Near);
    let [client, web, greedy] = ["client", "web", "greedy"].map(|name| node.pod(name));
    node.sh(&format!(
        "nft 'table inet tally {{ chain watched {{ type filter hook forward priority 0; ip saddr {} counter; }}; }}'",
        client.address(V4)
    ));
    let watched = cached_flow(&client, Tcp, web.at(V4, PORT), &web, &[&node]);

    // 40,000 connections of two flows each, which is more than the map holds.
    let [senders, receivers] =
        [&greedy.host, &outside].map(|it| Vec::from_iter((5000..5200).map(|port| it.bind_udp(port))));
    let mut asked = 0;
    let before = node.counted("watched");
    let mut use_all = || {
        for (sender, (port, receiver)) in senders.iter().flat_map(|it| (5000..).zip(&receivers).map(move |to| (it, to)))
        {
            for _ in 0..2 {
                sender.send_to(b"x", outside.at(V4, port)).unwrap();
                receiver.recv_from(&mut [0]).and_then(|(_, from)| receiver.send_to(b"x", from)).unwrap();
                sender.recv(&mut [0]).unwrap();
            }
            if port % 20 == 0 {
                assert_eq!(watched.ask().label(), "web");
                asked += 1;
            }
        }
    };
    eventually("the map is full", || {
        use_all();
        stored_flows(&node) > 64_000
    });
    use_all();
    assert!(node.counted("watched") - before < asked / 10, "{} of {asked}", node.counted("watched") - before);
    cached_flow(&client, Udp, web.at(V6, PORT), &web, &[&node]);
}
