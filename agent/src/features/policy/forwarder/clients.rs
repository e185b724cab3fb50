//! Decides which of a pod's queries the forwarder takes, and whom it may ask for that pod.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use nodeweir_kernel::dns_forwarder::Tag;
use nodeweir_model::Family;
use nodeweir_model::policy::{Connection, Direction, DnsClient, Gate, Planner};
use nodeweir_model::services::Name;

use super::server_connection::Way;

/// An address and a protocol that the forwarder serves.
#[derive(Clone)]
pub struct ServedClient {
    pub rights: DnsClient,
    /// The pod's lowest address. All clients of one pod have one share of the forwarder.
    pub pod: IpAddr,
    /// Its queries for these addresses go to the forwarder.
    pub steered: Vec<IpAddr>,
    /// Its ways to the cluster DNS, in their order. The node's cache comes before them.
    pub ways: Vec<Way>,
}

pub struct ClientPlanner<'a> {
    pub planner: &'a Planner,
    pub tags: &'a BTreeMap<IpAddr, Tag>,
    /// Our own pod network is ready. It carries a pod's address from the node too.
    pub has_pod_network: bool,
}

impl ClientPlanner<'_> {
    pub fn served(&self, clients: &[DnsClient]) -> Vec<ServedClient> {
        let mut by_pod: HashMap<&Name, Vec<&DnsClient>> = HashMap::new();
        for client in clients {
            if let Some(pod) = self.planner.owner(client.address) {
                by_pod.entry(pod).or_default().push(client);
            }
        }
        let served_client = |client: &DnsClient| {
            let siblings = self.planner.owner(client.address).and_then(|pod| by_pod.get(pod));
            self.served_client(client, siblings.map_or(&[], Vec::as_slice))
        };
        clients.iter().map(served_client).collect()
    }

    /// `siblings` are all clients of the same pod.
    fn served_client(&self, client: &DnsClient, siblings: &[&DnsClient]) -> ServedClient {
        let family = Family::of(client.address);
        let servers = [self.cluster_dns(client), self.planner.cluster_dns.caches[family]];
        let steered = servers.into_iter().flatten().filter(|_| client.is_steered).collect();
        let mut ways = self.ways(client);
        // The other family comes last, for a node that has no route to this family's ClusterIPs.
        for sibling in siblings.iter().filter(|it| it.protocol == client.protocol && !family.has(it.address)) {
            ways.extend(self.ways(sibling));
        }
        let pod = siblings.iter().map(|it| it.address).min().unwrap_or(client.address);
        ServedClient { rights: client.clone(), pod, steered, ways }
    }

    /// `None` if the client may not ask it.
    fn cluster_dns(&self, client: &DnsClient) -> Option<IpAddr> {
        self.planner.cluster_dns.cluster_ip(Family::of(client.address)).filter(|_| !client.is_kept_to_cache)
    }

    /// The ways to the cluster DNS in the client's own family.
    fn ways(&self, client: &DnsClient) -> Vec<Way> {
        let family = Family::of(client.address);
        let Some(server) = self.cluster_dns(client) else { return Vec::new() };
        let endpoints = self.planner.cluster_dns.servers(family, client.protocol);
        if endpoints.iter().any(|&endpoint| self.is_refused_here(client, endpoint)) {
            return Vec::new();
        }
        let as_node = Way::AsNode(server);
        let Some(&tag) = self.tags.get(&client.address) else { return vec![as_node] };
        let as_pod = Way::AsPod(server, tag);
        // A pod takes no packet that has its own address as the source.
        let is_other_pod = |it: &SocketAddr| it.ip() != client.address && self.planner.owner(it.ip()).is_some();
        let pods = endpoints.iter().filter(|it| is_other_pod(it)).count();
        if pods == 0 && !endpoints.is_empty() {
            // Servers outside the pod network may have no route to a pod.
            vec![as_node]
        } else if self.has_pod_network && pods == endpoints.len() {
            vec![as_pod]
        } else {
            // Some networks take a pod's address only from that pod's own NIC.
            vec![as_pod, as_node]
        }
    }

    /// No gate sees what the node sends to its own pods, so we judge the ingress of a local endpoint ourselves.
    fn is_refused_here(&self, client: &DnsClient, server: SocketAddr) -> bool {
        let connection = Connection { client: client.address, server, protocol: client.protocol };
        let judge = || self.planner.judge(Gate::from(Direction::Ingress), connection, Instant::now());
        self.planner.is_local(server.ip()) && judge().is_some_and(|decision| !decision.allowed)
    }
}
