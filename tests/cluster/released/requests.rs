//! The lines between the plugin and the agent. During an upgrade, a runtime may still run the older plugin.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nodeweir_lab::*;

const ADMIT: &str = "{\"request\":\"admit\",\"addresses\":[\"10.244.1.2\",\"fd00:244:0:1::2\"]}\n";
const SYNC_HOST_PORTS: &str = "{\"request\":\"syncHostPorts\"}\n";
const DONE: &str = "{\"Ok\":null}\n";
const PATIENCE: Duration = Duration::from_secs(20);

fn read_line(stream: &UnixStream) -> String {
    let mut line = String::new();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    BufReader::new(stream).read_line(&mut line).unwrap();
    line
}

fn ask(node: &Node, request: &str) -> String {
    let mut stream = within(PATIENCE, || UnixStream::connect(node.folder("state-dir/agent.sock")));
    stream.write_all(request.as_bytes()).unwrap();
    read_line(&stream)
}

#[test]
fn the_agent_answers_the_released_plugin() {
    let cluster = Cluster::start();
    let mut node = cluster.node_with("a", Proxy::Nodeweir, &["--network-policy"]);
    let _pod = cluster.pod(&node, "default/web", json!({}));
    assert_eq!([ask(&node, ADMIT), ask(&node, SYNC_HOST_PORTS)], [DONE; 2]);

    // Without policies there is nothing to wait for, and without the pod network there are no hostPorts.
    node.start_agent(&[]);
    assert_eq!(ask(&node, ADMIT), DONE);
    let refusal = ask(&node, SYNC_HOST_PORTS);
    assert!(refusal.starts_with("{\"Err\":\"") && refusal.ends_with("\"}\n"), "{refusal}");
}
