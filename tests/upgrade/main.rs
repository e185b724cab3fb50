//! An upgrade from the released version, under traffic. `make test-upgrade` runs it.

mod claims;
mod fast_path;
mod names;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use nix::sys::signal::Signal;
use nodeweir_lab::policy::{app, policy};
use nodeweir_lab::*;

const FLAGS: [&str; 5] = ["--pod-network", "--fast-path", "--underlay=vxlan", "--network-policy", dns::FLAG];
const HOST_PORT: u16 = 81;
const SINK_PORT: u16 = 9000;

fn released(name: &str) -> PathBuf {
    let dist = std::env::var_os("NODEWEIR_RELEASED").expect("NODEWEIR_RELEASED is not set; run `make test-upgrade`");
    let path = project().join(dist).join(name);
    assert!(path.exists(), "{} is missing; run `make test-upgrade`", path.display());
    path
}

/// As a DaemonSet does it: the old agent ends before the new one starts.
fn roll(node: &mut Node, program: &Path) {
    println!("{} gets {}", node.name, program.display());
    if let Some(agent) = &mut node.agent {
        agent.signal(Signal::SIGTERM);
        assert!(agent.exit().success());
    }
    node.program = program.into();
    node.start_agent(&FLAGS);
}

fn both(address: impl Fn(Family) -> SocketAddr) -> [SocketAddr; 2] {
    Family::ALL.map(address)
}

/// A pod with the label `app`, and perhaps a hostPort, that the released plugin adds.
fn add_pod(cluster: &Cluster, node: &Node, name: &str, app: &str, host_port: Option<u16>) -> Pod {
    let mapping = host_port.map(|port| json!({"hostPort": port, "containerPort": PORT, "protocol": "tcp"}));
    let object = merge(pod_object(node, &format!("default/{name}")), json!({"metadata": {"labels": {"app": app}}}));
    let uid = cluster.api.apply(&object)["metadata"]["uid"].take();
    let arguments = format!("K8S_POD_NAMESPACE=default;K8S_POD_NAME={name};K8S_POD_UID={}", uid.as_str().unwrap());
    let pod = node.attach(name, |host| {
        let mut call = node.cni(host).variable("CNI_ARGS", &arguments);
        call.plugin = released("nodeweir-cni");
        call.with(json!({"runtimeConfig": {"portMappings": Vec::from_iter(mapping)}}))
    });
    cluster.api.patch(&(Api::path(&object) + "/status"), pod_status(&pod));
    pod
}

/// Everything that is allowed, from one client.
struct Load {
    steady: Vec<(String, Traffic)>,
    /// Empty while the clients may move.
    sticky: Vec<Traffic>,
}

impl Load {
    fn start(client: &Host, targets: &[(Protocol, SocketAddr)], sticky: &Service, cluster_dns: &Service) -> Self {
        let all = targets.iter().copied().chain(both(|it| sticky.cluster_ip(it)).map(|to| (Tcp, to)));
        for (protocol, to) in all {
            eventually(&format!("{to} answers"), || matches!(client.ask(protocol, to), Outcome::Answered(_)));
        }
        client.resolves_through(cluster_dns, "cache");

        let host = client.clone();
        let list = targets.to_vec();
        let new = Traffic::of(move || list.iter().map(|&(protocol, to)| host.ask(protocol, to)).collect());
        let flows: Vec<_> = targets.iter().map(|&(protocol, to)| client.flow(protocol, to)).collect();
        let lasting = Traffic::of(move || flows.iter().map(Flow::ask).collect());
        let host = client.clone();
        let servers = both(|family| cluster_dns.cluster_ip(family));
        let queries = Traffic::of(move || {
            let query = |protocol, to: SocketAddr| match host.who(protocol, to) {
                "nobody" => Outcome::Dropped,
                role => Outcome::Answered(Answer { server: role.into(), source: to.ip() }),
            };
            servers.into_iter().flat_map(|to| [query(Udp, to), query(Tcp, to)]).collect()
        });
        let steady = [("new connections", new), ("lasting flows", lasting), ("DNS queries", queries)];
        let steady = steady.map(|(kind, traffic)| (format!("{kind} of {}", client.name), traffic)).into();
        let mut load = Self { steady, sticky: Vec::new() };
        load.stick(client, sticky);
        load
    }

    fn stick(&mut self, client: &Host, sticky: &Service) {
        self.sticky = both(|family| sticky.cluster_ip(family)).map(|to| Traffic::start(client, Tcp, &[to])).into();
    }

    fn has_stuck(&mut self) {
        for tally in self.sticky.drain(..).map(Traffic::finish_unharmed) {
            assert_eq!(tally.outcomes.len(), 1, "a sticky client moved: {tally:?}");
        }
    }

    fn advance(&self) {
        self.steady.iter().map(|(_, traffic)| traffic).chain(&self.sticky).for_each(Traffic::advance);
    }

    fn finish(mut self) {
        self.has_stuck();
        for (kind, traffic) in self.steady {
            let tally = traffic.finish();
            println!("{kind}: {tally:?}");
            assert_eq!(tally.failed, 0, "{kind}");
        }
    }
}

/// The released agent can leak a packet while it loads or changes its own policies. So a node's sink counts at all
/// times but those, and in particular from before the released agent is stopped until after the new one is ready.
#[test]
fn an_upgrade_loses_nothing_and_leaks_nothing() {
    let old = released("nodeweir");
    let new = binary("nodeweir");
    let cluster = Cluster::start();
    let mut a = cluster.idle_node("a", Subnet::Near);
    let mut b = cluster.idle_node("b", Subnet::Far);
    roll(&mut a, &old);
    roll(&mut b, &old);
    let pair =
        |app: &str, port| [&a, &b].map(|node| add_pod(&cluster, node, &format!("{app}-{}", node.name), app, port));
    let clients = pair("client", None);
    let webs = pair("web", None);
    let strangers = pair("stranger", None);
    let _exposed = pair("exposed", Some(HOST_PORT));
    let resolver = add_pod(&cluster, &b, "resolver", "resolver", None);
    let (cluster_dns, _server) = dns::start_cluster_dns(&cluster, &resolver);
    let _caches = [&a, &b].map(|node| dns::start_cache(node, cluster_dns.cluster_ip(V4)));
    let web = cluster.service("web", json!({}), &webs.each_ref());
    let sticky = cluster.service("sticky", json!({"spec": {"sessionAffinity": "ClientIP"}}), &webs.each_ref());

    // Each stranger floods both webs, and arrives until the policy comes.
    let [sink_a, sink_b] = webs.each_ref().map(|pod| pod.sink(SINK_PORT));
    let sinks: Vec<_> = webs.iter().flat_map(|pod| both(|family| pod.at(family, SINK_PORT))).collect();
    let streams = strangers.iter().flat_map(|pod| {
        sinks.iter().map(|&to| (pod.udp(Family::of(to.ip())), to, format!("{} to {to}", pod.name).into_bytes()))
    });
    let flood = Flood::of(streams.collect());
    sink_a.gets_some();
    sink_b.gets_some();
    let ingress = json!([{"from": [{"podSelector": app("client")}]}]);
    cluster.api.apply(&policy("default", "web", json!({"podSelector": app("web"), "ingress": ingress})));
    eventually("the policy is in force", || {
        drop((sink_a.take(), sink_b.take()));
        flood.advance();
        sink_a.take().is_empty() && sink_b.take().is_empty()
    });

    let mut targets = Vec::new();
    for family in Family::ALL {
        targets.extend([Tcp, Udp].map(|protocol| (protocol, web.cluster_ip(family))));
        targets.extend(webs.iter().flat_map(|pod| [Tcp, Udp].map(|protocol| (protocol, pod.at(family, PORT)))));
        targets.extend([&a, &b].map(|node| (Tcp, node.at(family, HOST_PORT))));
    }
    let loads = clients.each_ref().map(|client| Load::start(client, &targets, &sticky, &cluster_dns));
    let settle = |loads: &[Load]| {
        loads.iter().for_each(Load::advance);
        flood.advance();
    };
    let nothing_leaked = |loads: &[Load]| {
        settle(loads);
        sink_a.got_nothing();
        sink_b.got_nothing();
    };

    roll(&mut a, &new);
    nothing_leaked(&loads);

    // A runtime may have started the released plugin just before the new agent replaced it.
    let late = add_pod(&cluster, &a, "late", "web", Some(HOST_PORT + 1));
    for family in Family::ALL {
        assert_eq!(strangers[0].ask(Tcp, late.at(family, PORT)), Outcome::Dropped);
        assert_eq!(clients[1].ask(Tcp, late.at(family, PORT)).label(), "late");
        assert_eq!(clients[0].ask(Tcp, a.at(family, HOST_PORT + 1)).label(), "late");
    }
    // No policy on b names the new pod as a peer, so its released agent has had nothing to write.
    nothing_leaked(&loads);

    roll(&mut b, &new);
    nothing_leaked(&loads);

    eventually("the fast path carries some", || [&a, &b].iter().all(|it| it.metric("nodeweir_fast_path_hits") > 0.0));
    loads.into_iter().for_each(Load::finish);

    // The flood could have arrived all along, and the new agents do follow changes.
    cluster.api.delete("/apis/networking.k8s.io/v1/namespaces/default/networkpolicies/web");
    sink_a.gets_some();
    sink_b.gets_some();
}
