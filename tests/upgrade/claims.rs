//! Claims that the released agent has prepared.

use std::net::IpAddr;

use nix::sys::signal::Signal;
use nodeweir_lab::nics::{self, NicNode};
use nodeweir_lab::*;

use super::released;

fn roll(node: &mut NicNode, program: std::path::PathBuf, flags: &[&str]) {
    if let Some(agent) = &mut node.agent {
        agent.signal(Signal::SIGTERM);
        assert!(agent.exit().success());
    }
    node.program = program;
    node.start(&[&["--pod-network"], flags].concat());
}

#[test]
fn claims_survive_an_upgrade() {
    let cluster = Cluster::start();
    let switch = nics::switch();
    let mut node = NicNode::new(&cluster, "a", &switch);
    switch.ip("link add port-2 master switch up type veth peer name eth2 netns a");
    node.ip("link set eth1 up\nlink set eth2 up alias spare\naddress add 172.20.0.2/16 dev eth2");
    let before = node.links();
    let _server = switch.serve(PORT);
    let pin = |host: u8| json!({"interface": {"addresses": [format!("172.19.0.{host}/24")]}});
    let shared = || json!({"mode": "macvlan"});
    let mut whole = cluster.claim_of(&node, "whole", &[("eth2", json!({"ranges": ["172.19.0.0/24"]}), json!({}))]);
    // The class has no limits, so only the released agent would let these two choose their addresses.
    let [pinned, waiting] =
        [("pinned", 200), ("waiting", 201)].map(|(name, host)| cluster.claim(&node, name, shared(), pin(host)));
    let rival = cluster.claim(&node, "rival", merge(shared(), pin(200)), json!({}));
    let speaks_as =
        |pod: &Host, host: u8| pod.is_seen_as(Tcp, switch.at(V4, PORT), &switch, IpAddr::from([172, 19, 0, host]));

    roll(&mut node, released("nodeweir"), &[]);
    [&whole, &pinned, &waiting].iter().for_each(|claim| node.prepare(claim).unwrap());
    let [first, second] = ["whole", "pinned"].map(|name| node.pod(name));
    for (pod, host) in [(&first, 2), (&second, 200)] {
        node.runtime.run(pod);
        speaks_as(pod, host);
    }
    let traffic = [&first, &second].map(|pod| Traffic::start(pod, Tcp, &[switch.at(V4, PORT)]));

    // The released agent stored no path, and now the runtime gives none either.
    node.agent = None;
    node.runtime.lose_paths();
    [&whole, &pinned, &waiting].iter().for_each(|claim| drop(cluster.show_pod(&node, claim)));
    roll(&mut node, binary("nodeweir"), &["--dra-policy"]);
    node.runtime.create_container(&first).unwrap();
    assert_eq!([whole.addresses(), pinned.addresses()], [["172.19.0.2/24"], ["172.19.0.200/24"]]);
    let lease = || cluster.api.send("GET", "/apis/networking.k8s.io/v1/ipaddresses/172.19.0.200", "", "");
    eventually("the pinned address is leased", || lease().is_ok());
    assert!(node.prepare(&rival).unwrap_err().contains("held by resourceclaims default/pinned"));
    node.unprepare(&rival).unwrap();
    let third = node.run_pod(&waiting);
    speaks_as(&third, 201);
    // Their records have no class, which policies go by.
    cluster.define_nic_policies();
    let from_whole = json!([{"from": [{"podSelector": policy::app("whole")}]}]);
    cluster.api.apply(&nics::policy(
        "pinned",
        "any",
        json!({"podSelector": policy::app("pinned"), "ingress": from_whole}),
    ));
    let guarded = ([172, 19, 0, 200], PORT).into();
    third.becomes_blocked(Tcp, guarded, (&first, guarded));
    traffic.into_iter().for_each(|traffic| drop(traffic.finish_unharmed()));

    node.end_pod(first, &whole);
    node.end_pod(second, &pinned);
    whole.allocate(&node, "next");
    let next = cluster.run_shown_pod(&node, &whole);
    speaks_as(&next, 2);
    node.end_pod(next, &whole);
    node.end_pod(third, &waiting);
    node.is_as(&before);
}
