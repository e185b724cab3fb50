//! From kube-proxy's IPVS mode to nodeweir, without a reboot.

use std::net::SocketAddr;
use std::time::Duration;

use nodeweir_lab::*;

/// A connection that ends with a reset, which IPVS forgets after ten seconds instead of two minutes.
fn abrupt_flow(client: &Host, to: SocketAddr) -> Flow {
    let flow = within(Duration::from_secs(60), || client.try_flow(Tcp, to));
    flow.0.set_linger(Some(Duration::ZERO)).unwrap();
    flow
}

#[test]
#[ignore = "needs a kernel with IPVS; `make test-matrix` runs it"]
fn connections_drain_and_then_all_of_ipvs_mode_is_gone() {
    let cluster = Cluster::start();
    let mut node = cluster.idle_node("a", Subnet::Near);
    let tools = node.folder("tools").display().to_string();
    node.sh(&format!("mkdir -p {tools}; ln -s {}/ip*[tm] {tools}", cache("firewalls/usr/sbin").display()));
    let tool = |node: &Node, script: &str| run(node.command("sh").args(["-ec", script]));
    let [client, one, two] = ["client", "one", "two"].map(|name| node.foreign_pod(name));
    let outside = cluster.host("outside", Subnet::Near);
    let web = cluster.service("web", json!({"spec": {"type": "NodePort"}}), &[&one]);
    let [idle, deleted] =
        ["idle", "deleted"].map(|name| cluster.service(name, json!({"spec": {"type": "NodePort"}}), &[&one]));
    // This loads the module, whose sysctls kube-proxy sets.
    node.sh("conntrack -L");
    node.start_kube_proxy(&["--proxy-mode=ipvs"]);
    let mut lasting = Vec::from(Family::ALL.map(|family| abrupt_flow(&client, web.cluster_ip(family))));
    lasting.push(abrupt_flow(&outside, web.node_port(&node, V4)));
    lasting.push(abrupt_flow(&node, web.cluster_ip(V4)));
    lasting.push(abrupt_flow(&client, deleted.cluster_ip(V4)));
    let datagrams = client.flow(Udp, web.cluster_ip(V4));
    let all_answer = |flows: &[Flow]| flows.iter().for_each(|flow| assert_eq!(flow.ask().label(), "one"));
    all_answer(&lasting);
    assert_eq!(datagrams.ask().label(), "one");

    node.kube_proxy = None;
    let their_chains = |node: &Node| tool(node, "(iptables-save; ip6tables-save) | grep -o 'KUBE[A-Z-]*' | sort -u");
    assert!(their_chains(&node).contains("KUBE-IPVS-FILTER"));
    let theirs = node.at(V4, 7000);
    tool(&node, &format!("ipvsadm -A -t {theirs}; ipvsadm -a -t {theirs} -r {} -m", two.at(V4, PORT)));
    tool(&node, "ipset create KUBE-ROUTER-PODS hash:ip");
    let _sshd = node.serve(22);
    let stale = deleted.cluster_ip(V4);
    deleted.delete();
    node.start_agent(&["--proxy-mode=ipvs"]);

    all_answer(&lasting);
    eventually_eq(|| datagrams.ask().label(), "one");
    assert!(!node.ip("address").contains(&format!("{}/", idle.cluster_ip(V4).ip())));
    assert!(node.run("doctor").unwrap().contains("IPVS mode has left kube-ipvs0"));
    web.set_pods(&[&two]);
    for family in Family::ALL {
        [&client.host, &node.host].iter().for_each(|it| it.reaches(Tcp, web.cluster_ip(family), &["two"]));
        assert_eq!(client.ask(Tcp, SocketAddr::new(web.cluster_ip(family).ip(), 22)).label(), "refused");
    }
    // A pod with no route to the Services would answer a ClusterIP elsewhere.
    node.is_seen_as(Tcp, web.cluster_ip(V4), &two, node.gateway(V4));
    for port in [22, 80] {
        assert!(!matches!(client.ask(Tcp, SocketAddr::new(stale.ip(), port)), Outcome::Answered(_)));
    }
    eventually_eq(|| datagrams.ask().label(), "two");
    all_answer(&lasting);

    drop(lasting);
    eventually("the link is gone", || !node.ip("link").contains("kube-ipvs0"));
    assert_eq!(tool(&node, "ipvsadm -Sn | grep -e -A | cut -d' ' -f3"), theirs.to_string());
    assert_eq!(tool(&node, "ipset list -n"), "KUBE-ROUTER-PODS");
    assert_eq!(their_chains(&node), "");
    outside.reaches(Tcp, theirs, &["two"]);
    outside.reaches(Tcp, web.node_port(&node, V6), &["two"]);
}

/// A bridge stands in for the dummy link, so that this runs on any kernel.
#[test]
fn a_link_with_no_open_connections_goes_at_once() {
    let cluster = Cluster::start();
    let mut node = cluster.idle_node("a", Subnet::Near);
    let client = node.foreign_pod("client");
    let _sshd = node.serve(22);
    let stale = SocketAddr::from(([10, 96, 0, 99], 22));
    let leave_link =
        |node: &Node| node.ip(&format!("link add kube-ipvs0 type bridge\naddress add {} dev kube-ipvs0", stale.ip()));
    leave_link(&node);
    client.reaches(Tcp, stale, &["a"]);
    node.start_agent(&["--proxy-mode=ipvs"]);
    assert!(!matches!(client.ask(Tcp, stale), Outcome::Answered(_)));
    client.reaches(Tcp, node.at(V4, 22), &["a"]);

    node.agent = None;
    leave_link(&node);
    assert!(node.run("agent --cleanup").unwrap().contains("kube-ipvs0"));
    assert!(!node.ip("link").contains("kube-ipvs0"));
}
