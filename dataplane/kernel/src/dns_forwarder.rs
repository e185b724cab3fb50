//! The table that takes some pods' DNS queries to the agent's forwarder, for as long as that works.
//!
//! A query goes there only if the forwarder's socket exists and a heartbeat has come lately. Otherwise it goes its
//! usual way, so pods still get answers while the agent is dead or hung.
//!
//! The table also limits how fast each pod's queries arrive, and gives the forwarder's own the address of their pod.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use nodeweir_link::packet_path::{self, before_conntrack, dnat, filter, snat};
use nodeweir_model::{Family, Protocol};

use crate::conntrack::{Conntrack, Entry};
use crate::nft::Field::{self, Addressed, Destination, Port, Source};
use crate::nft::{Batch, Chain, Holds, Hook, Rule, Set, TableId, Value, Verdict};
use crate::{Announcer, Error, Nftables};

pub const TABLE: &str = "nodeweir-dns-forwarder";
pub const HEARTBEAT_PERIOD: Duration = Duration::from_millis(500);
const HEARTBEAT_SECONDS: u32 = 2;

const CLIENTS: Set = Set::new("clients", &[Source, Destination, Field::Protocol], Holds::Keys);
/// Holds port 53 while the heartbeats come.
const ALIVE: Set = Set::new("alive", &[Port], Holds::Records);
/// The meters of each client.
const DATAGRAMS: Set = Set::new("datagrams", &[Source], Holds::Records);
const LONG_DATAGRAMS: Set = Set::new("long-datagrams", &[Source], Holds::Records);
const CONNECTIONS: Set = Set::new("connections", &[Source], Holds::Records);

/// The chains that have a rule for each tag.
const ZONES: &str = "zones";
const SOURCES: &str = "sources";

/// Queries that go to the forwarder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Steered {
    pub client: IpAddr,
    /// The address that the client asks.
    pub server: IpAddr,
    pub protocol: Protocol,
}

/// Tells the table for which pod one of the forwarder's sockets asks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tag(u16);

impl Tag {
    pub const COUNT: u16 = 0x4000;

    /// Numbers wrap round at [`COUNT`](Self::COUNT).
    pub fn new(number: u16) -> Self {
        Self(number % Self::COUNT)
    }

    /// For `SO_PRIORITY`. Only a privileged process can set so high a value. The low bits choose the ordinary queue.
    pub fn priority(self) -> u32 {
        u32::from(self.zone()) << 16 | 0x6e70
    }

    /// A conntrack entry outlasts its socket. In a shared zone, the port's next user would get the pod's address too.
    /// The zone also carries the tag past the Service table, which may overwrite a packet's priority.
    fn zone(self) -> u16 {
        Self::COUNT + self.0
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Clients {
    pub steered: BTreeSet<Steered>,
    pub tags: BTreeMap<IpAddr, Tag>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    pub family: Family,
    pub cluster_dns: Option<IpAddr>,
    /// The node's DNS cache, and the packet mark that sends a query to it.
    pub cache: Option<(IpAddr, u32)>,
    pub zone: u16,
}

impl Settings {
    /// The addresses for which the forwarder stands in.
    fn servers(self) -> impl Iterator<Item = IpAddr> {
        self.cluster_dns.into_iter().chain(self.cache.map(|(address, _)| address))
    }
}

/// Where the node sends a datagram to show that the forwarder works. The table drops it.
pub fn heartbeat(family: Family) -> SocketAddr {
    SocketAddr::new(packet_path::forwarder(family).ip(), 53)
}

/// Answers on a TCP connection that bypasses the forwarder open no addresses, so this deletes its conntrack entry. Its
/// next query then comes to the forwarder and draws a reset, and the client connects again.
pub fn end_unsteered_connections(
    family: Family,
    queries: &BTreeSet<Steered>,
    announcer: &Announcer,
) -> Result<(), Error> {
    if queries.iter().all(|it| it.protocol != Protocol::Tcp) {
        return Ok(());
    }
    let is_unsteered = |entry: Entry| {
        let query = Steered { client: entry.client, server: entry.addressed_to.ip(), protocol: Protocol::Tcp };
        entry.protocol == Protocol::Tcp.number()
            && entry.addressed_to.port() == 53
            && entry.server != packet_path::forwarder(family)
            && queries.contains(&query)
    };
    Conntrack::open()?.delete_where(family, announcer, is_unsteered).map(drop)
}

/// After an error the table is in an unknown state: drop this value and load again.
pub struct ForwarderTable {
    nftables: Nftables,
    table: TableId,
    pub settings: Settings,
    pub clients: Clients,
}

impl ForwarderTable {
    pub fn load(nftables: Nftables, settings: Settings, clients: &Clients) -> Result<Self, Error> {
        let family = settings.family;
        let table = TableId { family, name: TABLE };
        let sets = [CLIENTS, ALIVE, DATAGRAMS, LONG_DATAGRAMS, CONNECTIONS];
        let mut chains = Vec::from(tag_chains(family, &clients.tags));
        chains.extend(steering_chains(settings));
        chains.push(admission_chain(family));
        chains.extend(upstream_chains(settings));
        let fill = |batch: &mut Batch| batch.change_keys(&CLIENTS, &BTreeSet::new(), &clients.steered, key);
        nftables.replace(table, &sets, &chains, fill)?;
        // These flows began while the table was gone.
        Conntrack::open()?.delete_udp(family, Some(53), settings.zone, nftables.announcer(), |flow| {
            settings.servers().any(|server| server == flow.addressed_to.ip())
                && flow.delivered_to != packet_path::forwarder(family)
        })?;
        Ok(Self { nftables, table, settings, clients: clients.clone() })
    }

    pub fn update(&mut self, clients: &Clients) -> Result<(), Error> {
        let old = std::mem::replace(&mut self.clients, clients.clone());
        let mut batch = Batch::new(self.table);
        batch.change_keys(&CLIENTS, &old.steered, &clients.steered, key);
        if old.tags != clients.tags {
            // Only the node's own queries get here.
            batch.harmless(|batch| {
                batch.flush_chain(ZONES);
                batch.flush_chain(SOURCES);
                batch.add_chains(&tag_chains(self.table.family, &clients.tags));
            });
        }
        self.nftables.commit(batch)
    }

    /// Tries the one expression that no other table needs, and changes nothing.
    pub fn is_supported(nftables: &Nftables, family: Family) -> Result<(), Error> {
        let rule = Rule::new(family).protocol(Protocol::Udp).finds_socket(packet_path::forwarder(family));
        nftables.try_chains(family, &[Chain::filter("steer", Hook::Prerouting, 0, [rule])])
    }
}

fn key(steered: &Steered) -> Value {
    Value::from(steered.client).ip(steered.server).protocol(steered.protocol)
}

fn query(family: Family, protocol: Protocol) -> Rule {
    Rule::new(family).protocol(protocol).ports(Port, 53..=53)
}

fn query_to(server: IpAddr, protocol: Protocol) -> Rule {
    query(Family::of(server), protocol).in_range(Destination, server.into())
}

/// Nearly every packet leaves a filter chain at this rule.
fn pass_other_ports(family: Family, port: u16) -> Rule {
    Rule::new(family).other_port_than(Port, port).then(Verdict::Accept)
}

/// The chains that take the pods' queries to the forwarder.
fn steering_chains(settings: Settings) -> [Chain; 2] {
    let Settings { family, cache, zone, .. } = settings;
    let forwarder = packet_path::forwarder(family);
    let of_client = |protocol| query(family, protocol).in_set(&CLIENTS, CLIENTS.key);
    let steerable = |protocol| of_client(protocol).in_set(&ALIVE, ALIVE.key).finds_socket(forwarder);

    let mut steer = vec![
        pass_other_ports(family, 53),
        query_to(forwarder.ip(), Protocol::Udp)
            .arrives_on("lo")
            .record(&ALIVE, ALIVE.key, HEARTBEAT_SECONDS)
            .then(Verdict::Drop),
        // With a zone of its own, one UDP socket can switch between the forwarder and the usual way.
        steerable(Protocol::Udp).set_original_zone(zone),
    ];
    // The cache's program marks only a SYN, unless the cache has the connection. That would split it over two zones.
    if let Some((_, mark)) = cache {
        steer.push(of_client(Protocol::Tcp).clear_mark(mark));
    }
    let zoned = settings.servers().map(|server| query_to(server, Protocol::Udp).in_zone(zone));
    let translate = zoned.chain([steerable(Protocol::Tcp)]).map(|rule| rule.translate_to(forwarder));
    [
        Chain::filter("steer", Hook::Prerouting, before_conntrack::DNS_FORWARDER, steer),
        Chain::nat("prerouting", Hook::Prerouting, dnat::DNS_FORWARDER, translate),
    ]
}

/// All pods share the forwarder's receive buffer and its backlog. At these rates, no pod can fill either in the two
/// seconds for which a stalled forwarder still gets queries.
fn admission_chain(family: Family) -> Chain {
    let forwarder = packet_path::forwarder(family);
    let rule = || Rule::new(family);
    let refused = [
        // Only what we have steered may come in, so nobody else can flood the forwarder.
        rule().untracked(),
        rule().unconfirmed().not_in_set(&CLIENTS, &[Source, Addressed, Field::Protocol]),
        rule().datagram_longer_than(512).exceeds(&LONG_DATAGRAMS, 20, 20),
        rule().protocol(Protocol::Udp).exceeds(&DATAGRAMS, 5000, 1000),
        rule().protocol(Protocol::Tcp).unconfirmed().exceeds(&CONNECTIONS, 1000, 500),
    ];
    let mut rules = vec![
        pass_other_ports(family, forwarder.port()),
        rule().not_in_range(Destination, forwarder.ip().into()).then(Verdict::Accept),
    ];
    rules.extend(refused.map(|rule| rule.count().then(Verdict::Drop)));
    Chain::filter("admit", Hook::Input, filter::POLICY_AUDIT + 1, rules)
}

/// The chains for the forwarder's own queries.
fn upstream_chains(Settings { family, cluster_dns, cache, .. }: Settings) -> [Chain; 3] {
    let rule = || Rule::new(family);
    let mut track = vec![pass_other_ports(family, 53)];
    let mut postrouting = vec![rule().forwarded().then(Verdict::Accept)];
    if let Some(server) = cluster_dns {
        track.push(rule().in_range(Destination, server.into()).then(Verdict::Goto(ZONES.into())));
        postrouting.push(rule().in_range(Addressed, server.into()).then(Verdict::Goto(SOURCES.into())));
    }
    // Otherwise a pod with a hostPort of 53 would get the forwarder's queries to the cache, and could answer them.
    let mut untranslated = vec![query_to(packet_path::forwarder(family).ip(), Protocol::Udp)];
    if let Some((cache, _)) = cache {
        untranslated.extend([query_to(cache, Protocol::Udp), query_to(cache, Protocol::Tcp)]);
    }
    [
        Chain::filter("track-output", Hook::Output, before_conntrack::DNS_FORWARDER, track),
        Chain::nat("output", Hook::Output, dnat::DNS_FORWARDER, untranslated.into_iter().map(Rule::keep_destination)),
        Chain::nat("postrouting", Hook::Postrouting, snat::DNS_FORWARDER, postrouting),
    ]
}

/// The chains that give a tagged socket's packets the pod's address. Conntrack then brings the replies back to the node.
fn tag_chains(family: Family, tags: &BTreeMap<IpAddr, Tag>) -> [Chain; 2] {
    let zone = |tag: &Tag| Rule::new(family).has_priority(tag.priority()).set_original_zone(tag.zone());
    // A proxy may have marked the packet for masquerading, and a tunnel's outer packet would inherit that mark.
    let source =
        |(&pod, tag): (&IpAddr, &Tag)| Rule::new(family).in_zone(tag.zone()).replace_mark(0).translate_source_to(pod);
    [Chain::plain(ZONES, tags.values().map(zone)), Chain::plain(SOURCES, tags.iter().map(source))]
}
