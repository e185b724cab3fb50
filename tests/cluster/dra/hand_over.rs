//! A NIC goes from one claim to the next, in whichever order the kubelet calls.

use std::thread;

use nodeweir_lab::nics::{self, NicNode};
use nodeweir_lab::*;

use super::{fails_with, ip, pinned};

const OWN: &str = "172.19.0.2/24";

#[test]
fn the_next_claim_waits_for_the_last_ones_sandbox_and_no_longer() {
    let cluster = Cluster::start();
    let switch = nics::switch();
    let mut node = NicNode::new(&cluster, "a", &switch);
    node.start(&["--pod-network"]);
    let before = node.links();
    let _server = switch.serve(PORT);
    let [old, new] = ["old", "new"].map(|name| cluster.claim(&node, name, json!({}), pinned(&[OWN])));
    let first = node.run_pod(&old);
    // A scheduler's mistake takes the NIC from nobody.
    fails_with(node.prepare(&new), "device eth1 is held by claim old");

    cluster.api.delete(&old.path());
    thread::scope(|scope| {
        let preparation = scope.spawn(|| node.prepare(&new));
        for _ in 0..50 {
            assert_eq!(first.ask(Tcp, switch.at(V4, PORT)), Outcome::from(&switch, ip(OWN)));
            assert_eq!(node.status()["claims"][0]["attached"], true);
        }
        assert!(!preparation.is_finished());
        node.runtime.stop(&first);
        preparation.join().unwrap().unwrap();
    });
    let second = node.run_pod(&new);
    node.end_pod(first, &old);
    second.is_seen_as(Tcp, switch.at(V4, PORT), &switch, ip(OWN));
    node.end_pod(second, &new);
    node.is_as(&before);
}

#[test]
fn a_pod_groups_claim_serves_the_pod_that_uses_it() {
    let cluster = Cluster::start();
    let switch = nics::switch();
    let mut node = NicNode::new(&cluster, "a", &switch);
    node.start(&[]);
    let _server = switch.serve(PORT);
    let claim = cluster.claim(&node, "shared", json!({}), pinned(&[OWN]));
    let group = json!({"apiGroup": "scheduling.k8s.io", "resource": "podgroups", "name": "job", "uid": "uid-job"});
    cluster.api.patch(&(claim.path() + "/status"), json!({"status": {"reservedFor": [group]}}));
    let member = |name: &str| {
        let claims = json!({"spec": {"resourceClaims": [{"name": "nic", "resourceClaimName": "shared"}]}});
        cluster.api.apply(&merge(pod_object(&node, &format!("default/{name}")), claims))
    };
    cluster.api.apply(&pod_object(&node, "default/bystander"));
    let [first, second] = ["first", "second"].map(member);
    fails_with(node.prepare(&claim), "the claim has 2 consumers");

    let end = |pod: &Value| cluster.api.patch(&(Api::path(pod) + "/status"), json!({"status": {"phase": "Failed"}}));
    let run = |pod: &Value| {
        let sandbox = Host::bare(pod["metadata"]["name"].as_str().unwrap());
        node.runtime.run_as(&sandbox, pod["metadata"]["uid"].as_str().unwrap());
        node.runtime.create_container(&sandbox).unwrap();
        sandbox.is_seen_as(Tcp, switch.at(V4, PORT), &switch, ip(OWN));
        node.runtime.stop(&sandbox);
    };
    end(&second);
    node.prepare(&claim).unwrap();
    run(&first);
    // The kubelet does not prepare the claim again for the group's next pod.
    let third = member("third");
    let marker = node.folder(&format!("state-dir/claimed/pod-{}", third["metadata"]["uid"].as_str().unwrap()));
    eventually("it would wait even while no agent runs", || marker.exists());
    end(&first);
    run(&third);
}
