//! Node-local DNS, with CoreDNS in both roles.

use nix::sys::signal::Signal;
use nodeweir_lab::dns::{FLAG, author, cache_address, start_bystander, start_cache, start_cluster_dns};
use nodeweir_lab::*;

fn node(cluster: &Cluster, flags: &[&str]) -> Node {
    cluster.node_with("a", Proxy::Nodeweir, &[&[FLAG], flags].concat())
}

fn pins(node: &Node) -> usize {
    std::fs::read_dir(node.folder("bpf-dir/dns/links")).unwrap().count()
}

#[test]
fn queries_move_between_the_cache_and_the_cluster_under_tcx() {
    failover(&[]);
}

#[test]
fn queries_move_between_the_cache_and_the_cluster_under_clsact() {
    failover(&["--bpf-clsact", "--dns-mark-bit=20", "--dns-zone=7", "--lock-tables=false"]);
}

fn failover(flags: &[&str]) {
    let cluster = Cluster::start();
    let mut node = node(&cluster, flags);
    let client = node.pod("client");
    let server = node.pod("server");
    let (service, _server) = start_cluster_dns(&cluster, &server);
    client.resolves_through(&service, "cluster");
    let lasting = Family::ALL.map(|family| client.flow(Udp, service.cluster_ip(family)));
    let next_answers = || lasting.each_ref().map(Flow::who);
    let old_connection = client.flow(Tcp, service.cluster_ip(V4));
    assert_eq!((next_answers(), old_connection.who()), (["cluster"; 2], "cluster"));

    let cache = start_cache(&node, service.cluster_ip(V4));
    client.resolves_through(&service, "cache");
    assert_eq!((next_answers(), old_connection.who()), (["cache"; 2], "cluster"));
    for flow in &lasting {
        // It comes in fragments.
        let reply = flow.resolve("big", 0);
        assert!(reply.len() > 3000 && author(&reply) == "cache");
        assert_eq!(author(&flow.resolve("forwarded", 0)), "cluster");
    }
    assert_eq!(node.who(Udp, service.cluster_ip(V4)), "cluster", "the node's own queries are left alone");

    cache.signal(Signal::SIGSTOP);
    client.resolves_through(&service, "cluster");
    assert_eq!(next_answers(), ["cluster"; 2]);
    assert_eq!(node.metric("nodeweir_dns_cache_in_use"), 0.0);
    cache.signal(Signal::SIGCONT);
    client.resolves_through(&service, "cache");
    assert_eq!(node.metric("nodeweir_dns_failovers_total{ip_family=\"IPv6\",cause=\"hung\"}"), 1.0);

    // A restart changes nothing, and a pod with limits still gets the cache.
    let to_cache = |node: &Node| node.metric("nodeweir_dns_queries_total{ip_family=\"IPv4\",path=\"cache\"}");
    let before = to_cache(&node);
    node.start(Proxy::Nodeweir, &[&[FLAG], flags].concat());
    assert_eq!(next_answers(), ["cache"; 2]);
    assert_eq!(to_cache(&node), before + 1.0, "counted once, in the map of the earlier run");
    let limited = node.pod_with("limited", json!({"bandwidth": {"egressRate": 10_000_000}}));
    limited.resolves_through(&service, "cache");
    node.sh("nft flush ruleset");
    client.resolves_through(&service, "cache");

    node.agent = None;
    drop(cache);
    assert_eq!(next_answers(), ["cluster"; 2]);
    assert_eq!(client.who(Tcp, service.cluster_ip(V6)), "cluster");
    let _bystander = start_bystander(&node);
    eventually_eq(|| node.who(Udp, node.at(V4, 53)), "bystander");
    assert_eq!(next_answers(), ["cluster"; 2]);
    assert_eq!(client.who(Tcp, service.cluster_ip(V4)), "cluster");
}

#[test]
fn a_failing_upstream_is_not_a_failing_cache() {
    let cluster = Cluster::start();
    let node = node(&cluster, &["-v=4"]);
    let client = node.pod("client");
    let server = node.pod("server");
    let (service, upstream) = start_cluster_dns(&cluster, &server);
    let _cache = start_cache(&node, service.cluster_ip(V4));
    client.resolves_through(&service, "cache");
    node.agent().logs("to_cache=1");

    upstream.signal(Signal::SIGSTOP);
    let flow = client.flow(Udp, service.cluster_ip(V4));
    for _ in 0..3 {
        assert_eq!(author(&flow.resolve("forwarded", 0)), "nobody");
        assert_eq!(flow.who(), "cache");
    }
    assert_eq!(node.metric("nodeweir_dns_failovers_total"), 0.0);

    // Nor does the reconciling of the Service's flows touch those to the cache.
    service.set_pods(&[]);
    node.reaches(Tcp, service.cluster_ip(V4), &["refused"]);
    client.resolves_through(&service, "cache");
}

#[test]
fn it_works_beside_kube_proxy_another_cni_and_notrack_rules() {
    let cluster = Cluster::start();
    let mut node = cluster.idle_node("a", Subnet::Near);
    node.start_kube_proxy(&["--proxy-mode=iptables"]);
    let server = node.foreign_pod("server");
    let (service, _server) = start_cluster_dns(&cluster, &server);
    // What node-local-dns installs.
    for (iptables, family) in [("iptables", V4), ("ip6tables", V6)] {
        for protocol in ["tcp", "udp"] {
            for (chain, side) in [("PREROUTING", 'd'), ("OUTPUT", 'd'), ("OUTPUT", 's')] {
                let cache = cache_address(family);
                node.sh(&format!(
                    "{iptables} -t raw -A {chain} -{side} {cache} -p {protocol} --{side}port 53 -j NOTRACK"
                ));
            }
        }
    }
    node.start_agent(&["--services=false", FLAG]);
    let cache = start_cache(&node, service.cluster_ip(V4));
    let client = node.foreign_pod("client");
    client.resolves_through(&service, "cache");
    assert_eq!(client.who(Udp, (cache_address(V4), 53).into()), "cache");

    // Another program's filter on the link, which sends pods' traffic to port 8080 nowhere.
    let link = node.sh(&format!("ip route get {} | grep -o 'veth[0-9a-f]*'", client.address(V4)));
    node.sh(&format!(
        "ip link add sink type ifb; tc qdisc replace dev {link} clsact
         tc filter add dev {link} ingress protocol ip u32 match ip dport {PORT} 0xffff action mirred egress redirect dev sink"
    ));
    client.is_blocked(Udp, server.at(V4, PORT), (&node, server.at(V4, PORT)));
    client.resolves_through(&service, "cache");
    drop(cache);
    assert_eq!(client.who(Udp, service.cluster_ip(V4)), "cluster");

    node.ip(&format!("address add {} dev lo", service.cluster_ip(V4).ip()));
    node.agent().logs("make the cache bind only 169.254.20.10");
}

#[test]
fn pins_follow_the_links() {
    let cluster = Cluster::start();
    let mut node = node(&cluster, &[]);
    let [_kept, first, second] = ["kept", "first", "second"].map(|name| node.pod(name));
    // A clsact filter ends with its link, and needs no pin.
    let tcx = nodeweir_kernel::bpf::Hook::best() == nodeweir_kernel::bpf::Hook::Tcx;
    eventually_eq(|| pins(&node), if tcx { 3 } else { 0 });
    first.remove();
    eventually_eq(|| pins(&node), if tcx { 2 } else { 0 });
    node.agent = None;
    second.remove();
    node.start(Proxy::Nodeweir, &[FLAG]);
    assert_eq!(pins(&node), usize::from(tcx));
}

#[test]
fn without_ebpf_the_agent_says_why_and_dns_works() {
    let cluster = Cluster::start();
    let mut node = cluster.idle_node("a", Subnet::Near);
    let agent = node.agent_command();
    let mut limited = node.command("setpriv");
    limited.arg("--bounding-set=-bpf,-sys_admin").args(agent.get_args().skip_while(|word| *word != "KILL").skip(1));
    node.agent = Some(node.spawn("nodeweir", limited.args(["--pod-network", FLAG])));
    eventually("it is ready", || node.health("/readyz").is_some_and(|reply| reply.status == 200));
    assert!(node.agent().logs("pods use the cluster DNS directly").contains("CAP_BPF"));
    let client = node.pod("client");
    let server = node.pod("server");
    let (service, _server) = start_cluster_dns(&cluster, &server);
    client.resolves_through(&service, "cluster");
}

#[test]
fn after_a_reboot_the_caches_pod_waits_for_its_address() {
    let cluster = Cluster::start();
    let mut node = cluster.idle_node("a", Subnet::Near);
    let manifest = std::fs::read_to_string(project().join("deploy/dns-cache.yaml")).unwrap();
    let daemon_set = serde_saphyr::from_multiple::<Value>(&manifest).unwrap().pop().unwrap();
    let arguments = daemon_set["spec"]["template"]["spec"]["initContainers"][0]["args"].as_array().unwrap();
    let mut command = node.command(binary("nodeweir"));
    let mut waiter = node.spawn("waiter", command.args(arguments.iter().map(|it| it.as_str().unwrap())));
    waiter.logs("waiting until the agent has put 169.254.20.10");
    node.start(Proxy::Nodeweir, &[]);
    assert!(std::fs::read_link(format!("/proc/{}/exe", waiter.id())).is_ok(), "it has not waited");
    node.start(Proxy::Nodeweir, &[dns::FLAG]);
    assert!(waiter.exit().success());
    node.enter(|| std::net::UdpSocket::bind((dns::cache_address(V4), 53))).unwrap();
}
