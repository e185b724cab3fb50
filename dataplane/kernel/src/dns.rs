//! The table that takes marked DNS packets to the node's cache.

use std::net::{IpAddr, SocketAddr};

use nodeweir_link::packet_path::{before_conntrack, dnat};
use nodeweir_model::{Family, Protocol};

use crate::nft::Field::{Destination, Port, Source, SourcePort};
use crate::nft::{Chain, Hook, Rule, TableId, Verdict};
use crate::{Error, Nftables};

pub const TABLE: &str = "nodeweir-dns";

/// Without a cache nothing is marked, and the chains would only cost every packet time.
pub fn write_empty(nftables: &Nftables, family: Family) -> Result<(), Error> {
    nftables.replace(TableId { family, name: TABLE }, &[], &[], |_| ()).map(drop)
}

pub fn write(nftables: &Nftables, cache: IpAddr, mark: u32, zone: u16) -> Result<(), Error> {
    let family = Family::of(cache);
    let dns = |port| [Protocol::Udp, Protocol::Tcp].map(|it| Rule::new(family).protocol(it).ports(port, 53..=53));
    let marked = || dns(Port).map(|rule| rule.marked(mark));
    // Assigning a zone first overrides node-local-dns's later NOTRACK rules, which would break the translation.
    let tracked = |address, port| dns(port).map(|rule| rule.in_range(address, cache.into()).set_zone(0));
    // Marked queries get their own conntrack zone. One socket can then have an entry for the cache and another for the
    // cluster DNS, and switch between them.
    let zoned = marked().map(|rule| rule.set_original_zone(zone));
    // Nearly every packet leaves these chains at their first rule.
    let not_a_query = || Rule::new(family).other_port_than(Port, 53);
    let prerouting = [not_a_query().then(Verdict::Accept)].into_iter().chain(zoned).chain(tracked(Destination, Port));
    let not_dns = not_a_query().other_port_than(SourcePort, 53).then(Verdict::Accept);
    let output = [not_dns].into_iter().chain(tracked(Source, SourcePort)).chain(tracked(Destination, Port));
    let chains = [
        Chain::filter("track-prerouting", Hook::Prerouting, before_conntrack::DNS_TRACKING, prerouting),
        Chain::filter("track-output", Hook::Output, before_conntrack::DNS_TRACKING, output),
        Chain::nat(
            "prerouting",
            Hook::Prerouting,
            dnat::DNS_CACHE,
            marked().map(|rule| rule.translate_to(SocketAddr::new(cache, 53))),
        ),
    ];
    nftables.replace(TableId { family, name: TABLE }, &[], &chains, |_| ()).map(drop)
}
