//! The moments and faults in which a pod could be open. A flood runs throughout, and the receiver counts.

use std::fs::File;

use nix::sys::signal::Signal;
use nodeweir_lab::policy::{app, blocks, policy};
use nodeweir_lab::*;

use super::node;

const SINK: u16 = 4000;

/// Each version allows `friend` and something else, and never `stranger`.
fn guard_the_vault(cluster: &Cluster, version: u32) {
    let from = [blocks(version, 3), vec![json!({"podSelector": app("friend")})]].concat();
    cluster.api.apply(&policy("default", "vault", json!({"podSelector": app("vault"), "ingress": [{"from": from}]})));
}

struct Siege {
    vault: Pod,
    friend: Pod,
    stranger: Pod,
    sink: Sink,
    flood: Flood,
}

impl Siege {
    fn begin(cluster: &Cluster, node: &Node) -> Self {
        guard_the_vault(cluster, 0);
        let [friend, stranger, vault] =
            ["friend", "stranger", "vault"].map(|name| cluster.pod(node, &format!("default/{name}"), json!({})));
        for to in Family::ALL.map(|family| vault.at(family, PORT)) {
            stranger.becomes_blocked(Udp, to, (node, to));
        }
        let sink = vault.sink(SINK);
        let flood = Flood::start(&stranger, &Family::ALL.map(|family| vault.at(family, SINK)));
        Self { vault, friend, stranger, sink, flood }
    }

    #[track_caller]
    fn holds(&self) {
        self.flood.advance();
        self.sink.got_nothing();
        Family::ALL.into_iter().for_each(|family| self.friend.reaches(Tcp, self.vault.at(family, PORT), &["vault"]));
    }

    /// Shows that only the policy has kept the flood out, and that a new one takes effect.
    #[track_caller]
    fn ends_with_a_new_policy(&self, cluster: &Cluster) {
        self.holds();
        cluster.api.apply(&policy("default", "open", json!({"ingress": [{}]})));
        self.sink.gets_some();
        cluster.api.delete(&Api::path(&policy("default", "open", json!({}))));
        for to in Family::ALL.map(|family| self.vault.at(family, PORT)) {
            self.stranger.becomes_blocked(Udp, to, (&self.friend, to));
        }
        self.sink.take();
    }
}

#[test]
fn not_one_packet_passes_while_the_policy_changes_or_the_agent_restarts() {
    let cluster = Cluster::start();
    let mut node = node(&cluster, "a");
    let siege = Siege::begin(&cluster, &node);
    (1..300).for_each(|version| guard_the_vault(&cluster, version));
    // Some die in the middle of a load, and some change whether the table is locked.
    let mut random = fastrand::Rng::with_seed(12);
    for round in 0..24 {
        let flags = ["--pod-network", "--network-policy", ["--lock-tables", "--lock-tables=false"][random.usize(..2)]];
        node.spawn_agent(&flags);
        match round % 3 {
            0 => node.agent().logs("wrote all policies"),
            _ => node.sh("for _ in $(seq 200); do nft --terse list tables | grep policy-standby && break; done; true"),
        };
        node.agent().signal(Signal::SIGKILL);
    }
    node.start(Proxy::Nodeweir, &["--network-policy"]);
    assert!(!node.sh("nft list tables").contains("standby"));
    siege.ends_with_a_new_policy(&cluster);
}

#[test]
fn no_program_can_flush_a_locked_table_until_the_agent_is_gone() {
    let cluster = Cluster::start();
    let mut node = node(&cluster, "a");
    let siege = Siege::begin(&cluster, &node);
    node.sh("for _ in $(seq 50); do nft flush ruleset; done");
    for harm in
        ["delete table ip nodeweir-policy", "flush table ip6 nodeweir-policy", "flush table ip nodeweir-masquerade"]
    {
        assert!(node.try_sh(&format!("nft {harm}")).unwrap_err().contains("not permitted"));
    }
    siege.ends_with_a_new_policy(&cluster);
    assert_eq!(node.metric("nodeweir_table_repairs_total{table=\"nodeweir-policy\"}"), 0.0);

    // The table outlives the agent, but its lock does not.
    node.agent = None;
    siege.holds();
    node.sh("nft flush ruleset");
    assert_eq!(node.sh("nft list tables"), "");
    siege.flood.advance();
    siege.sink.got_nothing();
}

#[test]
fn a_flush_costs_no_client_its_affinity_or_its_host_port() {
    let cluster = Cluster::start();
    let mut node = cluster.node("a", Proxy::Nodeweir);
    let mappings = json!({"portMappings": [{"hostPort": 81, "containerPort": PORT, "protocol": "TCP"}]});
    let client = node.pod_with("client", mappings);
    let servers = ["one", "two"].map(|name| node.pod(name));
    let sticky = |number: u8| {
        let spec = json!({"spec": {"sessionAffinity": "ClientIP"}});
        cluster.service(&format!("sticky-{number}"), spec, &servers.each_ref())
    };
    let services: Vec<_> = (0..12).map(sticky).collect();
    let targets: Vec<_> = services.iter().flat_map(|it| Family::ALL.map(|family| it.cluster_ip(family))).collect();
    for &target in &targets {
        eventually("the Service answers", || matches!(client.ask(Tcp, target), Outcome::Answered(_)));
    }
    let choices = || Vec::from_iter(targets.iter().map(|&to| client.ask(Tcp, to).label()));
    let before = choices();

    for agent in ["the agent that made the tables", "the next one"] {
        node.sh("nft flush ruleset");
        assert_eq!(choices(), before, "{agent}");
        assert_eq!(servers[0].ask(Tcp, node.at(V4, 81)).label(), "client");
        assert!(node.try_sh("nft delete table ip nodeweir-host-ports").unwrap_err().contains("not permitted"));
        node.start(Proxy::Nodeweir, &[]);
    }

    // In kube-proxy's place alone, the agent must not keep a firewall from restoring the ruleset that it has saved.
    node.start_agent(&[]);
    node.sh("nft delete table ip nodeweir");
    eventually("the Service is repaired", || matches!(client.ask(Tcp, targets[0]), Outcome::Answered(_)));
}

#[test]
fn without_the_lock_a_flush_is_repaired_with_policy_first() {
    let cluster = Cluster::start();
    let node = cluster.node_with("a", Proxy::Nodeweir, &["--network-policy", "--lock-tables=false"]);
    let siege = Siege::begin(&cluster, &node);
    let count = || node.sh("nft --terse list tables").lines().count();
    let all = count();
    node.sh("nft flush ruleset");
    eventually_eq(count, all);
    // The kernel lists tables in the order in which they were made. The pod network's guards are urgent too.
    let tables = node.sh("nft list tables | grep -v masquerade");
    assert_eq!(tables.lines().next(), Some("table ip nodeweir-policy"));
    siege.ends_with_a_new_policy(&cluster);
}

#[test]
fn a_pod_has_no_address_that_is_not_policed() {
    let cluster = Cluster::start();
    let mut a = cluster.idle_node("a", Subnet::Near);
    let _b = cluster.node("b", Proxy::Nodeweir);
    a.sysctl("net/ipv6/conf/all/disable_ipv6", 1);
    a.sysctl("net/ipv6/conf/eth0/disable_ipv6", 0);
    a.ip(&format!("address add {}/64 dev eth0", a.address(V6)));
    a.start(Proxy::Nodeweir, &["--network-policy"]);
    let siege = Siege::begin(&cluster, &a);
    siege.ends_with_a_new_policy(&cluster);
    siege.friend.reaches(Tcp, cluster.service("vault", json!({}), &[&siege.vault]).cluster_ip(V6), &["vault"]);

    // A new tunnel has IPv6 off too.
    let far = cluster.node_with("far", Proxy::Nodeweir, &["--underlay=vxlan"]);
    a.start(Proxy::Nodeweir, &["--network-policy", "--underlay=vxlan"]);
    siege.friend.reaches(Tcp, far.pod("on-far").at(V6, PORT), &["on-far"]);
}

fn policy_goes_on_without_the_lease_store<T>(fault: &str, begin: impl Fn(&Node) -> T, end: impl Fn(&Node, T)) {
    let cluster = Cluster::start();
    let mut node = node(&cluster, "a");
    let siege = Siege::begin(&cluster, &node);
    let gone = cluster.pod(&node, "default/gone", json!({}));
    // The API server does not show this one's address, so only its lease says whose it is.
    let unreported =
        cluster.pod_without_status(&node, "default/unreported", json!({"metadata": {"labels": {"app": "vault"}}}));

    let harm = begin(&node);
    // A pod that goes makes the agent read the leases.
    gone.ip("link delete eth0");
    siege.ends_with_a_new_policy(&cluster);
    let state = |node: &Node| node.status()["features"]["network-policy"].take();
    eventually_eq(|| state(&node)["state"].take(), "Degraded");
    assert!(state(&node)["lastError"].as_str().unwrap().contains(fault));
    assert!(node.status()["leasesError"].as_str().unwrap().contains(fault));
    assert!(node.run("doctor").unwrap_err().contains(fault));

    node.spawn_agent(&["--pod-network", "--network-policy"]);
    node.agent().logs("wrote all policies");
    siege.ends_with_a_new_policy(&cluster);
    siege.stranger.is_blocked(Udp, unreported.at(V4, PORT), (&node, unreported.at(V4, PORT)));
    assert!(node.run("status").unwrap_or_else(|error| error).contains(fault));

    end(&node, harm);
    eventually("the socket is back", || node.run("status").is_ok());
    cluster.pod(&node, "default/late", json!({}));
    assert_eq!(state(&node)["state"], "Ready");
    siege.friend.reaches(Udp, unreported.at(V4, PORT), &["unreported"]);
}

#[test]
fn policy_goes_on_while_another_process_holds_the_lease_store() {
    let lock = |node: &Node| File::open(node.folder("state-dir")).and_then(|it| it.lock().map(|()| it)).unwrap();
    policy_goes_on_without_the_lease_store("another process holds its lock", lock, |_, lock| lock.unlock().unwrap());
}

#[test]
fn policy_goes_on_while_the_state_directory_is_read_only() {
    // The agent has mounts of its own, and the same file system.
    let remount = |node: &Node, mode: &str| {
        let folder = node.folder("state-dir").display().to_string();
        let command =
            format!("mountpoint -q {folder} || mount --bind {folder} {folder}; mount -o remount,bind,{mode} {folder}");
        node.sh(&format!("{command}; nsenter --mount --target {} sh -ec '{command}'", node.agent().id()));
    };
    policy_goes_on_without_the_lease_store("read-only", |node| remount(node, "ro"), |node, ()| remount(node, "rw"));
}

#[test]
fn policies_are_enforced_although_the_pod_network_cannot_start() {
    let cluster = Cluster::start();
    let mut node = node(&cluster, "a");
    let siege = Siege::begin(&cluster, &node);
    node.agent = None;
    cluster.api.delete("/api/v1/nodes/a");
    node.spawn_agent(&["--pod-network", "--network-policy"]);
    node.agent().logs("there is no Node named a");
    siege.ends_with_a_new_policy(&cluster);
}
