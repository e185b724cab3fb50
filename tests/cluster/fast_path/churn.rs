//! A change ends only the cached flows that it concerns.

use std::net::SocketAddr;
use std::time::Instant;

use nodeweir_lab::policy::{app, cluster_policy, policy};
use nodeweir_lab::*;

use super::{TRANSPORTS, cached_flow, each_way, node};

/// After each change. If that ended a flow's entries, the stack would see a fifth of its questions or more.
const QUESTIONS: u64 = 5;
/// Longer questions follow, which are not counted. TCP leaves the cache if it has few exchanges between its silences.
const FILLERS: u64 = 20;

/// A cached flow of each family and transport, which no change is about.
struct Bystanders<'a> {
    node: &'a Node,
    server: &'a Host,
    flows: Vec<Flow>,
    changes: u64,
}

impl<'a> Bystanders<'a> {
    fn new(node: &'a Node, client: &Host, to: impl Fn(Family) -> SocketAddr, server: &'a Host) -> Self {
        let [v4, v6] = Family::ALL.map(|family| client.address(family));
        for protocol in TRANSPORTS {
            let name = protocol.name().to_lowercase();
            // Conntrack must see the bare acknowledgement before a silence.
            let has_data = if protocol == Tcp { "tcp flags psh" } else { "" };
            node.sh(&format!(
                "nft 'table inet tally {{
                    chain of-{name} {{ ct direction original meta length < 200 {has_data} counter; }}
                    chain sort-{name} {{
                        type filter hook forward priority 0
                        meta l4proto {name} ct original ip saddr {v4} jump of-{name}
                        meta l4proto {name} ct original ip6 saddr {v6} jump of-{name}
                    }}
                }}'"
            ));
        }
        let flows = each_way().map(|(family, it)| cached_flow(client, it, to(family), server, &[node])).collect();
        Self { node, server, flows, changes: 0 }
    }

    fn ask(&mut self) {
        self.changes += 1;
        for flow in &self.flows {
            (0..QUESTIONS).for_each(|_| assert_eq!(flow.ask().label(), self.server.name));
            (0..FILLERS).for_each(|_| assert_eq!(flow.ask_with(200).label(), self.server.name));
        }
    }

    fn counted(&self) -> [u64; 2] {
        ["of-tcp", "of-udp"].map(|chain| self.node.counted(chain))
    }

    /// `churn` must [`ask`](Self::ask) after each change.
    #[track_caller]
    fn stay_cached(&mut self, churn: impl FnOnce(&mut Self)) {
        let before = self.counted();
        let since = Instant::now();
        self.changes = 0;
        churn(self);
        let after = self.counted();
        // Each transport has two flows. An entry may also expire once a second, however slow the changes are.
        let sent = 2 * QUESTIONS * self.changes;
        let expired = 2 * since.elapsed().as_secs();
        let seen = [0, 1].map(|transport| after[transport] - before[transport]);
        println!("the stack saw {seen:?} of {sent} questions of TCP and of UDP in {:?}", since.elapsed());
        assert!(seen.iter().all(|&count| count < sent / 10 + expired));
    }
}

#[test]
fn flows_stay_cached_while_another_services_endpoints_change() {
    let cluster = Cluster::start();
    let node = node(&cluster, "a", &[]);
    let [client, web, prober, one, two] = ["client", "web", "prober", "one", "two"].map(|name| node.pod(name));
    let service = cluster.service("web", json!({}), &[&web]);
    let other = cluster.service("other", json!({}), &[&one]);
    // Each change deletes these flows' conntrack entries.
    prober.reaches(Udp, other.cluster_ip(V6), &["one"]);
    let moved = Family::ALL.map(|family| prober.flow(Udp, other.cluster_ip(family)));
    Bystanders::new(&node, &client, |family| service.cluster_ip(family), &web).stay_cached(|bystanders| {
        for pod in [&two, &one].repeat(20) {
            other.set_pods(&[pod]);
            moved.iter().for_each(|flow| eventually_eq(|| flow.ask().label(), &*pod.name));
            bystanders.ask();
        }
    });
}

#[test]
fn flows_stay_cached_while_other_pods_come_and_go_under_a_policy() {
    let cluster = Cluster::start();
    let node = node(&cluster, "a", &["--network-policy"]);
    let labels = |team: &str| json!({"metadata": {"labels": {"team": team}}});
    let host_port = |port: u16| json!({"portMappings": [{"hostPort": port, "containerPort": PORT, "protocol": "tcp"}]});
    let team = json!({"matchLabels": {"team": "ours"}});
    let ingress = json!([{"from": [{"podSelector": team}]}]);
    cluster.api.apply(&policy("default", "team", json!({"podSelector": team, "ingress": ingress})));
    // This one gives each visitor chains and a set that no other pod has.
    let ingress = json!([{"from": [{"podSelector": app("friend")}]}]);
    cluster.api.apply(&policy("default", "visitor", json!({"podSelector": app("visitor"), "ingress": ingress})));
    let client = cluster.pod(&node, "default/client", labels("ours"));
    let web = cluster.pod_with(&node, "default/web", labels("ours"), host_port(81));
    Bystanders::new(&node, &client, |family| web.at(family, PORT), &web).stay_cached(|bystanders| {
        for _ in 0..10 {
            let visitor = cluster.pod_with(&node, "default/visitor", labels("ours"), host_port(82));
            bystanders.ask();
            Family::ALL.into_iter().for_each(|it| eventually_eq(|| visitor.ask(Tcp, web.at(it, PORT)).label(), "web"));
            bystanders.ask();
            visitor.remove();
            bystanders.ask();
            cluster.api.delete("/api/v1/namespaces/default/pods/visitor");
            bystanders.ask();
        }
    });
}

/// `policy` must let only the team `ours` reach `web`.
fn a_peer_that_leaves_is_cut_alone(cluster: &Cluster, policy: &Value) {
    let [a, b] = ["a", "b"].map(|name| node(cluster, name, &["--network-policy"]));
    let labels = |team: &str| json!({"metadata": {"labels": {"team": team}}});
    cluster.api.apply(policy);
    let web = cluster.pod(&a, "default/web", json!({}));
    let [client, leaver] = ["default/client", "default/leaver"].map(|name| cluster.pod(&b, name, labels("ours")));
    let join = |team| cluster.api.patch("/api/v1/namespaces/default/pods/leaver", labels(team));
    // Nothing answers these, so they are never cached, and the first drop shows the commit.
    let _sink = web.sink(4000);
    let probes = Family::ALL.map(|family| (leaver.udp(family), family));
    let leave = || {
        let dropped = |family| a.metric(&format!("nodeweir_policy_dropped_packets_total{{ip_family=\"{family}\""));
        let before = Family::ALL.map(dropped);
        join("theirs");
        for (socket, family) in &probes {
            eventually("the policy is in force", || {
                socket.send_to(b"probe", web.at(*family, 4000)).unwrap();
                dropped(*family) > before[*family as usize]
            });
        }
    };
    let mut bystanders = Bystanders::new(&a, &client, |family| web.at(family, PORT), &web);
    bystanders.stay_cached(|bystanders| {
        for _ in 0..10 {
            leave();
            bystanders.ask();
            join("ours");
            Family::ALL.into_iter().for_each(|it| eventually_eq(|| leaver.ask(Tcp, web.at(it, PORT)).label(), "web"));
            bystanders.ask();
        }
    });

    let flows = each_way().map(|(family, it)| cached_flow(&leaver, it, web.at(family, PORT), &web, &[&a]));
    let flows = Vec::from_iter(Vec::from_iter(flows).into_iter().map(BusyFlow::of));
    leave();
    let since = Instant::now();
    let lags = Vec::from_iter(flows.iter().map(|flow| flow.lag(since, "web", "dropped")));
    assert!(lags.iter().all(|lag| lag.as_millis() < 100), "{lags:?}");
    bystanders.ask();
}

#[test]
fn a_remote_pod_that_leaves_a_policys_peers_is_cut_alone() {
    let ingress = json!([{"from": [{"podSelector": {"matchLabels": {"team": "ours"}}}]}]);
    let policy = policy("default", "web", json!({"podSelector": app("web"), "ingress": ingress}));
    a_peer_that_leaves_is_cut_alone(&Cluster::start(), &policy);
}

#[test]
fn so_is_one_that_a_long_tier_remembers() {
    let team = |name: &str| json!({"pods": {"podSelector": {"matchLabels": {"team": name}}}});
    let rule = |action: &str, name: &str| json!({"action": action, "from": [team(name)]});
    let mut ingress = Vec::from_iter((0..8).map(|it| rule(["Accept", "Deny"][it % 2], &format!("unused-{it}"))));
    ingress.push(rule("Accept", "ours"));
    ingress.push(json!({"action": "Deny", "from": [{"namespaces": {}}]}));
    let subject = json!({"pods": {"podSelector": app("web")}});
    let policy = cluster_policy("web", "Admin", 1, json!({"subject": subject, "ingress": ingress}));
    a_peer_that_leaves_is_cut_alone(&Cluster::with_cluster_policies(), &policy);
}
