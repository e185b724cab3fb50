//! A device's offloads, and the source and scope of its routes.

use nodeweir_lab::nics::{self, NicNode};
use nodeweir_lab::*;

use super::{fails_with, ip};

fn offloads(host: &Host, link: &str) -> String {
    host.sh(&format!(
        "ethtool --show-features {link}; ip -details link show {link} | grep -oE 'g[rs]o_max_size [0-9]+'"
    ))
}

#[test]
fn a_pod_has_the_offloads_and_the_source_that_it_asks_for_and_the_node_gets_its_own_back() {
    let cluster = Cluster::start();
    let switch = nics::switch();
    let mut node = NicNode::new(&cluster, "a", &switch);
    node.start(&["--pod-network"]);
    switch.ip("address add 203.0.113.9 dev lo\naddress add 198.51.100.9 dev lo");
    let _server = switch.serve(PORT);
    node.sh("ethtool --features eth1 rx off");
    let before = offloads(&node, "eth1");
    let asked = json!({
        "interface": {"addresses": ["172.19.0.2/24", "172.19.0.3/24"], "gsoMaxSize": 20000, "groMaxSize": 30000},
        "ethtool": {"features": {"tso": false, "rx-checksum": true}},
        "routes": [
            {"destination": "203.0.113.0/24", "gateway": "172.19.0.1", "source": "172.19.0.3", "scope": 0},
            {"destination": "198.51.100.0/24", "scope": 253},
        ],
    });
    let limits = json!({"addresses": ["172.19.0.0/24"], "routes": true, "ethtool": ["tso", "rx-checksum"]});

    let strict = cluster.claim(&node, "strict", json!({"limits": limits}), asked.clone());
    fails_with(node.prepare(&strict), "interface.gsoMaxSize: it is not allowed by the class's limits.offloadSizes");
    for (name, features, problem) in
        [("unknown", json!({"warp": true}), "has no feature \"warp\""), ("fixed", json!({"lro": true}), "turn lro on")]
    {
        let claim = cluster.claim(&node, name, json!({}), json!({"ethtool": {"features": features}}));
        fails_with(node.prepare(&claim), problem);
    }

    fails_with(node.prepare(&cluster.claim(&node, "no-cdi", json!({"rdma": true}), json!({}))), "need --cdi-dir");

    let class = json!({"limits": merge(limits, json!({"offloadSizes": true}))});
    let claim = cluster.claim(&node, "tuned", class, asked);
    let pod = node.run_pod(&claim);
    let found = offloads(&pod, "net1");
    for line in ["tcp-segmentation-offload: off", "rx-checksumming: on", "gso_max_size 20000", "gro_max_size 30000"] {
        assert!(found.contains(line), "{line} is not in\n{found}");
    }
    pod.is_seen_as(Tcp, (ip("203.0.113.9"), PORT).into(), &switch, ip("172.19.0.3"));
    pod.is_seen_as(Tcp, (ip("198.51.100.9"), PORT).into(), &switch, ip("172.19.0.2"));
    node.end_pod(pod, &claim);
    assert_eq!(offloads(&node, "eth1"), before);
}
