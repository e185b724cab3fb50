//! Decides which of a pod's queries the forwarder takes, and whom it may ask for that pod.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

use nodeweir_kernel::dns_forwarder::Tag;
use nodeweir_model::policy::{DnsClient, Planner};
use nodeweir_model::services::Name;
use nodeweir_model::{Family, PerFamily};

use super::connection::Way;

/// An address and a protocol that the forwarder serves.
#[derive(Clone)]
pub struct Guest {
    pub rights: DnsClient,
    /// The pod's lowest address. All guests of one pod have one share of the forwarder.
    pub pod: IpAddr,
    /// Its queries for these addresses go to the forwarder.
    pub steered: Vec<IpAddr>,
    /// Its ways to the cluster DNS, in their order. The node's cache comes before them.
    pub ways: Vec<Way>,
}

pub struct Reception<'a> {
    pub planner: &'a Planner,
    pub caches: PerFamily<Option<IpAddr>>,
    pub tags: &'a BTreeMap<IpAddr, Tag>,
}

impl Reception<'_> {
    pub fn guests(&self, clients: &[DnsClient]) -> Vec<Guest> {
        let mut by_pod: HashMap<&Name, Vec<&DnsClient>> = HashMap::new();
        for client in clients {
            if let Some(pod) = self.planner.owner(client.address) {
                by_pod.entry(pod).or_default().push(client);
            }
        }
        let guest = |client: &DnsClient| {
            let siblings = self.planner.owner(client.address).and_then(|pod| by_pod.get(pod));
            self.guest(client, siblings.map_or(&[], Vec::as_slice))
        };
        clients.iter().map(guest).collect()
    }

    /// `siblings` are all clients of the same pod.
    fn guest(&self, client: &DnsClient, siblings: &[&DnsClient]) -> Guest {
        let family = Family::of(client.address);
        let servers = [self.planner.cluster_dns.cluster_ip(family), self.caches[family]];
        let steered = servers.into_iter().flatten().filter(|_| client.is_steered).collect();
        let mut ways = self.ways(client);
        // The other family comes last, for a node that has no route to this family's ClusterIPs.
        for sibling in siblings.iter().filter(|it| it.protocol == client.protocol && !family.has(it.address)) {
            ways.extend(self.ways(sibling));
        }
        let pod = siblings.iter().map(|it| it.address).min().unwrap_or(client.address);
        Guest { rights: client.clone(), pod, steered, ways }
    }

    /// The ways to the cluster DNS in the client's own family.
    fn ways(&self, client: &DnsClient) -> Vec<Way> {
        let family = Family::of(client.address);
        let Some(server) = self.planner.cluster_dns.cluster_ip(family) else { return Vec::new() };
        let as_node = Way::AsNode(server);
        let Some(&tag) = self.tags.get(&client.address) else { return vec![as_node] };
        let as_pod = Way::AsPod(server, tag);
        // Some networks take a pod's address only from that pod's own NIC.
        vec![as_pod, as_node]
    }
}
