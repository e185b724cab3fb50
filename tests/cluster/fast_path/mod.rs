//! The flow cache carries packets, and never changes what happens to them.

mod big_tcp;
mod churn;
mod conntrack;
mod differential;
mod full;
mod hand_back;
mod lasting;
mod lifecycle;
mod lives;
mod neighbours;
mod others;
mod packets;
mod pools;
mod raw;
mod rig;
mod tunnel;
mod verdicts;

use std::net::SocketAddr;
use std::time::Duration;

use nodeweir_kernel::bpf::Delivery;
use nodeweir_lab::*;

const ON: &str = "--fast-path";
const OFF: &str = "--fast-path=false";
const TRANSPORTS: [Protocol; 2] = [Tcp, Udp];

fn node(cluster: &Cluster, name: &str, flags: &[&str]) -> Node {
    let node = cluster.node_with(name, Proxy::Nodeweir, &[&[ON], flags].concat());
    count_stack(&node);
    node
}

/// Two nodes that share a tunnel over `underlay`.
fn tunnelled_nodes(cluster: &Cluster, underlay: Family) -> [Node; 2] {
    let mut nodes = ["a", "b"].map(|name| cluster.idle_node(name, Subnet::Near));
    for node in &mut nodes {
        let mut object = node.object();
        object["status"]["addresses"].as_array_mut().unwrap().drain(..underlay as usize);
        cluster.api.apply(&object);
    }
    for node in &mut nodes {
        node.start(Proxy::Nodeweir, &[ON, "--underlay=vxlan"]);
        count_stack(node);
    }
    nodes
}

/// Counts what netfilter sees, in the chains `forwarded`, `wrapped` and `unwrapped`.
pub fn count_stack(node: &Node) {
    node.sh("nft 'table inet tally {
        chain forwarded { type filter hook forward priority 0; counter; }
        chain wrapped { type filter hook output priority 0; udp dport 4789 counter; }
        chain unwrapped { type filter hook input priority 0; udp dport 4789 counter; }
    }'");
}

/// Waits until `server` answers a hundred questions, while none of these chains sees more than a few of their packets.
#[track_caller]
pub fn bypasses(flow: &Flow, server: &Host, chains: &[(&Node, &str)]) {
    // The cache takes a packet out of the tunnel only where it can put it straight into the pod.
    let chains = Vec::from_iter(chains.iter().filter(|it| it.1 != "unwrapped" || Delivery::best() == Delivery::Direct));
    within(Duration::from_secs(20), || {
        let counted = || chains.iter().map(|(node, chain)| node.counted(chain)).collect::<Vec<_>>();
        let before = counted();
        let first = flow.ask();
        assert_eq!(first.label(), server.name);
        (0..100).for_each(|_| assert_eq!(flow.ask(), first));
        let seen: Vec<_> = counted().iter().zip(before).map(|(after, before)| after - before).collect();
        if seen.iter().all(|&count| count < 50) { Ok(()) } else { Err(format!("the stack saw {seen:?} packets")) }
    });
}

/// Waits until the stack sees every packet of the flow.
fn takes_the_stack(flow: &Flow, server: &Host, node: &Node) {
    eventually("the stack sees every packet", || {
        let before = node.counted("forwarded");
        (0..100).for_each(|_| assert_eq!(flow.ask().label(), server.name));
        node.counted("forwarded") >= before + 200
    });
}

/// A flow that the cache of each of the `nodes` is known to carry.
#[track_caller]
pub fn cached_flow(client: &Host, protocol: Protocol, to: SocketAddr, server: &Host, nodes: &[&Node]) -> Flow {
    println!("{} to {} at {to} over {protocol:?}", client.name, server.name);
    eventually_eq(|| client.ask(protocol, to).label(), &*server.name);
    let flow = client.flow(protocol, to);
    bypasses(&flow, server, &nodes.iter().map(|&node| (node, "forwarded")).collect::<Vec<_>>());
    flow
}

/// Whatever the fast path has left on the node. Before Linux 6.6 the pod network's backstop has filters too.
fn remains(node: &Node) -> String {
    let pins = node.folder("bpf-dir");
    node.sh(&format!(
        "(ls {}; nft list tables) | grep fast-path || true
         for link in $(ip -json link | jq -r .[].ifname); do
           tc filter show dev $link ingress; tc filter show dev $link egress
         done | grep handle | grep -vwE 'nodeweir_(pod|uplink|tunnel)' || true",
        pins.display()
    ))
}

/// Replaces the agent with one that may neither load programs nor open maps.
fn start_without_ebpf(node: &mut Node, switch: &str) {
    node.agent = None;
    let agent = node.agent_command();
    let mut limited = node.command("setpriv");
    limited.arg("--bounding-set=-bpf,-sys_admin").args(agent.get_args().skip_while(|word| *word != "KILL").skip(1));
    node.agent = Some(node.spawn("nodeweir", limited.args(["--pod-network", switch])));
    eventually("it is ready", || node.health("/readyz").is_some_and(|reply| reply.status == 200));
}

fn each_way() -> impl Iterator<Item = (Family, Protocol)> {
    Family::ALL.into_iter().flat_map(|family| TRANSPORTS.map(|protocol| (family, protocol)))
}

fn carries_every_kind_of_flow(cluster: &Cluster, [a, b]: &[Node; 2]) {
    let client = a.pod("client");
    let near = a.pod("near");
    let far = b.pod("far");
    let outside = cluster.host("outside", Subnet::Far);
    let _server = outside.serve(PORT);
    let mappings = TRANSPORTS.map(|it| json!({"hostPort": 81, "containerPort": PORT, "protocol": it.name()}));
    let mapped = a.pod_with("mapped", json!({"portMappings": mappings}));
    let [of_client, of_near, of_far] =
        [&client, &near, &far].map(|pod| cluster.service(&pod.name, json!({"spec": {"type": "NodePort"}}), &[pod]));
    // Without this, no checksum between namespaces is ever finished or checked.
    for host in [&a.host, &b.host, &client, &near] {
        host.sh("ethtool --offload eth0 tx off");
    }
    for (family, protocol) in each_way() {
        let cases: [(&Host, _, &Host, &[&Node]); 9] = [
            (&client, near.at(family, PORT), &near, &[a]),
            (&client, far.at(family, PORT), &far, &[a, b]),
            (&client, of_client.cluster_ip(family), &client, &[a]),
            (&client, of_near.cluster_ip(family), &near, &[a]),
            (&client, of_far.cluster_ip(family), &far, &[a, b]),
            (&far, outside.at(family, PORT), &outside, &[b]),
            (&outside, of_near.node_port(a, family), &near, &[a]),
            (&outside, of_far.node_port(a, family), &far, &[a, b]),
            (&outside, a.at(family, 81), &mapped, &[a]),
        ];
        for (from, to, server, nodes) in cases {
            cached_flow(from, protocol, to, server, nodes);
        }
    }
    for host in [&client.host, &near, &far, &outside, a, b] {
        assert_eq!(host.sh("nstat --ignore --noupdate '*CsumErrors' '*HdrErrors' | tail -n +2"), "", "{}", host.name);
    }
}

#[test]
fn it_carries_routed_flows() {
    let cluster = Cluster::start();
    carries_every_kind_of_flow(&cluster, &["a", "b"].map(|name| node(&cluster, name, &["--underlay=direct"])));
}

#[test]
fn it_carries_flows_under_clsact() {
    let cluster = Cluster::start();
    carries_every_kind_of_flow(&cluster, &["a", "b"].map(|name| node(&cluster, name, &["--bpf-clsact"])));
}

fn carries_tunnelled_flows(underlay: Family) {
    let cluster = Cluster::start();
    let nodes @ [a, b] = &tunnelled_nodes(&cluster, underlay);
    let one = a.pod("one");
    let other = b.pod("other");
    for (family, protocol) in each_way() {
        let flow = cached_flow(&one, protocol, other.at(family, PORT), &other, &[a, b]);
        bypasses(&flow, &other, &[(a, "wrapped"), (a, "unwrapped"), (b, "wrapped"), (b, "unwrapped")]);
    }
    carries_every_kind_of_flow(&cluster, nodes);
}

#[test]
fn it_carries_flows_in_a_tunnel_over_ipv4() {
    carries_tunnelled_flows(V4);
}

#[test]
fn it_carries_flows_in_a_tunnel_over_ipv6() {
    carries_tunnelled_flows(V6);
}
