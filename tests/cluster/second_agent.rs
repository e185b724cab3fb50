//! Two agents on one node.

use nix::sys::signal::Signal;
use nodeweir_lab::*;

const FLAGS: [&str; 2] = ["--pod-network", "--network-policy"];

#[test]
fn a_second_agent_waits_and_takes_over_when_the_first_has_gone() {
    let cluster = Cluster::start();
    let mut node = cluster.node_with("a", Proxy::Nodeweir, &FLAGS);
    let second = |more: &[&str]| node.spawn("nodeweir", node.agent_command().args(FLAGS).args(more));
    let mut other_agents = [second(&[]), second(&["--services=false", "--state-dir=/run/lab/other"])];
    for other_agent in &mut other_agents {
        assert!(other_agent.logs("waiting until it exits").contains("another agent on this node"));
        other_agent.signal(Signal::SIGTERM);
        assert!(other_agent.exit().success());
    }
    let client = cluster.pod(&node, "default/client", json!({}));
    assert_eq!(node.metric("nodeweir_table_repairs_total"), 0.0);

    let successor = second(&[]);
    successor.logs("waiting until it exits");
    node.agent = Some(successor);
    eventually("it is ready", || node.health("/readyz").is_some_and(|reply| reply.status == 200));
    let web = cluster.pod(&node, "default/web", json!({}));
    cluster.api.apply(&policy::deny_all("default"));
    client.becomes_blocked(Tcp, web.at(V4, PORT), (&node, web.at(V4, PORT)));
}

#[test]
fn an_agent_with_other_features_runs_and_leaves_the_socket_alone() {
    let cluster = Cluster::start();
    let mut node = cluster.idle_node("a", Subnet::Near);
    node.start_agent(&[&FLAGS[..], &["--services=false"]].concat());
    let proxy = node.spawn("nodeweir", &mut node.agent_command());
    proxy.logs("another agent serves");
    let [client, web] = ["default/client", "default/web"].map(|name| cluster.pod(&node, name, json!({})));
    client.reaches(Tcp, cluster.service("web", json!({}), &[&web]).cluster_ip(V4), &["web"]);
    drop(proxy);
    cluster.pod(&node, "default/late", json!({}));

    // Something else takes the socket, and leaves it dead.
    let socket = node.folder("state-dir").join("agent.sock");
    std::fs::remove_file(&socket).unwrap();
    drop(std::os::unix::net::UnixListener::bind(&socket));
    eventually("the socket is back", || node.run("status").is_ok());
    cluster.pod(&node, "default/later", json!({}));
}

#[test]
fn a_process_without_privileges_holds_up_neither_a_start_nor_a_switch_nor_the_cleanup() {
    let cluster = Cluster::start();
    let mut node = cluster.node_with("a", Proxy::Nodeweir, &FLAGS);
    let [client, web] = ["default/client", "default/web"].map(|name| cluster.pod(&node, name, json!({})));
    let to = cluster.service("web", json!({}), &[&web]).cluster_ip(V4);
    client.reaches(Tcp, to, &["web"]);
    node.agent = None;
    // The kubelet makes the folder readable for all.
    let marker = std::fs::File::open(node.folder("state-dir/services.on")).unwrap();
    marker.lock().unwrap();
    node.start(Proxy::Nodeweir, &FLAGS);
    cluster.pod(&node, "default/late", json!({})).reaches(Tcp, to, &["web"]);
    drop(marker);

    // The control socket of one agent is no sign of another.
    let first = node.agent.take();
    node.spawn_agent(&["--services=false", dns::FLAG]);
    node.agent().logs("another agent serves");
    drop(first);
    node.start_agent(&["--services=false", "--pod-network"]);
    assert!(!node.sh("nft list tables").lines().any(|line| line == "table ip nodeweir"));
    node.agent = None;
    node.run("cleanup").unwrap();
}
