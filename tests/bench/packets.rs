//! The packet path: bare hosts, kube-proxy, and nodeweir with and without its fast path, all in turn in one run.

use std::net::SocketAddr;

use nodeweir_lab::policy::app;
use nodeweir_lab::*;

use crate::figure::Figure;
use crate::report::{Column, Table};
use crate::workloads::{Connections, Workload};

const ROUNDS: usize = 41;

struct Path {
    name: String,
    client: Host,
    server: Host,
    /// For each family, what the client dials.
    addresses: [SocketAddr; 2],
    /// The index of kube-proxy's path that this one is compared with.
    peer: usize,
}

/// Where the server is, as seen from the client.
#[derive(Clone, Copy, PartialEq)]
enum ServerLocation {
    OtherNode,
    UnderPolicy,
    SameNode,
}

const BETWEEN_NODES: usize = 1;
const ON_ONE_NODE: usize = 2;

struct Paths<'a> {
    cluster: &'a Cluster,
    all: Vec<Path>,
    nodes: Vec<Node>,
}

impl Paths<'_> {
    fn add_bare_hosts(&mut self) {
        let [client, server] = ["bare-a", "bare-b"].map(|name| self.cluster.host(name, Subnet::Near));
        let addresses = Family::ALL.map(|family| server.at(family, PORT));
        self.all.push(Path { name: "Two bare hosts".into(), client, server, addresses, peer: BETWEEN_NODES });
    }

    /// No agent runs on these nodes, and their pods are those of the reference plugins.
    fn add_kube_proxy(&mut self) {
        let mut nodes = ["peer-a", "peer-b"].map(|name| self.cluster.idle_node(name, Subnet::Near));
        for (from, to) in [(0, 1), (1, 0)] {
            nodes[from].use_fast_tools();
            nodes[from].start_kube_proxy(&["--proxy-mode=nftables"]);
            for (range, family) in nodes[to].ranges.iter().zip(Family::ALL) {
                nodes[from].ip(&format!("route add {range} via {}", nodes[to].address(family)));
            }
        }
        for place in [ServerLocation::OtherNode, ServerLocation::SameNode] {
            self.add("kube-proxy", &nodes, place, |node, name| node.foreign_pod(name));
        }
        self.nodes.extend(nodes);
    }

    fn add_nodeweir(&mut self, name: &str, flags: &[&str], places: &[ServerLocation]) {
        let cluster = self.cluster;
        let flags = [&["--network-policy", dns::FLAG], flags].concat();
        let nodes = ["a", "b"]
            .map(|letter| cluster.node_with(&format!("node{}-{letter}", self.all.len()), Proxy::Nodeweir, &flags));
        for &place in places {
            let labels = json!({"metadata": {"labels": {"app": if place == ServerLocation::UnderPolicy { "isolated" } else { "open" }}}});
            self.add(name, &nodes, place, |node, name| cluster.pod(node, &format!("default/{name}"), labels.clone()));
        }
        self.nodes.extend(nodes);
    }

    fn add(&mut self, name: &str, nodes: &[Node; 2], place: ServerLocation, pod: impl Fn(&Node, &str) -> Pod) {
        let number = self.all.len();
        let client = pod(&nodes[0], &format!("client{number}"));
        let server = pod(&nodes[usize::from(place != ServerLocation::SameNode)], &format!("server{number}"));
        let service = self.cluster.service(&server.name, json!({}), &[&server]);
        let addresses = Family::ALL.map(|family| service.cluster_ip(family));
        addresses.iter().for_each(|&to| client.reaches(Tcp, to, &[&server.name]));
        let (suffix, peer) = match place {
            ServerLocation::OtherNode => ("", BETWEEN_NODES),
            ServerLocation::UnderPolicy => (", under policy", BETWEEN_NODES),
            ServerLocation::SameNode => (", on one node", ON_ONE_NODE),
        };
        self.all.push(Path {
            name: format!("{name}{suffix}"),
            client: client.host,
            server: server.host,
            addresses,
            peer,
        });
    }
}

pub fn run() -> Vec<Table> {
    let cluster = Cluster::start();
    let peers = json!([{"podSelector": app("isolated")}]);
    let spec = json!({"podSelector": app("isolated"), "ingress": [{"from": peers}], "egress": [{"to": peers}]});
    cluster.api.apply(&policy::policy("default", "isolated", spec));
    let dns = json!({"metadata": {"namespace": "kube-system"}, "spec": {"ports": [{"name": "dns", "port": 53}]}});
    cluster.service("kube-dns", dns, &[]);

    let mut paths = Paths { cluster: &cluster, all: Vec::new(), nodes: Vec::new() };
    paths.add_bare_hosts();
    paths.add_kube_proxy();
    for (name, flag) in [("Fast path", "--fast-path"), ("Ordinary path", "--fast-path=false")] {
        let [routed, tunnelled] = ["--underlay=direct", "--underlay=vxlan"].map(|it| [flag, it]);
        paths.add_nodeweir(name, &routed, &[ServerLocation::OtherNode, ServerLocation::SameNode]);
        paths.add_nodeweir(name, &routed, &[ServerLocation::UnderPolicy]);
        paths.add_nodeweir(&format!("{name}, VXLAN"), &tunnelled, &[ServerLocation::OtherNode]);
    }

    let table = |family: Family| {
        let title = format!("Packets over {family}, and their speed as a ratio to kube-proxy's");
        Table::grid(&format!("packets-{}", family.name().to_lowercase()), &title, "Path", measure(&paths.all, family))
    };
    Family::ALL.map(table).into()
}

fn measure(paths: &[Path], family: Family) -> Vec<Column> {
    let open = |path: &Path| Connections::open(&path.client, path.addresses[family as usize], &path.server);
    let connections: Vec<_> = paths.iter().map(open).collect();
    let mut rows: Vec<_> = paths.iter().map(|path| Column::new(&path.name)).collect();
    for workload in Workload::ALL {
        // Each round visits every path, so that the machine's drift hits all alike.
        let round = |_| connections.iter().map(|it| it.time(workload).as_secs_f64()).collect::<Vec<_>>();
        let rounds: Vec<_> = (0..ROUNDS).map(round).collect();
        let median = |of: &dyn Fn(&[f64]) -> f64| {
            let mut values: Vec<_> = rounds.iter().map(|round| of(round)).collect();
            values.sort_by(f64::total_cmp);
            values[ROUNDS / 2]
        };
        for (index, (path, row)) in paths.iter().zip(&mut rows).enumerate() {
            let (value, unit) = workload.figure(median(&|round| round[index]));
            let ratio = median(&|round| round[path.peer] / round[index]);
            row.add(workload.label(), Figure::Compared { value, unit, ratio });
        }
    }
    rows
}
