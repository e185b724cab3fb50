//! The nodes, pods and Services of every path.

use std::net::SocketAddr;

use nodeweir_lab::*;

use super::kind::{Dataplane, PathKind, Route};
use super::kube_proxy;
use crate::chart;

pub struct Path {
    pub kind: PathKind,
    pub client: Host,
    /// Its [`PORT`] is free.
    pub server: Host,
    /// For each family, what the client dials.
    pub addresses: [SocketAddr; 2],
}

impl Path {
    /// Waits until the lab's own server answers in both families.
    fn checked(self) -> Self {
        for to in self.addresses {
            self.client.reaches(Tcp, to, &[&self.server.name]);
        }
        self
    }
}

pub struct Network {
    pub paths: Vec<Path>,
    /// The routed ones.
    pub kube_proxy_nodes: [Node; 2],
    pub fast_path_nodes: [Node; 2],
    _other_nodes: Vec<Node>,
}

impl Network {
    pub fn build(cluster: &Cluster) -> Self {
        let peers = kube_proxy::routed_nodes(cluster);
        let tunnelled_peers = kube_proxy::tunnelled_nodes(cluster);
        let masquerading_peer = kube_proxy::masquerading_node(cluster);
        let nodes = |name, flags: &[&str]| ["a", "b"].map(|end| chart::node(cluster, &format!("{name}-{end}"), flags));
        // The tunnelled nodes come first, since their arrival lowers the MTU of the other nodes' new pods.
        let fast_vxlan = nodes("fast-vxlan", &["--underlay=vxlan"]);
        let ordinary_vxlan = nodes("ordinary-vxlan", &["--underlay=vxlan", "--fast-path=false"]);
        let fast = nodes("fast", &[]);
        let ordinary = nodes("ordinary", &["--fast-path=false"]);

        let mut builder = Builder { cluster, paths: Vec::new() };
        builder.add_bare_hosts();
        builder.add(PathKind(Dataplane::KubeProxy, Route::Routed), &peers);
        builder.add(PathKind(Dataplane::KubeProxy, Route::OneNode), &peers);
        builder.add(PathKind(Dataplane::KubeProxy, Route::Vxlan), &tunnelled_peers);
        builder.add(PathKind(Dataplane::KubeProxy, Route::NodePort), &peers);
        builder.add(PathKind(Dataplane::KubeProxy, Route::Masqueraded), std::slice::from_ref(&masquerading_peer));
        builder.add(PathKind(Dataplane::FastPath, Route::Routed), &fast);
        builder.add(PathKind(Dataplane::FastPath, Route::UnderPolicy), &fast);
        builder.add(PathKind(Dataplane::FastPath, Route::OneNode), &fast);
        builder.add(PathKind(Dataplane::FastPath, Route::Vxlan), &fast_vxlan);
        builder.add(PathKind(Dataplane::FastPath, Route::NodePort), &fast);
        builder.add(PathKind(Dataplane::FastPath, Route::Masqueraded), &fast);
        builder.add(PathKind(Dataplane::OrdinaryPath, Route::Routed), &ordinary);
        builder.add(PathKind(Dataplane::OrdinaryPath, Route::UnderPolicy), &ordinary);
        builder.add(PathKind(Dataplane::OrdinaryPath, Route::Vxlan), &ordinary_vxlan);

        let mut other_nodes = vec![masquerading_peer];
        other_nodes.extend([tunnelled_peers, fast_vxlan, ordinary_vxlan, ordinary].into_iter().flatten());
        Self { paths: builder.paths, kube_proxy_nodes: peers, fast_path_nodes: fast, _other_nodes: other_nodes }
    }
}

struct Builder<'a> {
    cluster: &'a Cluster,
    paths: Vec<Path>,
}

impl Builder<'_> {
    fn add_bare_hosts(&mut self) {
        let client = self.outside_host("client");
        let server = self.outside_host("server");
        let addresses = Family::ALL.map(|family| server.at(family, PORT));
        self.paths.push(Path { kind: PathKind(Dataplane::BareHosts, Route::Routed), client, server, addresses });
    }

    /// The client is on the first node, or enters by it.
    fn add(&mut self, kind: PathKind, nodes: &[Node]) {
        let path = match kind.1 {
            Route::Routed | Route::UnderPolicy | Route::Vxlan => self.through_cluster_ip(kind, &nodes[0], &nodes[1]),
            Route::OneNode => self.through_cluster_ip(kind, &nodes[0], &nodes[0]),
            Route::NodePort => self.through_node_port(kind, &nodes[0], &nodes[1]),
            Route::Masqueraded => self.to_outside(kind, &nodes[0]),
        };
        self.paths.push(path);
    }

    fn through_cluster_ip(&self, kind: PathKind, from: &Node, to: &Node) -> Path {
        let client = self.pod(kind, from, "client");
        let server = self.pod(kind, to, "server");
        let service = self.cluster.service(&server.name, json!({}), &[&server]);
        let addresses = Family::ALL.map(|family| service.cluster_ip(family));
        Path { kind, client: client.host, server: server.host, addresses }.checked()
    }

    fn through_node_port(&self, kind: PathKind, entry: &Node, to: &Node) -> Path {
        let client = self.outside_host("client");
        let server = self.pod(kind, to, "server");
        let service = self.cluster.service(&server.name, json!({"spec": {"type": "NodePort"}}), &[&server]);
        let addresses = Family::ALL.map(|family| service.node_port(entry, family));
        Path { kind, client, server: server.host, addresses }.checked()
    }

    /// The server has no route to pods, so it can answer only what is masqueraded.
    fn to_outside(&self, kind: PathKind, from: &Node) -> Path {
        let client = self.pod(kind, from, "client");
        let server = self.outside_host("server");
        let _serving = server.serve(PORT);
        let addresses = Family::ALL.map(|family| server.at(family, PORT));
        Path { kind, client: client.host, server, addresses }.checked()
    }

    fn pod(&self, kind: PathKind, node: &Node, role: &str) -> Pod {
        let name = self.name(role);
        match kind {
            PathKind(Dataplane::KubeProxy, Route::Vxlan) => kube_proxy::tunnelled_pod(node, &name),
            PathKind(Dataplane::KubeProxy, _) => node.foreign_pod(&name),
            PathKind(_, Route::UnderPolicy) => chart::isolated_pod(self.cluster, node, &name),
            PathKind(..) => chart::open_pod(self.cluster, node, &name),
        }
    }

    fn outside_host(&self, role: &str) -> Host {
        self.cluster.host(&self.name(role), Subnet::Near)
    }

    fn name(&self, role: &str) -> String {
        format!("{role}{}", self.paths.len())
    }
}
