//! Seeded random policies and labels: the kernel's verdicts against the oracle's.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::thread;

use fastrand::Rng;
use nodeweir_lab::policy::{Dice, PORTS, World, policy};
use nodeweir_lab::*;

use super::answer_from_own_address;

const NAMESPACES: [&str; 2] = ["one", "two"];

type Attempt = (IpAddr, SocketAddr, Protocol);

#[test]
fn the_kernel_agrees_with_a_plain_reading_of_the_api() {
    let cluster = Cluster::with_cluster_policies();
    let mut dice = Dice(Rng::with_seed(8));
    let flags = ["--network-policy", "--allow-network-policy-audit"];
    let nodes = ["a", "b"].map(|name| cluster.node_with(name, Proxy::Nodeweir, &flags));
    NAMESPACES.iter().for_each(|name| cluster.namespace(name, json!({})));
    let names: Vec<_> = (0..5).map(|number| format!("{}/pod{number}", NAMESPACES[number % 2])).collect();
    let pod = |(number, name): (usize, &String)| {
        let port =
            json!({"name": "named", "protocol": PROTOCOLS[number % 3].name(), "containerPort": PORTS[number % 2]});
        cluster.pod(
            &nodes[number / 4],
            name,
            json!({"spec": {"containers": [{"name": "main", "image": "none", "ports": [port]}]}}),
        )
    };
    let pods: Vec<_> = names.iter().enumerate().map(pod).collect();
    let mut servers: Vec<_> = pods.iter().map(|pod| pod.serve(PORTS[1])).collect();
    servers.extend(PORTS.map(|port| nodes[0].serve(port)));
    pods[..4].iter().for_each(|pod| answer_from_own_address(&nodes[0], pod));
    let hosts = Vec::from_iter(pods.iter().map(|pod| &pod.host).chain([&nodes[0].host]));
    let mut attempts = Vec::new();
    for (client, server) in
        pods.iter().flat_map(|it| hosts.iter().map(move |other| (it, other))).filter(|it| it.0.name != it.1.name)
    {
        for (family, port) in Family::ALL.into_iter().flat_map(|family| PORTS.map(|port| (family, port))) {
            attempts.extend(
                PROTOCOLS.map(|protocol| (client, (client.address(family), server.at(family, port), protocol))),
            );
        }
    }
    let passing = || -> BTreeSet<Attempt> {
        let passes = |&(client, attempt): &(&Pod, Attempt)| {
            matches!(client.ask(attempt.2, attempt.1), Outcome::Answered(_)).then_some(attempt)
        };
        thread::scope(|scope| {
            let workers: Vec<_> = attempts.iter().map(|it| scope.spawn(move || passes(it))).collect();
            workers.into_iter().filter_map(|worker| worker.join().unwrap()).collect()
        })
    };
    // The control for what does not pass: no policy keeps a node from its own pods.
    let servers_answer = || {
        let homes = pods.iter().map(|pod| nodes.iter().find(|node| node.name == pod.node).unwrap());
        for (host, node) in hosts.iter().zip(homes.chain([&nodes[1]])) {
            for to in Family::ALL.into_iter().flat_map(|family| PORTS.map(|port| host.at(family, port))) {
                eventually_eq(|| PROTOCOLS.map(|protocol| node.ask(protocol, to).label()), [host.name.as_str(); 3]);
            }
        }
    };

    let mut policies = vec![Value::Null; 8];
    let mut mixed = 0;
    for round in 0..32 {
        // Each round changes a part, so that the rules are reached by steps.
        let mut relabel = |path: String| match dice.0.bool() {
            true => cluster.api.patch(&path, json!({"metadata": {"labels": dice.labels()}})),
            false => cluster.api.get(&path),
        };
        let namespaces = NAMESPACES.map(|name| relabel(format!("/api/v1/namespaces/{name}")));
        let objects: Vec<_> =
            names.iter().map(|name| relabel(format!("/api/v1/namespaces/{}", name.replace('/', "/pods/")))).collect();
        let node_objects = nodes.each_ref().map(|node| relabel(format!("/api/v1/nodes/{}", node.name)));
        // The first rounds have NetworkPolicies alone.
        for (number, slot) in policies.iter_mut().enumerate().take(if round < 10 { 4 } else { 8 }) {
            let name = format!("p{number}");
            match dice.0.u8(..5) {
                0 if !slot.is_null() => cluster.api.delete(&Api::path(&slot.take())),
                0..3 if number < 4 => {
                    let object = policy(NAMESPACES[number % 2], &name, dice.policy());
                    *slot = cluster.api.apply(&dice.perhaps_audited(object));
                }
                0..3 => *slot = cluster.api.apply(&dice.cluster_policy(&name)),
                _ => {}
            }
        }
        let world = World {
            namespaces: &namespaces,
            pods: &objects,
            nodes: &node_objects,
            policies: &policies,
            enforces_audits: false,
        };
        let allowed =
            |&(client, server, protocol): &Attempt| world.allows(client, server.ip(), protocol, server.port());
        let expected: BTreeSet<_> = attempts.iter().map(|it| it.1).filter(allowed).collect();
        mixed += usize::from((1..attempts.len()).contains(&expected.len()));
        println!("round {round}: {} of {} pass under {}", expected.len(), attempts.len(), json!(policies));
        eventually_eq(|| passing().symmetric_difference(&expected).take(5).copied().collect::<Vec<_>>(), []);
        servers_answer();
    }
    assert!(mixed > 20, "the cases are too tame");
    assert!(nodes.iter().all(|node| node.agent().lines_with("wrote all policies").len() == 2), "a step failed");
}
