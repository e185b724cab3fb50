//! What scripts and dashboards read: JSON, metrics and HTTP routes. Later versions may only add.

use std::collections::BTreeSet;
use std::time::Duration;

use nodeweir_lab::policy::{app, policy};
use nodeweir_lab::*;

use super::{EVERYTHING, lines, maps, restore};

type Lines = BTreeSet<String>;

/// They give values to the keys of `/configz` that are null by default.
const SETTINGS: [&str; 11] = [
    "--bind-address=192.168.10.10",
    "--healthz-bind-address=0.0.0.0:10256",
    "--metrics-bind-address=127.0.0.1:10249",
    "--cluster-cidr=10.244.0.0/16,fd00:244::/48",
    "--detect-local-mode=ClusterCIDR",
    "--pod-bridge-interface=bridge",
    "--pod-interface-name-prefix=nwp",
    "--nodeport-addresses=all",
    "--iptables-masquerade-bit=14",
    "--ipvs-scheduler=rr",
    "--oom-score-adj=0",
];

const ROUTES: [(u16, &[&str]); 2] = [
    (10256, &["/healthz", "/livez", "/readyz", "/none"]),
    (10249, &["/metrics", "/metrics/slis", "/healthz", "/proxyMode", "/configz", "/flagz", "/statusz", "/none"]),
];

/// A line for each key, and another with its type unless it is null.
fn shape(path: &str, value: &Value, found: &mut Lines) {
    found.insert(path.into());
    let kind = match value {
        Value::Null => return,
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(items) => {
            items.iter().for_each(|item| shape(&format!("{path}[]"), item, found));
            "array"
        }
        Value::Object(fields) => {
            fields.iter().for_each(|(key, value)| shape(&format!("{path}.{key}"), value, found));
            "object"
        }
    };
    found.insert(format!("{path} {kind}"));
}

/// A command that finds a fault prints its report, and then an error.
fn report(node: &Node, arguments: &str) -> Value {
    let text = node.run(&format!("{arguments} --output json")).unwrap_or_else(|text| text);
    let report = serde_json::Deserializer::from_str(&text).into_iter().next().and_then(Result::ok);
    report.unwrap_or_else(|| panic!("{arguments}: {text}"))
}

fn commands(node: &Node, found: &mut Lines) {
    let mut status = report(node, "status");
    // Which features have had an error varies, so they share their lines.
    for (name, state) in std::mem::take(status["features"].as_object_mut().unwrap()) {
        found.insert(format!("feature {name}"));
        shape("json status.features.*", &state, found);
    }
    shape("json status", &status, found);
    for target in ["default/web --from default/client", "default/empty"] {
        shape("json explain", &report(node, &format!("explain {target}")), found);
    }
    let doctor = report(node, "doctor");
    shape("json doctor", &doctor, found);
    let checks = doctor["checks"].as_array().unwrap();
    found.extend(checks.iter().map(|it| format!("check {}", it["check"].as_str().unwrap())));
}

fn routes(node: &Node, found: &mut Lines) {
    for (port, paths) in ROUTES {
        for path in paths {
            let reply = node.get((V4.localhost(), port).into(), path).unwrap();
            let kind = reply.headers.lines().find_map(|line| line.strip_prefix("content-type: ")).unwrap_or("none");
            found.insert(format!("route {port}{path} {} {kind}", reply.status));
            if kind.starts_with("application/json") {
                shape(&format!("json {path}"), &reply.json(), found);
            }
        }
    }
}

fn metrics(node: &Node, found: &mut Lines) {
    for line in node.metrics().lines() {
        if let Some(name_and_type) = line.strip_prefix("# TYPE ") {
            found.insert(format!("metric {name_and_type}"));
        } else if let Some((name, labels)) = line.split_once('{').filter(|_| !line.starts_with('#')) {
            let names = labels.split("\",").filter_map(|label| Some(label.split_once('=')?.0));
            found.extend(names.map(|label| format!("label {name} {label}")));
        }
    }
}

fn interface(node: &Node) -> Lines {
    let mut found = Lines::new();
    commands(node, &mut found);
    routes(node, &mut found);
    metrics(node, &mut found);
    found
}

/// Fails with the lines of the released version that `found` lacks.
fn covers<'a>(found: &Lines, released: &[&'a str]) -> Result<(), Vec<&'a str>> {
    let missing: Vec<_> = released.iter().copied().filter(|&line| !found.contains(line)).collect();
    if missing.is_empty() { Ok(()) } else { Err(missing) }
}

#[test]
fn the_interface_only_grows() {
    // A node with something in every list of every report.
    let cluster = Cluster::start();
    let mut node = cluster.idle_node("a", Subnet::Near);
    let _far = cluster.idle_node("far", Subnet::Far);
    restore(&node, &["dra.db"]);
    maps::load_guard(&node);
    node.start(Proxy::Nodeweir, &[&EVERYTHING[..], &SETTINGS].concat());
    let [client, web] = ["default/client", "default/web"].map(|name| cluster.pod(&node, name, json!({})));
    cluster.api.apply(&policy("default", "web", json!({"podSelector": app("web"), "ingress": [{}]})));
    let empty = cluster.service("empty", json!({}), &[]);
    let service = cluster.service("web", json!({"spec": {"type": "NodePort", "sessionAffinity": "ClientIP"}}), &[&web]);
    client.reaches(Tcp, service.cluster_ip(V4), &["web"]);
    client.reaches(Tcp, empty.cluster_ip(V4), &["refused"]);

    let (of_cleanup, of_agent): (Vec<_>, Vec<_>) =
        lines(include_str!("interface.txt")).partition(|line| line.starts_with("json cleanup"));
    let mut found = Lines::new();
    within(Duration::from_secs(20), || {
        found = interface(&node);
        covers(&found, &of_agent)
    });

    // A folder in the place of a file gives it something to fail on.
    node.agent = None;
    node.sh(&format!("cd {}; rm dns.on; mkdir dns.on", node.folder("state-dir").display()));
    shape("json cleanup", &report(&node, "cleanup"), &mut found);
    // With --nocapture, this gives the lines to add at the next release.
    found.iter().for_each(|line| println!("{line}"));
    assert_eq!(covers(&found, &of_cleanup), Ok(()));
}
