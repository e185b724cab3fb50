//! No forbidden packet passes while a pod starts, a policy changes or the agent restarts.

use nodeweir_lab::nics::{self, NicNode};
use nodeweir_lab::*;

use super::{FLAGS, SINK, at, claim, closed, dries_up, shared};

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
