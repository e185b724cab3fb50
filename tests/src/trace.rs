//! `explain` across nodes, carried as the kubectl plugin carries it.

use std::io::Write;
use std::process::Stdio;

use serde_json::Value;

use crate::Node;

/// Begins at the first of the `nodes`, and returns the report as JSON.
pub fn explain_across(nodes: &[&Node], question: &str) -> Value {
    let mut node = nodes[0];
    let mut trace = String::from("null");
    for _ in 0..20 {
        let mut command = node.operator_command(&format!("explain {question} --relay answer --output json"));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(trace.as_bytes()).unwrap();
        let output = child.wait_with_output().unwrap();
        assert!(output.status.success(), "{question}: {}", String::from_utf8_lossy(&output.stderr));
        let reply = String::from_utf8(output.stdout).unwrap();
        let Some((name, rest)) = reply.strip_prefix("ask node ").and_then(|rest| rest.split_once('\n')) else {
            return serde_json::from_str(&reply).unwrap();
        };
        node = nodes.iter().find(|node| node.name == name).unwrap();
        trace = rest.into();
    }
    panic!("the trace of {question} does not end");
}
