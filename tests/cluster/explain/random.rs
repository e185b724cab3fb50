//! Seeded random Services, policies and connections: `explain` across all nodes against real packets.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use nodeweir_lab::policy::{Dice, PORTS, policy};
use nodeweir_lab::*;

const ROUNDS: u8 = 5;
const ATTEMPTS: usize = 70;
const HOST_PORT: u16 = 81;

#[derive(Clone, Copy)]
struct Attempt<'a> {
    client: &'a Host,
    protocol: Protocol,
    to: SocketAddr,
}

/// Where a report says that a connection may end, each with the source that the server sees.
fn ends(report: &Value) -> Vec<(SocketAddr, IpAddr)> {
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let frontends = list(&report["steps"]).into_iter().flat_map(|step| list(&step["answer"]["frontends"]));
    let allowed = frontends.flat_map(|it| list(&it["paths"][0]["endpoints"])).filter(|it| it["verdict"] == "allowed");
    allowed.map(|it| serde_json::from_value(json!([it["address"], it["source"]])).unwrap()).collect()
}

struct World<'a> {
    nodes: Vec<&'a Node>,
    /// The name of the server that answers at each address and port.
    servers: BTreeMap<SocketAddr, &'a str>,
}

impl World<'_> {
    /// Returns the verdict, or how it differs from `outcome`.
    fn compare(&self, Attempt { client, protocol, to }: Attempt, outcome: &Outcome) -> Result<String, String> {
        let from = if to.ip().is_loopback() { to.ip() } else { client.address(Family::of(to.ip())) };
        // A client outside has chosen its node by the address, and the trace must find any other client's.
        let mut nodes = self.nodes.clone();
        nodes.sort_by_key(|node| !(to.ip().is_loopback() && node.name == client.name));
        let report = explain_across(&nodes, &format!("{to} --protocol {protocol} --from {from}"));
        let verdict = report["verdict"].as_str().unwrap();
        let ends = ends(&report);
        let is_node = self.nodes.iter().any(|node| node.name == client.name);
        let agrees = match (outcome, verdict) {
            // A node's own socket picks its source by the route, and not as `--from` says.
            (Outcome::Answered(Answer { server, source }), "allowed" | "mixed") => {
                ends.iter().any(|end| self.servers.get(&end.0) == Some(&&**server) && (is_node || end.1 == *source))
            }
            (Outcome::Refused, "allowed") => ends.iter().any(|end| !self.servers.contains_key(&end.0)),
            (Outcome::Refused, "refused") | (Outcome::Dropped, "dropped") => true,
            (Outcome::Dropped, "mixed") => report["reasons"] != json!([]),
            _ => false,
        };
        let difference =
            || format!("{} to {to} over {protocol} is {outcome:?}, but explain says {report}", client.name);
        if agrees { Ok(verdict.into()) } else { Err(difference()) }
    }
}

#[test]
fn explain_agrees_with_real_packets() {
    let seed = std::env::var("NODEWEIR_SEED").map_or(17, |seed| seed.parse().unwrap());
    let cluster = Cluster::with_cluster_policies();
    let mut dice = Dice(Rng::with_seed(seed));
    // Two nodes have direct routes between them, and the third is behind tunnels.
    let nodes = [("a", Subnet::Near), ("b", Subnet::Near), ("c", Subnet::Far)].map(|(name, subnet)| {
        let mut node = cluster.idle_node(name, subnet);
        node.start(Proxy::Nodeweir, &["--network-policy"]);
        node
    });
    let outside = cluster.host("outside", Subnet::Near);
    let pod = |number: usize| {
        let ports = ["tcp", "udp"].map(|it| json!({"hostPort": HOST_PORT, "containerPort": PORT, "protocol": it}));
        let config = if number < 2 { json!({"portMappings": ports}) } else { json!({}) };
        cluster.pod_with(&nodes[number % 3], &format!("default/pod{number}"), json!({}), config)
    };
    let pods: Vec<_> = (0..5).map(pod).collect();
    let hosts: Vec<_> =
        pods.iter().map(|it| &it.host).chain(nodes.iter().map(|it| &it.host)).chain([&outside]).collect();
    let _servers: Vec<_> = hosts[pods.len()..].iter().map(|host| host.serve(PORT)).collect();
    let servers = hosts.iter().flat_map(|host| Family::ALL.map(|family| (host.at(family, PORT), &*host.name)));
    let world = World { nodes: nodes.iter().collect(), servers: servers.collect() };

    let mut verdicts = BTreeMap::<String, usize>::new();
    for round in 0..ROUNDS {
        let services: Vec<_> = (0..4).map(|number| service(&cluster, &mut dice.0, number, &pods)).collect();
        for pod in &pods {
            let path = format!("/api/v1/namespaces/default/pods/{}", pod.name);
            cluster.api.patch(&path, json!({"metadata": {"labels": dice.labels()}}));
        }
        if round > 0 {
            cluster.api.apply(&policy("default", "random", dice.policy()));
            cluster.api.apply(&dice.cluster_policy("random"));
        }
        let attempts = (0..).filter_map(|_| attempt(&mut dice.0, &hosts, &nodes, &services));
        let mut unsettled: Vec<_> = attempts.take(ATTEMPTS).collect();
        // The agents need a moment for the changes, so an attempt that differs is made again.
        let mut try_unsettled = || {
            let outcomes: Vec<_> = thread::scope(|scope| {
                let asking: Vec<_> =
                    unsettled.iter().map(|it| scope.spawn(|| it.client.ask(it.protocol, it.to))).collect();
                asking.into_iter().map(|it| it.join().unwrap()).collect()
            });
            let mut differences = Vec::new();
            for (attempt, outcome) in std::mem::take(&mut unsettled).into_iter().zip(outcomes) {
                match world.compare(attempt, &outcome) {
                    Ok(verdict) => *verdicts.entry(verdict).or_default() += 1,
                    Err(difference) => (unsettled.push(attempt), differences.push(difference)).0,
                }
            }
            differences.first().map_or(Ok(()), |first| Err(format!("{} differ, such as {first}", differences.len())))
        };
        // The first pass explains every attempt, which on a busy machine takes as long as the deadline.
        let _ = try_unsettled();
        within(Duration::from_secs(20), try_unsettled);
    }
    println!("{verdicts:?}");
    assert!(["allowed", "dropped", "refused", "mixed"].iter().all(|it| verdicts.contains_key(*it)), "{verdicts:?}");
}

fn service<'a>(cluster: &'a Cluster, rng: &mut Rng, number: u8, pods: &[Pod]) -> Service<'a> {
    let [internal, external] = [(); 2].map(|()| if rng.u8(..3) == 0 { "Local" } else { "Cluster" });
    let spec = json!({"type": "NodePort", "internalTrafficPolicy": internal, "externalTrafficPolicy": external});
    let endpoints: Vec<_> = pods.iter().filter(|_| rng.u8(..3) == 0).collect();
    cluster.service(&format!("service{number}"), json!({"spec": spec}), &endpoints)
}

/// `None` for a connection that the lab's network does not carry.
fn attempt<'a>(rng: &mut Rng, hosts: &[&'a Host], nodes: &[Node], services: &[Service]) -> Option<Attempt<'a>> {
    let client = *rng.choice(hosts)?;
    let server = rng.choice(hosts)?;
    let service = rng.choice(services)?;
    let node = rng.choice(nodes)?;
    let family = rng.choice(Family::ALL)?;
    let protocol = rng.choice([Tcp, Udp])?;
    let is_node = |host: &Host| nodes.iter().any(|it| it.name == host.name);
    let is_outside = client.name == "outside";
    let to = match rng.u8(..12) {
        0..3 if !is_outside => service.cluster_ip(family),
        3 if !is_outside => (service.cluster_ip(family).ip(), PORTS[1]).into(),
        4..7 => service.node_port(node, family),
        7 => node.at(family, HOST_PORT),
        8 if is_node(client) => {
            (family.localhost(), rng.choice([HOST_PORT, service.node_port(node, family).port()])?).into()
        }
        // A node's UDP server answers from the address of its route, which need not be the one that was asked.
        9..11 if !is_outside && (protocol == Tcp || !is_node(server)) => server.at(family, rng.choice(PORTS)?),
        11 if !is_outside => ([10, 96, 0, 222], 80).into(),
        _ => return None,
    };
    Some(Attempt { client, protocol, to })
}
