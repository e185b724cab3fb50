//! `dra.db`, with a claim in each state that the released driver stores. Each is named after its state.

use nodeweir_lab::*;

use super::{columns, restore};

/// Whether the link is up, and its MAC, MTU, alias and first address.
fn describe(node: &Node, link: &str) -> Option<Value> {
    let links: Value = serde_json::from_str(&node.try_sh(&format!("ip -json address show {link}")).ok()?).unwrap();
    let text = node.ip(&format!("link show {link}"));
    let link = &links[0];
    let is_up = link["flags"].as_array().unwrap().contains(&json!("UP"));
    let alias = text.split_once("alias ").map(|(_, alias)| alias);
    Some(json!([is_up, link["address"], link["mtu"], alias, link["addr_info"][0]["local"]]))
}

pub fn opens_whole(cluster: &Cluster) {
    let mut node = cluster.idle_node("b", Subnet::Near);
    // The NICs of the claims with a sandbox, as they are when the kernel has handed them back from a dead one.
    for claim in ["attaching", "attached", "failing"] {
        node.ip(&format!(
            "link add {claim} mtu 1400 type veth\nlink set {claim} alias \"nodeweir claim uid-{claim}-0\""
        ));
    }
    restore(&node, &["dra.db"]);
    node.start(Proxy::Nodeweir, &["--dra"]);

    let mut claims =
        columns(&node.status()["claims"], &["claim", "pod", "device", "interface", "addresses", "attached"]);
    claims.sort_by_key(Value::to_string);
    let claim = |name: &str, number: u8| {
        let addresses = json!([format!("192.168.77.{number}/24"), format!("fd00:77::{number}/64")]);
        let addresses = if name == "leasing" { json!([]) } else { addresses };
        json!([
            format!("default/{name}"),
            format!("pod-{name}"),
            format!("ens{number}"),
            "net1",
            addresses,
            name == "attached"
        ])
    };
    let expected = [("attached", 4), ("attaching", 3), ("failed", 6), ("failing", 5), ("leasing", 1), ("prepared", 2)];
    assert_eq!(claims, expected.map(|(name, number)| claim(name, number)));

    // The agent takes back what was left half attached, and `cleanup` the rest.
    let original =
        |number| Some(json!([true, format!("02:00:00:00:01:0{number}"), 1500, "spare", format!("172.19.{number}.2")]));
    eventually_eq(|| [describe(&node, "ens3"), describe(&node, "ens5")], [original(3), original(5)]);
    assert_eq!(describe(&node, "ens4"), None);
    node.agent = None;
    node.run("cleanup").unwrap();
    assert_eq!(describe(&node, "ens4"), original(4));
}
