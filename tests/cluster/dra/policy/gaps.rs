//! No forbidden packet passes while a pod starts, a policy changes or the agent restarts.

use std::net::SocketAddrV6;

use nodeweir_lab::nics::{self, NicNode};
use nodeweir_lab::*;

use super::{FLAGS, SINK, at, claim, closed, dries_up, only_from, shared};

#[test]
fn a_nic_is_isolated_from_its_first_packet_and_while_the_agent_is_down() {
    let cluster = Cluster::start();
    cluster.define_nic_policies();
    let switch = nics::switch();
    let mut node = NicNode::new(&cluster, "a", &switch);
    node.start(&FLAGS);
    let before = node.links();
    let policy = cluster.api.apply(&nics::policy("closed", "red", closed("web")));
    let class = merge(shared("red").1, json!({"interface": {"hardwareAddr": "02:00:00:00:00:10"}}));
    let claim = claim(&cluster, &node, ("red", class), "web", 10);
    node.prepare(&claim).unwrap();

    // Both floods are under way before the NIC is there. The pod's begins to leave once it has a route.
    let pod = Host::bare("web");
    let sinks = [pod.sink(SINK), switch.sink(SINK)];
    let targets = Family::ALL.map(|family| at(10, family, SINK));
    for to in targets {
        switch.ip(&format!("neighbour add {} lladdr 02:00:00:00:00:10 dev switch", to.ip()));
    }
    let inward = Flood::start(&switch, &targets);
    let senders = Family::ALL.map(|family| (pod.udp(family), switch.at(family, SINK)));
    let outward = Background::start(move |()| senders.iter().for_each(|(socket, to)| _ = socket.send_to(b"out", to)));
    let nothing_has_passed = || {
        inward.advance();
        outward.advance(1000);
        sinks.iter().for_each(Sink::got_nothing);
    };

    // The pod's labels are unknown, so its NIC waits.
    node.runtime.run(&pod);
    node.runtime.create_container(&pod).unwrap_err();
    cluster.show_pod(&node, &claim);
    claim.says("Attached");
    node.runtime.create_container(&pod).unwrap();
    nothing_has_passed();

    for port in 1..20 {
        let rules = json!([{"ports": [{"port": port}]}]);
        let spec = merge(closed("web"), json!({"ingress": rules, "egress": rules}));
        cluster.api.apply(&nics::policy("closed", "red", spec));
    }
    node.agent = None;
    nothing_has_passed();
    cluster.api.restart(&cluster, || {
        node.spawn_agent(&[&["--dra"], &FLAGS[..]].concat());
        node.agent().logs("connected through NRI");
        nothing_has_passed();
    });
    node.start(&FLAGS);
    nothing_has_passed();

    // A pod with NET_ADMIN cannot remove a locked table, and gets an unlocked one back.
    if node.finding("table-lock")["result"] == "ok" {
        pod.sh("nft flush ruleset");
        nothing_has_passed();
    }
    node.start(&[&FLAGS[..], &["--lock-tables=false"]].concat());
    nothing_has_passed();
    pod.sh("nft flush ruleset");
    eventually("the tables are back", || pod.sh("nft list tables").lines().count() == 2);
    dries_up(&inward, &sinks[0]);
    dries_up(&inward, &sinks[1]);

    // That holds too for a table without a policy, which the next policy builds on.
    cluster.api.delete(&Api::path(&policy));
    sinks.iter().for_each(Sink::gets_some);
    pod.sh("nft list tables | sed 's/^/flush /' | nft -f -");
    eventually("its rules are back", || pod.sh("nft list ruleset").contains("drop"));
    cluster.api.apply(&nics::policy("closed", "red", closed("web")));
    sinks.iter().for_each(|sink| dries_up(&inward, sink));

    // Rules that nothing would update go, and come back with the flag.
    node.start(&["--pod-network"]);
    sinks.iter().for_each(Sink::gets_some);
    node.finds("unenforced-nic-policies", "warning", &["MultiNetworkPolicy"]);
    node.start(&FLAGS);
    sinks.iter().for_each(|sink| dries_up(&inward, sink));
    cluster.api.delete(&Api::path(&policy));
    sinks.iter().for_each(Sink::gets_some);

    node.agent = None;
    node.run("cleanup").unwrap();
    assert_eq!(pod.sh("nft list tables"), "");
    node.is_as(&before);
}

#[test]
fn a_first_policy_cuts_a_stream_and_goes_by_no_address_that_a_claim_was_refused() {
    let cluster = Cluster::start();
    cluster.define_nic_policies();
    let switch = nics::switch();
    let [mut a, mut b] = ["a", "b"].map(|name| NicNode::new(&cluster, name, &switch));
    [&mut a, &mut b].into_iter().for_each(|node| node.start(&FLAGS));
    let claims = [(&a, "web", 10), (&b, "client", 11)]
        .map(|(node, name, host)| claim(&cluster, node, shared("red"), name, host));
    let web = cluster.run_shown_pod(&a, &claims[0]);
    let client = cluster.run_shown_pod(&b, &claims[1]);
    let usurper = claim(&cluster, &a, shared("red"), "usurper", 11);
    cluster.show_pod(&a, &usurper);
    a.prepare(&usurper).unwrap_err();

    // The switch asks once, and the pod streams to it from then on.
    let [server, viewer] = [&*web, &switch].map(|host| host.bind_udp(5000));
    viewer.send_to(b"play", at(10, V4, 5000)).unwrap();
    let (_, to) = server.recv_from(&mut [0; 8]).unwrap();
    drop(viewer);
    let viewer = switch.sink(5000);
    let stream = Background::start(move |()| _ = server.send_to(b"frame", to));
    viewer.gets_some();
    let policy = cluster.api.apply(&nics::policy("web", "red", only_from("web", "client")));
    eventually("the stream is cut", || {
        viewer.take();
        stream.advance(1000);
        viewer.take().is_empty()
    });
    switch.is_blocked(Tcp, at(10, V4, PORT), (&client, at(10, V4, PORT)));

    // A pod hears its own multicast, and nobody else's in its name.
    let sink = web.sink(SINK);
    let link: u32 = web.sh("ip -json link show net1 | jq '.[0].ifindex'").parse().unwrap();
    let all_nodes = |link| SocketAddrV6::new("ff02::1".parse().unwrap(), SINK, 0, link).into();
    for to in [at(255, V4, SINK), all_nodes(link)] {
        let socket = web.udp(Family::of(to.ip()));
        socket.set_broadcast(true).and_then(|()| socket.send_to(to.to_string().as_bytes(), to)).unwrap();
        eventually_eq(|| sink.take(), [to.to_string()]);
    }
    switch.ip("address add fd00:19::10/128 dev lo");
    let bridge = switch.sh("ip -json link show switch | jq '.[0].ifindex'").parse().unwrap();
    let forged = Flood::of(vec![(switch.forge(at(10, V6, 0).ip()), all_nodes(bridge), b"forged".to_vec())]);
    sink.got_nothing();
    drop(forged);

    // The pod outlives its object and its policy, and the agent restarts.
    let flood = Flood::start(&switch, &[at(10, V4, SINK)]);
    a.agent = None;
    cluster.api.delete("/api/v1/namespaces/default/pods/web");
    cluster.api.delete(&Api::path(&policy));
    a.start(&FLAGS);
    eventually_eq(|| a.status()["features"]["dra-policy"]["state"].take(), "Ready");
    flood.advance();
    sink.got_nothing();
}
