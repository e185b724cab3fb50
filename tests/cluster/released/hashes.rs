//! Names and addresses that are derived and never stored, so that all versions must derive them alike.

use nodeweir_lab::*;

use super::columns;

fn ip_json(node: &Node, arguments: &str) -> Value {
    serde_json::from_str(&node.sh(&format!("ip -json {arguments}"))).unwrap()
}

fn mac(node: &Node, link: &str) -> Value {
    ip_json(node, &format!("link show {link}"))[0]["address"].take()
}

#[test]
fn every_version_derives_the_same_values() {
    let cluster = Cluster::start();
    let mut node = cluster.idle_node("a", Subnet::Near);
    cluster.idle_node("dual", Subnet::Far);
    // Only the IPv6 tunnel can reach this one.
    cluster.api.apply(&json!({
        "apiVersion": "v1", "kind": "Node", "metadata": {"name": "six"},
        "spec": {"podCIDR": "10.244.3.0/24", "podCIDRs": ["10.244.3.0/24", "fd00:244:0:3::/64"]},
        "status": {"addresses": [{"type": "InternalIP", "address": "fd00:20::12"}]},
    }));
    // The first release did not lock the Services' table, in which this test writes that release's records.
    node.start(Proxy::Nodeweir, &["--lock-tables=false"]);

    // From "id-web/eth0".
    let web = node.pod_with("web", json!({"bandwidth": {"egressRate": 10_000_000}}));
    assert_eq!(mac(&node, "nwp9622805752d4"), "02:94:8f:ea:23:cb");
    assert_eq!(ip_json(&node, "-details link show nwb9622805752d4")[0]["linkinfo"]["info_kind"], "ifb");

    tunnels(&node);
    affinity(&cluster, &mut node, &web);
}

fn tunnels(node: &Node) {
    // From 192.168.10.10 and fd00:10::10.
    assert_eq!([mac(node, "nodeweir-vx4"), mac(node, "nodeweir-vx6")], ["02:13:ba:ce:56:18", "02:48:00:47:8f:ea"]);
    // From 192.168.20.11 and fd00:20::12.
    for (range, link, gateway, mac) in [
        ("10.244.2.0/24", "nodeweir-vx4", "10.244.2.0", "02:c7:a0:15:1e:28"),
        ("fd00:244:0:2::/64", "nodeweir-vx4", "fe80::c7:a015:1e28", "02:c7:a0:15:1e:28"),
        ("10.244.3.0/24", "nodeweir-vx6", "10.244.3.0", "02:57:c2:fb:76:79"),
        ("fd00:244:0:3::/64", "nodeweir-vx6", "fe80::57:c2fb:7679", "02:57:c2:fb:76:79"),
    ] {
        let family = if range.contains(':') { "-6" } else { "-4" };
        let routes = ip_json(node, &format!("{family} route show {range}"));
        assert_eq!(columns(&routes, &["dev", "gateway"]), [json!([link, gateway])]);
        assert_eq!(ip_json(node, &format!("neighbour show {gateway} dev {link}"))[0]["lladdr"], mac);
        assert_eq!(ip_json(node, &format!("-details link show {link}"))[0]["linkinfo"]["info_data"]["id"], 0x6e77);
    }
}

/// Records outlive the agent. The first release keyed them by a hash of the Service's port and the endpoint.
fn affinity(cluster: &Cluster, node: &mut Node, web: &Pod) {
    let client = node.pod("client");
    node.agent = None;
    // Without its record, the client would get one of the crowd.
    let spec = json!({"metadata": {"annotations": {"nodeweir.io/scheduler": "source-hash"}}, "spec": {"sessionAffinity": "ClientIP"}});
    let service = cluster.service("web", spec, &[web]);
    let crowd =
        (10..200).map(|host| json!({"addresses": Family::ALL.map(|it| nodeweir_model::arbitrary::ip(it, 99, host))}));
    service.set_slice("crowd", &Vec::from_iter(crowd));
    let records = [
        (V4, Tcp, "10.244.1.3 . 3646548518 . 2900045146", "10.244.1.3 . d5ff:9a7b : 9466:321b"),
        (V4, Udp, "10.244.1.3 . 3224123576 . 2586562071", "10.244.1.3 . c4f9:ef52 : 9466:321b"),
        (V6, Tcp, "fd00:244:0:1::3 . 455179473 . 517526918", "fd00:244:0:1::3 . d5ff:9a7b : b6ed:32bc"),
        (V6, Udp, "fd00:244:0:1::3 . 2866306288 . 1512146160", "fd00:244:0:1::3 . c4f9:ef52 : b6ed:32bc"),
    ];
    let table = |family| if family == V4 { "ip" } else { "ip6" };
    for (family, _, old, _) in records {
        let table = table(family);
        let number = "numgen random mod 1";
        node.sh(&format!(
            "nft 'table {table} nodeweir {{ set affinity {{
                 typeof {table} saddr . {number} . {number}; flags dynamic, timeout; elements = {{ {old} timeout 1h }}; }}; }}'"
        ));
    }
    node.start(Proxy::Nodeweir, &[]);
    for (family, protocol, _, new) in records {
        client.reaches(protocol, service.cluster_ip(family), &["web"]);
        let listing = node.sh(&format!("nft list map {} nodeweir clients", table(family)));
        let (key, tag) = new.split_once(" : ").unwrap();
        assert!(listing.lines().any(|it| it.contains(key) && it.contains(tag)), "{new} is not in {listing}");
    }
    assert!(!node.sh("nft list sets").contains("affinity"));
}
