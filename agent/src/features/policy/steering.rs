//! Runs the DNS forwarder once a pod has domain names in its rules, and takes such pods' queries there.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use nodeweir_kernel::dns_forwarder::{self, Clients, ForwarderTable, Settings, Steered, Tag};
use nodeweir_link::Netlink;
use nodeweir_link::packet_path::{self, FORWARDER_PORT};
use nodeweir_model::firewall::{Hook, JumpPosition, Opening, OpeningChain};
use nodeweir_model::policy::Planner;
use nodeweir_model::{Family, PerFamily, Protocol};

use super::forwarder::{ClientPlanner, Forwarder, Relay, ServedClient, tags};
use crate::options::ClusterDnsFlags;
use crate::runtime::firewall::ProbedOpening;
use crate::runtime::{Due, Firewall, ManagedTable, TableSpec};
use crate::sources::facts::DnsCache;

/// One worker repairs this and the policy table, so a longer delay here would put off the repair of that one too.
pub const TABLE: TableSpec =
    TableSpec { repair_delay: Duration::from_millis(2), ..TableSpec::named(dns_forwarder::TABLE) };
pub const OPENINGS: OpeningChain =
    OpeningChain { name: "NODEWEIR-DNS-FORWARDER", hook: Hook::Input, place: JumpPosition::Last };

pub struct Steering {
    pub table: ManagedTable<ForwarderTable>,
    flags: ClusterDnsFlags,
    cache: Option<DnsCache>,
    /// As in [`ClientPlanner`].
    pub has_pod_network: bool,
    relay: Arc<Relay>,
    firewall: Firewall,
    forwarders: PerFamily<Option<Forwarder>>,
    tags: BTreeMap<IpAddr, Tag>,
    has_address: PerFamily<bool>,
    /// Whether the kernel may have the table, perhaps since an earlier run.
    may_exist: PerFamily<bool>,
    /// `None` until the firewall has been told.
    is_open: Option<bool>,
}

impl Steering {
    pub fn new(
        flags: ClusterDnsFlags,
        cache: Option<DnsCache>,
        table: ManagedTable<ForwarderTable>,
        relay: Relay,
        firewall: Firewall,
    ) -> Self {
        Self {
            table,
            flags,
            cache,
            has_pod_network: false,
            relay: relay.into(),
            firewall,
            forwarders: PerFamily::default(),
            tags: BTreeMap::new(),
            has_address: PerFamily::default(),
            may_exist: PerFamily::from_fn(|_| true),
            is_open: None,
        }
    }

    /// Call when the forwarder's address has come or gone.
    pub fn check_address(&mut self, family: Family) -> Due {
        Due::soon_if(std::mem::take(&mut self.has_address[family]))
    }

    /// Whether the client's packets to this address go to the forwarder.
    pub fn takes(&self, client: IpAddr, protocol: Protocol, address: SocketAddr) -> bool {
        let query = Steered { client, server: address.ip(), protocol };
        let table = self.table.get(Family::of(client));
        address.port() == 53 && table.is_some_and(|table| table.clients.steered.contains(&query))
    }

    /// Returns the problems. Policy goes on despite them, and names then allow nothing.
    pub fn sync(&mut self, planner: &Planner) -> Vec<String> {
        // Most nodes never run a forwarder, and then nobody needs to know the clients.
        let is_idle = self.forwarders.iter().all(Option::is_none) && !planner.may_steer_dns();
        let mut clients = if is_idle { Vec::new() } else { Vec::from_iter(planner.dns_clients()) };
        let cluster_dns = PerFamily::from_fn(|it| planner.cluster_dns.cluster_ip(it));
        let is_needed = clients.iter().any(|it| it.is_steered);
        // Only the cluster DNS's endpoints show who may ask it, and without them only a cache could answer.
        clients
            .retain(|it| self.cache.is_some() || planner.cluster_dns.has_servers(Family::of(it.address), it.protocol));
        let steered: BTreeSet<IpAddr> = clients.iter().filter(|it| it.is_steered).map(|it| it.address).collect();
        self.tags = tags::assign(&self.tags, &steered);
        let served =
            ClientPlanner { planner, tags: &self.tags, has_pod_network: self.has_pod_network }.served(&clients);
        self.relay.set_clients(&served);
        if self.is_open.replace(is_needed) != Some(is_needed) {
            let openings = if is_needed { vec![opening(Protocol::Udp), opening(Protocol::Tcp)] } else { Vec::new() };
            self.firewall.open(OPENINGS, openings);
        }

        let mut problems = Vec::new();
        if is_needed && cluster_dns.iter().all(Option::is_none) {
            problems.push(format!(
                "Service {} has no ClusterIP; check --cluster-dns-service in the chart's extraArgs",
                self.flags.service
            ));
        }
        for family in packet_path::families() {
            let clients = self.clients(family, &served);
            let cache = self.cache.and_then(|cache| Some((cache.addresses[family]?, cache.mark)));
            let zone = packet_path::forwarder_zone(self.flags.zone);
            let outcome = if !clients.steered.is_empty() {
                self.steer(family, Settings { family, cluster_dns: cluster_dns[family], cache, zone }, &clients)
            } else if self.may_exist[family] {
                self.table.remove(family).map(|()| self.may_exist[family] = false).map_err(Into::into)
            } else {
                Ok(())
            };
            if let Err(error) = outcome {
                problems.push(format!("{error:#}"));
            }
        }
        problems.into_iter().map(|problem| format!("pods cannot learn addresses for domain names: {problem}")).collect()
    }

    /// What the family's table must hold.
    fn clients(&self, family: Family, served: &[ServedClient]) -> Clients {
        let mut clients = Clients::default();
        for ServedClient { rights, steered, .. } in
            served.iter().filter(|served_client| family.has(served_client.rights.address))
        {
            let client = rights.address;
            clients.steered.extend(steered.iter().map(|&server| Steered { client, server, protocol: rights.protocol }));
            if let Some(&tag) = self.tags.get(&client) {
                clients.tags.insert(client, tag);
            }
        }
        clients
    }

    fn steer(&mut self, family: Family, settings: Settings, clients: &Clients) -> Result<()> {
        if !self.has_address[family] {
            let mut netlink = Netlink::open()?;
            let address = packet_path::forwarder(family).ip();
            if !netlink.ips()?.contains(&address) {
                netlink.add_passive_address(address)?;
            }
            self.has_address[family] = true;
        }
        let forwarder = match &mut self.forwarders[family] {
            Some(running) => running,
            none => none.insert(Forwarder::start(family, settings.cache.map(|it| it.0), self.relay.clone())?),
        };
        if self.table.get(family).is_some_and(|table| table.settings != settings) {
            self.table.forget(family);
        }
        let is_new = self.table.get(family).is_none();
        let mut newcomers = clients.steered.clone();
        newcomers.retain(|it| self.table.get(family).is_none_or(|table| !table.clients.steered.contains(it)));
        self.may_exist[family] = true;
        self.table.write(
            family,
            |nftables| ForwarderTable::load(nftables, settings, clients),
            |it| it.update(clients),
        )?;
        if is_new {
            forwarder.send_heartbeat().context("cannot send the forwarder's heartbeat")?;
        }
        Ok(dns_forwarder::end_unsteered_connections(family, &newcomers, self.table.nftables.announcer())?)
    }
}

fn opening(protocol: Protocol) -> ProbedOpening {
    ProbedOpening::new(Opening::Port(protocol, FORWARDER_PORT), "queries to the DNS forwarder", move |node| {
        let forwarder = packet_path::forwarder(node.family).ip();
        Ok(node.has_pods.then(|| node.diverted_to_node(forwarder, protocol, FORWARDER_PORT)))
    })
}
