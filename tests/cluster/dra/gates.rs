//! No pod without its NIC, and a status that says what is so.

use nodeweir_lab::nics::{self, NicNode};
use nodeweir_lab::*;

use super::{fails_with, ip, pinned};

const OWN: &str = "172.19.0.2/24";

#[test]
fn no_container_starts_without_its_nic() {
    let cluster = Cluster::start();
    let switch = nics::switch();
    let mut node = NicNode::new(&cluster, "a", &switch);
    let _server = switch.serve(PORT);
    let mut claim = cluster.claim(&node, "first", json!({}), pinned(&[OWN]));
    let has_nic = |pod: &Host| pod.is_seen_as(Tcp, switch.at(V4, PORT), &switch, ip(OWN));

    on_our_pod_network(&mut node, &mut claim, has_nic);
    claim.allocate(&node, "chained");
    under_another_plugin(&mut node, &claim, has_nic);
    claim.allocate(&node, "clashing");
    while_the_agent_runs(&cluster, &mut node, &mut claim, has_nic);
}

fn on_our_pod_network(node: &mut NicNode, claim: &mut nics::Claim, has_nic: impl Fn(&Host)) {
    node.start(&["--pod-network"]);
    node.prepare(claim).unwrap();
    node.agent = None;
    let pod = Host::bare("first");
    let _plain = node.pod("plain");
    let waits = |node: &Node| {
        let failure = node.cni(&pod).run("ADD").unwrap_err();
        assert!(failure.code == 11 && failure.message.contains("waits for its claimed NICs"), "{failure:?}");
    };
    waits(node);
    node.start_agent(&["--pod-network"]);
    waits(node);

    node.start(&["--pod-network"]);
    node.cni(&pod).run("ADD").unwrap();
    node.agent = None;
    node.runtime.run(&pod);
    has_nic(&pod);

    // The kubelet does not prepare a claim again for its second pod.
    node.start(&["--pod-network"]);
    claim.reserve_for(&["first", "rival"]);
    eventually("the agent knows the second pod", || node.folder("state-dir/claimed/pod-uid-rival").exists());
    let rival = Host::bare("rival");
    assert!(node.cni(&rival).run("ADD").unwrap_err().message.contains("in use by pod first"));
    node.agent = None;
    assert_eq!(node.cni(&rival).run("ADD").unwrap_err().code, 11);
    claim.reserve_for(&["rival"]);
    node.start(&["--pod-network"]);
    eventually("the second pod starts", || node.cni(&rival).run("ADD").is_ok());
    has_nic(&rival);
    node.unprepare(claim).unwrap();
}

fn under_another_plugin(node: &mut NicNode, claim: &nics::Claim, has_nic: impl Fn(&Host)) {
    node.start(&[]);
    node.finds("nic-gate", "warning", &["can start without its NICs"]);
    node.start(&["--dra-cni-plugin"]);
    node.finds("nic-gate", "warning", &["names nodeweir-nics"]);
    let list = node.folder("cni-conf-dir/10-other.conflist");
    std::fs::write(&list, json!({"plugins": [{"type": "ptp"}, {"type": "nodeweir-nics"}]}).to_string()).unwrap();
    node.finds("nic-gate", "ok", &["10-other.conflist"]);

    node.prepare(claim).unwrap();
    node.agent = None;
    let plugin = node.folder("cni-bin-dir/nodeweir-nics");
    let earlier = json!({"cniVersion": "1.0.0", "ips": [], "own": 1});
    let add = |node: &Node, pod: &Host| {
        let mut call = Call::new(node, pod, json!({"stateDir": node.folder("state-dir"), "prevResult": earlier}));
        call.plugin.clone_from(&plugin);
        call.run("ADD").map_err(|failure| failure.code)
    };
    let [pod, plain] = ["chained", "foreign"].map(Host::bare);
    assert_eq!([add(node, &pod), add(node, &plain)], [Err(11), Ok(earlier.clone())]);
    node.start(&[]);
    assert_eq!(add(node, &pod), Ok(earlier.clone()));
    has_nic(&pod);

    // The runtime could start no pod without a plugin that its list names.
    node.agent = None;
    assert!(node.run("cleanup").unwrap().contains("still names") && plugin.exists());
    std::fs::remove_file(list).unwrap();
    assert!(node.run("cleanup").is_ok() && !plugin.exists());
    node.start(&[]);
}

fn while_the_agent_runs(cluster: &Cluster, node: &mut NicNode, claim: &mut nics::Claim, has_nic: impl Fn(&Host)) {
    let [pod, second] = ["clashing", "second"].map(Host::bare);
    pod.ip("link add net1 type bridge");
    node.prepare(claim).unwrap();
    node.runtime.run(&pod);
    fails_with(node.runtime.create_container(&pod), "already has a link of that name");
    cluster.api.has_event(("Pod", "clashing"), "NicNotAttached", "already has a link of that name");
    claim.says("AttachFailed");
    pod.ip("link delete net1");
    has_nic(&pod);
    node.runtime.create_container(&pod).unwrap();

    claim.reserve_for(&["clashing", "second"]);
    eventually("the agent knows the second pod", || node.folder("state-dir/claimed/pod-uid-second").exists());
    node.runtime.run(&second);
    fails_with(node.runtime.create_container(&second), "in use by pod clashing");
    cluster.api.restart(cluster, || fails_with(node.runtime.create_container(&second), "in use by pod clashing"));
    // A runtime that waits for the CDI device does not ask again, so even a new agent must hand over by itself.
    node.start(&[]);
    node.runtime.stop(&pod);
    pod.delete();
    claim.reserve_for(&["second"]);
    has_nic(&second);
    node.runtime.create_container(&second).unwrap();
}

#[test]
fn the_status_follows_the_device_and_the_device_its_namespace() {
    let cluster = Cluster::start();
    let switch = nics::switch();
    let mut node = NicNode::new(&cluster, "a", &switch);
    node.start(&["--pod-network"]);
    let before = node.links();
    let _server = switch.serve(PORT);
    let claim = cluster.claim(&node, "watched", json!({}), pinned(&[OWN]));
    let pod = node.run_pod(&claim);
    claim.says("Attached");
    assert!(node.run("explain 172.19.0.2:80").unwrap().contains("is on net1 of pod watched"));

    // The runtime lists the live sandbox without a path, and the NIC stays without a moment's break.
    let index = || {
        pod.sh(
            "ip -o link show net1 | cut -d: -f1; ip -s -s -json link show net1 | jq '.[0].stats64.tx.carrier_changes'",
        )
    };
    let untouched = index();
    node.runtime.lose_paths();
    node.start(&["--pod-network"]);
    node.runtime.create_container(&pod).unwrap();
    assert_eq!((index(), node.agent().lines_with("took back").len()), (untouched, 0));
    pod.is_seen_as(Tcp, switch.at(V4, PORT), &switch, ip(OWN));

    for (host, change, reason) in [
        (&switch, "link set port-a down", "NoCarrier"),
        (&pod.host, "link set net1 down", "LinkDown"),
        (&pod.host, "link set net1 up\naddress flush dev net1", "NoCarrier"),
        (&switch, "link set port-a up", "AddressMissing"),
        (&pod.host, "address add 172.19.0.2/24 dev net1", "Attached"),
    ] {
        host.ip(change);
        claim.says(reason);
        assert_eq!(node.metric("nodeweir_claim_ready") == 1.0, reason == "Attached");
        assert_eq!(node.status()["claims"][0]["reason"], reason);
    }

    // The sandbox ends while no agent runs, and the runtime still lists it just as before.
    node.agent = None;
    pod.remove();
    node.start(&["--pod-network"]);
    claim.says("Prepared");
    node.unprepare(&claim).unwrap();
    node.is_as(&before);
}
