//! From kube-proxy to nodeweir and back, with traffic running.

use nodeweir_lab::*;

#[derive(PartialEq)]
enum Iptables {
    Nft,
    Legacy,
}

fn there_and_back(mode: &str, backend: Iptables) {
    let cluster = Cluster::start();
    let mut node = cluster.idle_node("a", Subnet::Near);
    if backend == Iptables::Legacy {
        node.use_fast_tools();
    }
    let iptables = |node: &Node, script: &str| run(node.command("sh").args(["-ec", script]));
    // Others' rules, with chains that sort before and after kube-proxy's, a jump, a goto and a counter.
    let others = "for tool in iptables ip6tables; do
        $tool -t nat -N THEIRS; $tool -t nat -A THEIRS -p tcp --dport 9 -c 5 500 -j REDIRECT
        $tool -t nat -A PREROUTING -p tcp --dport 9 -j THEIRS; $tool -N KUBE-KUBELET-CANARY
        $tool -N AAA; $tool -A AAA -p udp --dport 9; $tool -A AAA -j DROP; $tool -A INPUT -p udp --dport 9 -g AAA
    done";
    iptables(&node, others);
    let saved = |node: &Node| {
        iptables(
            node,
            "(iptables-save -c; ip6tables-save -c) | grep -v -e '^[#*]' -e COMMIT -e '^:.* ACCEPT' -e KUBE-FIREWALL | sort",
        )
    };
    let untouched = saved(&node);

    let flags = [mode, "--cluster-cidr=10.244.0.0/16,fd00:244::/48"];
    node.start_kube_proxy(&flags);
    let [client, one, two] = ["client", "one", "two"].map(|name| node.foreign_pod(name));
    let outside = cluster.host("outside", Subnet::Near);
    let web = cluster.service("web", json!({"spec": {"type": "NodePort"}}), &[&one]);
    for family in Family::ALL {
        outside.reaches(Tcp, web.node_port(&node, family), &["one"]);
        client.reaches(Tcp, two.at(family, PORT), &["two"]);
    }
    let lasting = client.flow(Tcp, web.cluster_ip(V4));
    let traffic = [
        Traffic::start(&client, Tcp, &Family::ALL.map(|family| web.cluster_ip(family))),
        Traffic::start(&outside, Tcp, &Family::ALL.map(|family| web.node_port(&node, family))),
        Traffic::of(move || vec![lasting.ask()]),
    ];

    node.kube_proxy = None;
    assert!(node.run("doctor").unwrap_err().contains("kube-proxy has rules in"));
    node.start_agent(&flags);
    assert_eq!(saved(&node), untouched);
    assert!(!node.sh("nft list tables").contains("kube-proxy"));
    web.set_pods(&[&two]);
    client.reaches(Tcp, web.cluster_ip(V6), &["two"]);

    // The way back, as docs/install.md has it.
    node.agent = None;
    node.start_kube_proxy(&flags);
    node.run("cleanup").unwrap();
    assert!(!node.sh("nft list tables").contains("nodeweir"));
    web.set_pods(&[&one]);
    client.reaches(Tcp, web.cluster_ip(V4), &["one"]);
    traffic.into_iter().for_each(|traffic| drop(traffic.finish_unharmed()));

    node.kube_proxy = None;
    assert!(node.run("agent --cleanup").unwrap().contains("kube-proxy's rules"));
    assert_eq!(saved(&node), untouched);
    assert_ne!(client.ask(Tcp, web.cluster_ip(V4)).label(), "one");
    client.reaches(Tcp, one.at(V4, PORT), &["one"]);
}

#[test]
fn from_nftables_mode() {
    there_and_back("--proxy-mode=nftables", Iptables::Nft);
}

#[test]
fn from_iptables_nft() {
    there_and_back("--proxy-mode=iptables", Iptables::Nft);
}

#[test]
fn from_iptables_legacy() {
    there_and_back("--proxy-mode=iptables", Iptables::Legacy);
}

#[test]
fn chains_stay_that_others_rely_on_or_that_pass_a_final_reject() {
    needed_chains_stay("iptables -A FORWARD -j REJECT");
}

#[test]
fn chains_stay_that_others_rely_on_or_that_pass_a_policy_of_drop() {
    needed_chains_stay("iptables -P FORWARD DROP");
}

fn needed_chains_stay(firewall: &str) {
    let cluster = Cluster::start();
    let mut node = cluster.idle_node("a", Subnet::Near);
    node.start_kube_proxy(&["--proxy-mode=iptables"]);
    node.sh("iptables -t nat -N CNI-HOSTPORT; iptables -t nat -A CNI-HOSTPORT -j KUBE-MARK-MASQ");
    node.sh(firewall);
    let pod = node.foreign_pod("web");
    let outside = cluster.host("outside", Subnet::Near);
    let to = cluster.service("web", json!({"spec": {"type": "NodePort"}}), &[&pod]).node_port(&node, V4);
    outside.reaches(Tcp, to, &["web"]);
    let traffic = Traffic::start(&outside, Tcp, &[to]);
    node.kube_proxy = None;
    node.start_agent(&[]);
    traffic.finish_unharmed();
    assert_eq!(
        node.sh("iptables-save | grep -o '^:KUBE[A-Z-]*' | sort | xargs"),
        ":KUBE-FIREWALL :KUBE-FORWARD :KUBE-MARK-MASQ"
    );
}
