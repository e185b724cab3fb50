//! Ten minutes of seeded faults. `make soak` runs it; `SEED` chooses another sequence.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use nodeweir_lab::*;

const FLAGS: [&str; 4] = ["--network-policy", dns::FLAG, "--iptables-sync-period=2s", "--lock-tables=false"];

#[test]
fn faults_of_every_kind_leave_no_trace() {
    let mut random = fastrand::Rng::with_seed(std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap()));
    let cluster = Cluster::start();
    // One agent is never restarted, so that a leak in it shows.
    let mut lasting = cluster.idle_node("lasting", Subnet::Near);
    let mut mortal = cluster.idle_node("mortal", Subnet::Far);
    [&mut lasting, &mut mortal].into_iter().for_each(|node| node.start(Proxy::Nodeweir, &FLAGS));
    let pods: Vec<_> =
        (0..6).map(|it| cluster.pod([&lasting, &mortal][it % 2], &format!("default/pod{it}"), json!({}))).collect();
    let [client, server] =
        ["kube-system/client", "kube-system/server"].map(|name| cluster.pod(&mortal, name, json!({})));
    let steady = cluster.service("steady", json!({}), &[&server]);
    client.reaches(Tcp, steady.cluster_ip(V6), &["server"]);
    // Nothing that is done to this node may cost a connection, so its rules are not flushed.
    let traffic = Traffic::start(&client, Tcp, &Family::ALL.map(|family| steady.cluster_ip(family)));
    // Each Service has up to four localhost listeners, and their number is random.
    let usage = |node: &Node| {
        (
            node.agent().memory("VmRSS"),
            node.metric("process_open_fds") - node.metric("kubeproxy_nftables_localhost_nodeport_listeners"),
        )
    };

    let started = Instant::now();
    let mut early = None;
    let mut done = BTreeMap::<_, u32>::new();
    while started.elapsed() < Duration::from_mins(10) {
        let some: Vec<_> = pods.iter().filter(|_| random.bool()).collect();
        let number = random.u8(..40);
        let name = format!("s{number}");
        let fault = match random.u16(..1000) {
            0..2 => {
                cluster.api.restart(&cluster, || ());
                "API server restarted"
            }
            2..6 => {
                lasting.ip("route add prohibit 192.168.10.1");
                cluster.service(&name, json!({}), &some);
                lasting.ip("route delete prohibit 192.168.10.1");
                "API server cut off"
            }
            6..20 => {
                mortal.start(Proxy::Nodeweir, &FLAGS);
                "agent killed"
            }
            20..23 => {
                mortal.agent = None;
                mortal.start_kube_proxy(&[["--proxy-mode=nftables", "--proxy-mode=iptables"][random.usize(..2)]]);
                mortal.kube_proxy = None;
                mortal.start(Proxy::Nodeweir, &FLAGS);
                "taken over from kube-proxy"
            }
            23..60 => {
                let damage = [
                    "nft flush ruleset",
                    "nft delete table ip nodeweir",
                    "nft flush chain ip6 nodeweir dispatch",
                    "ip link delete nodeweir-vx4",
                ];
                let _ = lasting.try_sh(damage[random.usize(..4)]);
                "rules damaged"
            }
            60..160 => {
                let _ = cluster.api.send("DELETE", &format!("/api/v1/namespaces/default/services/{name}"), "", "");
                "Service deleted"
            }
            160..260 => {
                let selector = |pod: usize| json!({"matchLabels": {"app": format!("pod{pod}")}});
                let ingress =
                    json!([{"from": [{"podSelector": selector(random.usize(..6))}], "ports": [{"port": number + 1}]}]);
                cluster.api.apply(&json!({
                    "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
                    "metadata": {"namespace": "default", "name": format!("p{}", number % 4)},
                    "spec": {"podSelector": selector(random.usize(..6)), "ingress": ingress},
                }));
                "policy changed"
            }
            _ => {
                let affinity = ["None", "ClientIP"][random.usize(..2)];
                let policy = ["Cluster", "Local"][random.usize(..2)];
                let spec = json!({"type": "NodePort", "sessionAffinity": affinity, "externalTrafficPolicy": policy});
                let service = cluster.service(&name, json!({"spec": spec}), &some);
                let _ = lasting.bind_udp(0).send_to(b"?", service.cluster_ip(V4));
                "Service changed"
            }
        };
        *done.entry(fault).or_default() += 1;
        if early.is_none() && started.elapsed() > Duration::from_mins(2) {
            early = Some(usage(&lasting));
        }
    }

    let (early_memory, early_descriptors) = early.unwrap();
    let (memory, descriptors) = usage(&lasting);
    let tally = traffic.finish();
    println!("{done:#?}\n{tally:?}\n{early_memory} to {memory} KiB, {early_descriptors} to {descriptors} descriptors");
    let marker = cluster.service("marker", json!({}), &[&server]);
    for node in [&mut lasting, &mut mortal] {
        node.reaches(Tcp, marker.cluster_ip(V6), &["server"]);
        let ours =
            |node: &Node| node.ruleset().into_iter().filter(|line| line.contains("nodeweir")).collect::<BTreeSet<_>>();
        // Unused chains wait for a sweep.
        let synced = node.metric("kubeproxy_sync_proxy_rules_last_timestamp_seconds");
        eventually("it has swept", || node.metric("kubeproxy_sync_proxy_rules_last_timestamp_seconds") > synced + 16.0);
        let worn = ours(node);
        node.agent = None;
        node.sh("nft flush ruleset");
        node.start(Proxy::Nodeweir, &FLAGS);
        assert_eq!(ours(node).symmetric_difference(&worn).collect::<Vec<_>>(), [""; 0]);
    }
    assert!(tally.failed == 0 && memory < early_memory + 2048 && descriptors < early_descriptors + 8.0);
}
