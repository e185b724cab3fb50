//! The lines between the plugin and the agent. During an upgrade or a rollback, either can be the older.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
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

#[test]
fn the_plugin_asks_as_the_released_agent_expects() {
    let lab = Lab::enter();
    let (node, state) = (lab.host("a", Subnet::Near), lab.path("state"));
    std::fs::create_dir(&state).unwrap();
    let agent = UnixListener::bind(state.join("agent.sock")).unwrap();
    agent.set_nonblocking(true).unwrap();
    // What the released agent writes in its conflist, and a runtime adds.
    let configuration = json!({
        "ranges": ["10.244.1.0/24", "fd00:244:0:1::/64"], "mtu": 1500, "networkPolicy": true, "stateDir": state,
        "capabilities": {"portMappings": true, "bandwidth": true},
        "runtimeConfig": {"portMappings": [{"hostPort": 81, "containerPort": PORT, "protocol": "tcp"}]},
    });
    let call = Call::new(&node, &Host::bare("web"), configuration);
    let run = |command: &str, exchanges: &[(&str, &str)]| {
        let mut plugin = call.start(command);
        Call::send(&mut plugin, call.configuration.to_string().as_bytes());
        for (request, answer) in exchanges {
            let (mut stream, _) = within(PATIENCE, || agent.accept());
            assert_eq!(read_line(&stream), *request);
            stream.write_all(answer.as_bytes()).unwrap();
        }
        let outcome = Call::finish(plugin);
        assert!(agent.accept().is_err(), "{command} asked for more");
        outcome
    };

    run("ADD", &[(ADMIT, DONE), (SYNC_HOST_PORTS, DONE)]).unwrap();
    run("DEL", &[(SYNC_HOST_PORTS, DONE)]).unwrap();
    let next = ADMIT.replace("2\"", "3\"");
    let refused = run("ADD", &[(&next, "{\"Err\":\"not now\"}\n"), (SYNC_HOST_PORTS, DONE)]).unwrap_err();
    assert!(refused.message.contains("not now"), "{refused:?}");
}
