//! `explain`, `status`, `doctor` and `cleanup`.

use nodeweir_lab::*;

const EVERYTHING: [&str; 2] = ["--network-policy", dns::FLAG];

fn json_of(node: &Node, arguments: &str) -> Value {
    serde_json::from_str(&node.run(&format!("{arguments} --output json")).unwrap()).unwrap()
}

#[test]
fn explain_gives_the_reasons_for_what_packets_do() {
    let cluster = Cluster::start();
    let mut a = cluster.idle_node("a", Subnet::Near);
    let b = cluster.node("b", Proxy::Nodeweir);
    a.start(Proxy::Nodeweir, &["--network-policy", "--fast-path=false"]);
    let [client, near, old] =
        ["default/client", "default/near", "default/old"].map(|name| cluster.pod(&a, name, json!({})));
    let far = cluster.pod(&b, "default/far", json!({}));
    let spec = json!({
        "type": "NodePort", "externalTrafficPolicy": "Local", "clusterIP": "10.96.0.77", "ipFamilyPolicy": "SingleStack",
        "ports": [{"name": "tcp", "port": 80, "nodePort": 30080}],
    });
    let web = cluster.service("web", json!({"spec": spec}), &[]);
    let hinted = |pod: &Pod, zone: &str| pod.endpoint(json!({"hints": {"forZones": [{"name": zone}]}}));
    let draining = old.endpoint(json!({"conditions": {"ready": false, "serving": true, "terminating": true}}));
    web.set_slice("main", &[hinted(&near, "zone-b"), hinted(&far, "zone-a"), draining]);
    client.reaches(Tcp, web.cluster_ip(V4), &["far"]);
    assert_eq!(a.run("explain default/web").unwrap(), include_str!("explain.txt").trim_end());

    cluster.api.apply(&json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"namespace": "default", "name": "to-near"},
        "spec": {"podSelector": {"matchLabels": {"app": "client"}}, "egress": [{"to": [{"podSelector": {"matchLabels": {"app": "near"}}}]}]},
    }));
    client.becomes_blocked(Tcp, web.cluster_ip(V4), (&near, web.cluster_ip(V4)));
    let verdicts = |target: &str, endpoint: usize| {
        json_of(&a, &format!("explain {target} --from default/client"))["frontends"][0]["paths"][0]["endpoints"]
            [endpoint]["policy"]
            .take()
    };
    assert_eq!(
        verdicts("10.96.0.77:80", 2),
        json!([
            {"direction": "egress", "allowed": false, "reason": "isolated by NetworkPolicy default/to-near, and no rule allows it"},
            {"direction": "ingress", "allowed": null, "reason": "decided on that pod's node"},
        ])
    );
    assert_eq!(verdicts(&near.at(V6, PORT).to_string(), 0)[0]["reason"], "rule 1 of NetworkPolicy default/to-near");
    let from_outside = json_of(&a, &format!("explain {} --from 203.0.113.1", a.at(V4, 30080)));
    assert_eq!(from_outside["frontends"][0]["paths"][0]["endpoints"][0]["chosen"], true);

    for (arguments, named) in
        [("default/none", "no Service default/none"), ("web", "neither"), ("default/web --from default/none", "no pod")]
    {
        assert!(a.run(&format!("explain {arguments}")).unwrap_err().contains(named));
    }
    assert!(b.run("explain api.example.com --from default/far").unwrap().ends_with("Verdict: allowed"));
    a.agent = None;
    assert!(a.run("explain default/web").unwrap_err().contains("no agent answers"));
}

#[test]
fn status_shows_the_node_to_root_alone() {
    let cluster = Cluster::start();
    let _b = cluster.node("b", Proxy::Nodeweir);
    let mut node = cluster.idle_node("a", Subnet::Far);
    node.start(Proxy::Nodeweir, &EVERYTHING);
    let pod = cluster.pod(&node, "default/web", json!({}));
    let status = json_of(&node, "status");
    assert_eq!(
        (&status["leases"][0]["address"], &status["leases"][0]["pod"]),
        (&json!(pod.address(V4)), &json!("default/web"))
    );
    assert_eq!(
        (&status["routes"][0]["range"], &status["routes"][0]["link"]),
        (&json!("10.244.1.0/24"), &json!("nodeweir-vx4"))
    );
    assert_eq!(
        (&status["dns"][0]["usesCache"], &status["features"]["services"]["state"]),
        (&json!(false), &json!("Ready"))
    );
    let text = node.run("status").unwrap();
    println!("{text}");
    assert!(
        text.lines().any(|line| line.starts_with("dns ")
            && line.contains("Degraded")
            && line.contains("--cluster-dns-service"))
    );

    // Even if someone opens the folder and the socket.
    let state = node.folder("state-dir").display().to_string();
    node.sh(&format!("chmod -R 777 {state}; cp {} /run/lab/nodeweir", binary("nodeweir").display()));
    let refused = node.try_sh(&format!("setpriv --reuid 65534 /run/lab/nodeweir status --state-dir {state}"));
    assert!(refused.unwrap_err().contains("only root"));
}

#[test]
fn doctor_names_each_fault_with_its_fix() {
    let cluster = Cluster::start();
    let mut node = cluster.node("a", Proxy::Nodeweir);
    let findings = |node: &Node, flags: &str| -> Vec<String> {
        let outcome = node.run(&format!("doctor --output json{flags}"));
        let text = outcome.clone().unwrap_or_else(|text| text);
        let checks =
            serde_json::Deserializer::from_str(&text).into_iter::<Value>().next().unwrap().unwrap()["checks"].take();
        let notable: Vec<_> = checks.as_array().unwrap().iter().filter(|it| it["result"] != "ok").collect();
        assert_eq!(outcome.is_err(), notable.iter().any(|it| it["result"] == "fault"));
        assert!(notable.iter().all(|it| it["fix"].is_string()), "{notable:?}");
        notable.iter().map(|it| format!("{} {}", it["result"], it["check"]).replace('"', "")).collect()
    };
    let rules = node.ruleset();
    assert_eq!(findings(&node, ""), [""; 0]);
    assert_eq!(node.ruleset(), rules);

    node.agent = None;
    let flags = format!(" --pod-network --kubeconfig {}", node.kubeconfig.display());
    let conf = node.folder("cni-conf-dir");
    let conf = conf.display();
    for (harm, heal, expected) in [
        ("sysctl net.ipv6.conf.all.forwarding=0", "sysctl net.ipv6.conf.all.forwarding=1", "fault forwarding"),
        ("iptables -P FORWARD DROP", "iptables -P FORWARD ACCEPT", "fault firewall"),
        ("iptables-legacy -P FORWARD DROP", "iptables-legacy -P FORWARD ACCEPT", "fault firewall"),
        ("iptables -A FORWARD -j DROP", "iptables -F FORWARD", "fault firewall"),
        ("ip6tables-legacy -A FORWARD -j REJECT", "ip6tables-legacy -F FORWARD", "fault firewall"),
        ("nft add table ip6 kube-proxy", "nft delete table ip6 kube-proxy", "fault rival-proxy"),
        (&format!("touch {conf}/00-multus.conf"), &format!("rm {conf}/00-*"), "fault rival-cni"),
        (&format!("touch {conf}/10-flannel.conflist"), &format!("rm {conf}/10-*"), "warning rival-cni"),
        ("ip link set eth0 mtu 1400", "ip link set eth0 mtu 1500", "fault mtu"),
        (
            "ip link add two up type ifb; ip route add default dev two metric 9",
            "ip link delete two",
            "warning rp-filter",
        ),
        ("ip route add prohibit 192.168.10.1", "ip route delete prohibit 192.168.10.1", "fault api"),
    ] {
        node.sh(harm);
        assert_eq!(findings(&node, &flags), [expected], "{harm}");
        node.sh(heal);
    }
    assert_eq!(findings(&node, &format!("{flags} --dra --nri-socket /run/none")), ["fault nri"]);
    assert_eq!(
        findings(&node, &format!(" --kubeconfig {}", Api::kubeconfig("nobody", Api::URL).display())),
        ["fault api"]
    );
    // The size of the table belongs to the machine, so a file stands in for it, in the lab's mounts alone.
    node.sh("echo 1 >/run/lab/one; mount --bind /run/lab/one /proc/sys/net/netfilter/nf_conntrack_max");
    assert_eq!(findings(&node, &flags), ["fault conntrack"]);
    node.sh("iptables -P FORWARD DROP");
    assert_eq!(
        findings(&node, &format!(" --services=false --kubeconfig {}", node.kubeconfig.display())),
        [""; 0],
        "only what is on is judged"
    );
}

#[test]
fn a_feature_that_cannot_run_is_a_fault_whose_fix_names_the_cause() {
    let cluster = Cluster::start();
    let mut node = cluster.idle_node("a", Subnet::Near);
    let pins = node.folder("bpf-dir").display().to_string();
    node.sh(&format!("umount {pins}; rmdir {pins}; touch {pins}"));
    node.start(Proxy::Nodeweir, &[dns::FLAG, "--fast-path=true"]);
    for check in ["feature-dns", "fast-path"] {
        let finding = node.finds(check, "fault", &[&pins]);
        assert!(finding["fix"].as_str().unwrap().starts_with("make that path a folder"), "{finding}");
    }
}

#[test]
fn doctor_does_not_blame_the_qdisc_for_an_uplink_that_is_not_ethernet() {
    let cluster = Cluster::start();
    let node = cluster.node_with("a", Proxy::Nodeweir, &["--fast-path=true"]);
    node.ip("tuntap add mesh mode tun\nlink set mesh up\nroute add default dev mesh metric 9");
    let finding = node.finds("fast-path", "warning", &["mesh is not Ethernet"]);
    let fix = finding["fix"].as_str().unwrap();
    assert!(fix.contains("needs Ethernet") && fix.contains("podNetwork.fastPath") && !fix.contains("clsact"), "{fix}");
}

#[test]
fn cleanup_removes_ours_and_nothing_else() {
    let cluster = Cluster::start();
    let _far = cluster.idle_node("far", Subnet::Far);
    let mut node = cluster.idle_node("a", Subnet::Near);
    let foreign = node.foreign_pod("foreign");
    node.sh("nft add table ip theirs; ip route add 10.9.0.0/16 via 192.168.10.1
             cd /run/lab/a; mkdir cni-conf-dir cni-bin-dir bpf-dir/theirs; touch cni-conf-dir/99-theirs.conf cni-bin-dir/loopback");
    let everything = |node: &Node| {
        node.sh("nft list ruleset; ip -brief address; ip route show table all; cd /run/lab/a; find bpf-dir; find . -type f,s | sort
                 for link in $(ip -o link | grep -o 'veth[0-9a-f]*'); do tc filter show dev $link ingress; done")
    };
    let before = everything(&node);
    node.start(Proxy::Nodeweir, &[&EVERYTHING[..], &["--bpf-clsact"]].concat());
    let [live, gone] = ["default/live", "default/gone"].map(|name| cluster.pod(&node, name, json!({})));
    eventually("the program is on the other plugin's link", || everything(&node).contains("nodeweir_dns"));
    assert!(node.run("cleanup").unwrap_err().contains("an agent runs"));

    node.agent = None;
    node.sh(&format!("ip link delete {}", node.link_of(&gone)));
    let report = json_of(&node, "cleanup");
    assert_eq!((report["kept"].as_array().unwrap().len(), &report["failed"]), (2, &json!([])), "{report}");
    assert_eq!(live.ask(Tcp, foreign.at(V4, PORT)).label(), "foreign");
    node.run("cleanup --leases").unwrap();
    assert_eq!(everything(&node), before);
    assert_eq!(node.run("cleanup").unwrap(), "Nothing of nodeweir's is on this node.");
}

#[test]
fn the_reference_has_every_flag_of_our_own() {
    let help = |command: &str| run(std::process::Command::new(binary("nodeweir")).args([command, "--help"]));
    for command in ["status", "explain", "flows", "doctor", "cleanup"] {
        assert!(help(command).contains("Examples:"));
    }
    let text = help("agent");
    let reference = std::fs::read_to_string(project().join("docs/reference.md")).unwrap();
    let flags: Vec<_> = text
        .split("Services, as in kube-proxy")
        .next()
        .unwrap()
        .lines()
        .filter_map(|line| line.strip_prefix("      --"))
        .collect();
    assert!(flags.len() > 20);
    for flag in flags.iter().map(|line| line.split([' ', '[']).next().unwrap()) {
        assert!(reference.contains(&format!("`--{flag}")), "--{flag}");
    }
}
