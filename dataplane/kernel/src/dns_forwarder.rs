//! The table that takes some pods' DNS queries to the agent's forwarder, for as long as that works.
//!
//! A query goes there only if the forwarder's socket exists and a heartbeat has come lately. Otherwise it goes its
//! usual way, so pods still get answers while the agent is dead or hung.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use nodeweir_link::packet_path::{self, before_conntrack, dnat};
use nodeweir_model::{Family, Protocol};

use crate::conntrack::Conntrack;
use crate::nft::Field::{self, Destination, Port, Source};
use crate::nft::{Batch, Chain, Holds, Hook, Rule, Set, TableId, Value, Verdict};
use crate::{Error, Nftables};

pub const TABLE: &str = "nodeweir-dns-forwarder";
pub const HEARTBEAT_PERIOD: Duration = Duration::from_millis(500);
const HEARTBEAT_SECONDS: u32 = 2;

const CLIENTS: Set = Set::new("clients", &[Source, Field::Protocol], Holds::Keys);
/// Holds port 53 while the heartbeats come.
const ALIVE: Set = Set::new("alive", &[Port], Holds::Records);

pub type Clients = BTreeSet<(IpAddr, Protocol)>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    pub cluster_dns: IpAddr,
    /// The node's DNS cache, and the packet mark that sends a query to it.
    pub cache: Option<(IpAddr, u32)>,
    pub zone: u16,
}

/// Where the node sends a datagram to show that the forwarder works. The table drops it.
pub fn heartbeat(family: Family) -> SocketAddr {
    SocketAddr::new(packet_path::forwarder(family).ip(), 53)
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
        let family = Family::of(settings.cluster_dns);
        let table = TableId { family, name: TABLE };
        let fill = |batch: &mut Batch| batch.change_keys(&CLIENTS, &Clients::new(), clients, key);
        nftables.replace(table, &[CLIENTS, ALIVE], &chains(settings), fill)?;
        // These flows began while the table was gone.
        Conntrack::open()?.delete_udp(family, Some(53), settings.zone, |flow| {
            flow.addressed_to.ip() == settings.cluster_dns && flow.delivered_to != packet_path::forwarder(family)
        })?;
        Ok(Self { nftables, table, settings, clients: clients.clone() })
    }

    pub fn update(&mut self, clients: &Clients) -> Result<(), Error> {
        let mut batch = Batch::new(self.table);
        batch.change_keys(&CLIENTS, &std::mem::replace(&mut self.clients, clients.clone()), clients, key);
        self.nftables.commit(batch)
    }

    /// Tries the one expression that no other table needs, and changes nothing.
    pub fn is_supported(nftables: &Nftables, family: Family) -> Result<(), Error> {
        let rule = Rule::new(family).protocol(Protocol::Udp).finds_socket(packet_path::forwarder(family));
        nftables.try_chains(family, &[Chain::filter("steer", Hook::Prerouting, 0, [rule])])
    }
}

fn key(&(ip, protocol): &(IpAddr, Protocol)) -> Value {
    Value::from(ip).protocol(protocol)
}

fn chains(Settings { cluster_dns, cache, zone }: Settings) -> [Chain; 3] {
    let family = Family::of(cluster_dns);
    let forwarder = packet_path::forwarder(family);
    let to = |protocol, ip: IpAddr| {
        Rule::new(family).protocol(protocol).ports(Port, 53..=53).within(Destination, ip.into(), true)
    };
    let of_client = |protocol| to(protocol, cluster_dns).member(&CLIENTS, CLIENTS.key, true);
    let steerable = |protocol| of_client(protocol).member(&ALIVE, ALIVE.key, true).finds_socket(forwarder);

    let mut steer = vec![
        // Nearly every packet leaves this chain at its first rule.
        Rule::new(family).other_port_than(Port, 53).then(Verdict::Accept),
        to(Protocol::Udp, forwarder.ip())
            .arrives_on("lo", true)
            .record(&ALIVE, ALIVE.key, HEARTBEAT_SECONDS)
            .then(Verdict::Drop),
        // With a zone of its own, one UDP socket can switch between the forwarder and the usual way.
        steerable(Protocol::Udp).set_zone(zone, true),
    ];
    // The cache's program marks only a SYN, unless the cache has the connection. That would split it over two zones.
    steer.extend(cache.map(|(_, mark)| of_client(Protocol::Tcp).set_mark(mark, false)));
    let translate = [to(Protocol::Udp, cluster_dns).in_zone(zone), steerable(Protocol::Tcp)];
    // Otherwise a pod with a hostPort of 53 would get the forwarder's queries to the cache, and could answer them.
    let own = cache.iter().flat_map(|&(cache, _)| [Protocol::Udp, Protocol::Tcp].map(|protocol| to(protocol, cache)));
    let own = own.chain([to(Protocol::Udp, forwarder.ip())]).map(Rule::keep_destination);
    [
        Chain::filter("steer", Hook::Prerouting, before_conntrack::DNS_FORWARDER, steer),
        Chain::nat("prerouting", Hook::Prerouting, dnat::DNS_FORWARDER, translate.map(|it| it.translate_to(forwarder))),
        Chain::nat("output", Hook::Output, dnat::DNS_FORWARDER, own),
    ]
}
