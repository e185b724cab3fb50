//! A start that fails, and is tried again.

use std::fs;

use nodeweir_lab::nics::{self, NicNode};
use nodeweir_lab::*;

use super::{ip, open_macvlan, pinned};

fn threads_of_dra(node: &Node) -> usize {
    let threads = fs::read_dir(format!("/proc/{}/task", node.agent().id())).unwrap().flatten();
    let names = threads.filter_map(|thread| fs::read_to_string(thread.path().join("comm")).ok());
    names.filter(|name| name.starts_with("dra")).count()
}

fn parts_of_dra(node: &Node) -> Vec<(String, Value)> {
    let features = node.status()["features"].as_object().unwrap().clone().into_iter();
    features.filter(|(name, _)| name.starts_with("dra")).map(|(name, it)| (name, it["state"].clone())).collect()
}

#[track_caller]
fn serves_a_claim(cluster: &Cluster, node: &NicNode, switch: &Host) {
    node.agent().logs("connected through NRI");
    let _server = switch.serve(PORT);
    let claim = cluster.claim(node, "late", open_macvlan(), pinned(&["172.19.0.7/24"]));
    node.run_pod(&claim).is_seen_as(Tcp, switch.at(V4, PORT), switch, ip("172.19.0.7"));
}

#[test]
fn an_agent_that_starts_on_a_full_disk_serves_claims_once_there_is_room() {
    let cluster = Cluster::start();
    let switch = nics::switch();
    let mut node = NicNode::new(&cluster, "a", &switch);
    let state_dir = node.folder("state-dir").display().to_string();
    node.sh(&format!(
        "mount -t tmpfs -o size=4m,shared disk {state_dir}
         dd if=/dev/zero of={state_dir}/ballast bs=4k count=2000 2>/dev/null || true"
    ));
    node.spawn_agent(&["--pod-network", "--dra"]);
    eventually("the agent answers", || node.run("status").is_ok());
    assert_eq!(parts_of_dra(&node), [("dra".to_owned(), json!("Unavailable"))]);

    node.sh(&format!("rm {state_dir}/ballast"));
    eventually("the agent is ready", || node.health("/readyz").is_some_and(|reply| reply.status == 200));
    serves_a_claim(&cluster, &node, &switch);
}

#[test]
fn a_start_that_fails_at_its_last_step_leaves_nothing_running() {
    let cluster = Cluster::start();
    let switch = nics::switch();
    let mut node = NicNode::new(&cluster, "a", &switch);
    // The sockets for the kubelet come after all workers have been built.
    let obstacle = node.folder("kubelet");
    fs::write(&obstacle, "").unwrap();
    node.start_agent(&["--pod-network", "--dra"]);
    let failed_at = || node.status()["features"]["dra"]["lastErrorTime"].take();
    let first = failed_at();
    eventually("it has tried again", || failed_at() != first);
    assert_eq!(parts_of_dra(&node), [("dra".to_owned(), json!("Unavailable"))]);
    eventually_eq(|| threads_of_dra(&node), 0);
    assert_eq!(node.agent().lines_with("cannot listen on").len(), 1);
    assert_eq!(node.status()["sources"]["resourceslices"], Value::Null);
    assert_eq!(cluster.api.get("/apis/resource.k8s.io/v1/resourceslices")["items"], json!([]));

    fs::remove_file(obstacle).unwrap();
    serves_a_claim(&cluster, &node, &switch);
    assert_eq!(threads_of_dra(&node), 3);
    assert_eq!(node.metrics().matches("# TYPE nodeweir_claim_ready").count(), 1);
}
