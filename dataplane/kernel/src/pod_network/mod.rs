//! The pod network's table of one family. It drops forged sources, keeps the tunnel to Nodes, and masquerades.
//! On a node that encrypts, it also keeps packets from going round WireGuard.

mod causes;
mod encryption;
mod other_chains;
mod ranges;
mod underlays;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use nodeweir_ebpf_common::backstop::{held, stamp};
use nodeweir_link::packet_path::{before_conntrack, dnat, filter, log_group, snat};
use nodeweir_model::drops::Cause;
use nodeweir_model::pod_network::{MasqueradePorts, Role, TableChange, TableInputs, tunnel};
use nodeweir_model::{Family, POD_LINK_PREFIX, Protocol, egress};

use self::encryption::EncryptionRules;
pub use self::other_chains::{ChainName, chain_names};
use self::ranges::{NODES, RangeSets, address_sets, keys};
use crate::drops::Drops;
use crate::nft::Field::{Destination, Port, Source};
use crate::nft::{Batch, Chain, Data, Element, Holds, Hook, Ranges, Rule, Set, TableId, Verdict};
use crate::{Error, Nftables};

pub const TABLE: &str = "nodeweir-masquerade";
pub const STANDBY: &str = "nodeweir-masquerade-standby";
pub const DROPS: Drops = Drops {
    table: TABLE,
    group: log_group::POD_NETWORK,
    causes: &[
        Cause::FORGED_SOURCE,
        causes::FORGED_TUNNEL,
        Cause::INVALID_PACKET,
        causes::UNENCRYPTED,
        causes::CONNTRACK_SHARE,
    ],
};
/// The chain that counts and drops the invalid packets that masquerading cannot translate.
const UNTRANSLATABLE: &str = "untranslatable";
/// The chain that drops the new connections of pods that have used up their share of the conntrack table.
const OVER_SHARE: &str = "over-share";
/// Matches the pods' links and the tunnels in one comparison. It does no harm that other links may match too.
const OUR_LINKS: &str = "n*";
const _: () = assert!(POD_LINK_PREFIX.as_bytes()[0] == b'n' && tunnel::LINKS.as_bytes()[0] == b'n');

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Forgery {
    /// A source address that does not belong on the link that it came from.
    Source,
    /// A tunnel packet that no Node has sent.
    Tunnel,
}

impl Forgery {
    pub const ALL: [Self; 2] = [Self::Source, Self::Tunnel];

    pub fn name(self) -> &'static str {
        match self {
            Self::Source => "source",
            Self::Tunnel => "tunnel",
        }
    }

    fn chain(self) -> String {
        format!("forged-{}", self.name())
    }
}

/// After an error the table is in an unknown state: drop this value and load again.
pub struct PodNetworkTable {
    nftables: Nftables,
    table: TableId,
    inputs: TableInputs,
    ranges: RangeSets,
}

impl PodNetworkTable {
    pub fn load(nftables: Nftables, family: Family, inputs: TableInputs) -> Result<Self, Error> {
        let table = TableId { family, name: TABLE };
        let ranges = RangeSets::of(&inputs);
        nftables.install(table, STANDBY, &hooks(family, &inputs, &ranges), |batch| {
            for set in ranges.iter() {
                set.add_to(batch);
            }
            for (set, addresses) in address_sets(&inputs) {
                batch.add_set(&set);
                batch.add_elements(&set, keys(addresses));
            }
            for set in DROPS.sets().chain([Role::Client, Role::Server].map(over_share)) {
                batch.add_set(&set);
            }
            batch.add_chains(&DROPS.chains(&nftables, family));
            batch.add_chains(&[
                Chain::release(family),
                Drops::chain(family, OVER_SHARE, causes::CONNTRACK_SHARE),
                Drops::chain(family, Forgery::Source.chain(), Cause::FORGED_SOURCE),
                Drops::chain(family, Forgery::Tunnel.chain(), causes::FORGED_TUNNEL),
                Drops::chain(family, UNTRANSLATABLE, Cause::INVALID_PACKET),
                Drops::chain(family, encryption::UNENCRYPTED, causes::UNENCRYPTED),
            ]);
        })?;
        Ok(Self { nftables, table, inputs, ranges })
    }

    /// Packets dropped since the table was last loaded.
    pub fn drops(nftables: &Nftables, family: Family, forgery: Forgery) -> Result<u64, Error> {
        nftables.counted(TableId { family, name: TABLE }, &forgery.chain())
    }

    /// Invalid packets dropped since the table was last loaded.
    pub fn invalid_drops(nftables: &Nftables, family: Family) -> Result<u64, Error> {
        nftables.counted(TableId { family, name: TABLE }, UNTRANSLATABLE)
    }

    /// Drops the new connections of these pods for some time, and no longer those of any other.
    pub fn refuse(&self, pods: &BTreeSet<(Role, IpAddr)>, time: Duration) -> Result<(), Error> {
        let element =
            |&(_, ip): &(Role, IpAddr)| Element { key: ip.into(), data: Data::Timeout { after: time, note: None } };
        let mut batch = Batch::new(self.table);
        // Only NAT chains read these sets.
        batch.harmless(|batch| {
            for role in [Role::Client, Role::Server] {
                batch.flush_set(over_share(role).name);
                let own = pods.iter().filter(|&&(its, ip)| its == role && self.table.family.has(ip));
                batch.add_elements(&over_share(role), own.map(element));
            }
        });
        self.nftables.commit(batch)
    }

    pub fn update(&mut self, inputs: TableInputs) -> Result<(), Error> {
        if inputs == self.inputs {
            return Ok(());
        }
        let family = self.table.family;
        let ranges = RangeSets::of(&inputs);
        let new_hooks = hooks(family, &inputs, &ranges);
        let old_hooks = hooks(family, &self.inputs, &self.ranges);
        // A node has only the chains that it needs, since each costs every packet some time.
        if old_hooks.iter().map(|chain| &chain.name).ne(new_hooks.iter().map(|chain| &chain.name)) {
            *self = Self::load(self.nftables.clone(), family, inputs)?;
            return Ok(());
        }
        let old = std::mem::replace(&mut self.inputs, inputs.clone());
        self.write(&TableChange { old, new: inputs }, ranges, &new_hooks)
    }

    /// As [`update`](Self::update), but it looks at only one Node's addresses.
    pub fn change(&mut self, change: &TableChange) -> Result<(), Error> {
        let was_direct = self.inputs.tunnelled.is_empty();
        self.inputs.apply(change);
        let ranges = RangeSets::of(&self.inputs);
        // Nothing else in the rules depends on other Nodes.
        let keeps_rules = was_direct == self.inputs.tunnelled.is_empty() && ranges == self.ranges;
        let hooks = if keeps_rules { Vec::new() } else { hooks(self.table.family, &self.inputs, &ranges) };
        self.write(change, ranges, &hooks)
    }

    /// New sets get a commit of their own, since an interval set takes effect slightly after its commit's rules.
    fn write(&mut self, change: &TableChange, ranges: RangeSets, hooks: &[Chain]) -> Result<(), Error> {
        let addresses = || address_sets(&change.old).into_iter().zip(address_sets(&change.new));
        let mut batch = Batch::new(self.table);
        for set in ranges.beyond(&self.ranges) {
            set.add_to(&mut batch);
        }
        for ((set, old), (_, new)) in addresses() {
            batch.add_elements(&set, keys(new.difference(old)));
        }
        self.nftables.commit(batch)?;

        let mut batch = Batch::new(self.table);
        for hook in hooks {
            batch.flush_chain(&hook.name);
        }
        batch.add_chains(hooks);
        for set in self.ranges.beyond(&ranges) {
            batch.delete_set(&set.name);
        }
        for ((set, old), (_, new)) in addresses() {
            batch.delete_elements(&set, keys(old.difference(new)));
        }
        self.ranges = ranges;
        self.nftables.commit(batch)
    }
}

fn over_share(role: Role) -> Set<'static> {
    let name = match role {
        Role::Client => "clients-over-share",
        Role::Server => "servers-over-share",
    };
    Set::new(name, &[Source], Holds::Expiring)
}

fn hooks(family: Family, inputs: &TableInputs, ranges: &RangeSets) -> Vec<Chain> {
    let TableInputs { own_range, tunnel_port, masquerade_ports, .. } = inputs;
    let sealed = inputs.encrypted.as_ref().zip(ranges.sealed.as_ref());
    let encryption = &sealed.map(|(encrypted, ranges)| EncryptionRules::new(family, encrypted, ranges));
    let rule = || Rule::new(family);
    let to_port = |port| rule().protocol(Protocol::Udp).ports(Port, port..=port);
    let to_tunnel_port = || to_port(*tunnel_port);
    // Check forwarded packets too, since masquerading would give them this Node's address. Drop DNATed packets as well,
    // since another Node may have masqueraded them.
    let forged_tunnels = [
        to_tunnel_port().vxlan(tunnel::NETWORK_ID).not_in_set(&NODES, &[Source]),
        to_tunnel_port().vxlan(tunnel::NETWORK_ID).translated(),
    ];
    let forged_tunnels = forged_tunnels.map(|rule| rule.then(Verdict::Goto(Forgery::Tunnel.chain())));
    // Exempt tunnel traffic between Nodes from DNAT, or a Service or a hostPort on that port would capture it.
    let exemption = |port| to_port(port).in_set(&NODES, &[Source]).in_set(&NODES, &[Destination]).keep_destination();
    let mut between_nodes = Vec::new();
    if let Some(encrypted) = &inputs.encrypted {
        between_nodes.push(exemption(encrypted.port));
    }
    between_nodes.push(exemption(*tunnel_port));
    // Nearly every packet leaves the forward chain at its first rule.
    let ordinary = rule().other_port_than(Port, *tunnel_port).not_invalid().then(Verdict::Accept);
    let mut forward = [&[ordinary], &forged_tunnels[..]].concat();
    let mut masquerade = Vec::new();
    let mut chains = underlays::chains(family, inputs, ranges);
    if let Some(encryption) = encryption {
        chains.extend(encryption.chains(Forgery::Tunnel.chain()));
    }
    if let Some(own) = *own_range {
        let leaves_cluster = |rule: Rule| rule.in_range(Source, own).not_in_set(&ranges.exempt.set(), &[Destination]);
        // Replies come back through the tunnel only if the source is in this node's pod range.
        let enters_tunnel = |rule: Rule| rule.leaves_on(tunnel::LINKS).not_in_range(Source, own);
        if let Some(encryption) = encryption {
            chains.push(encryption.translations(leaves_cluster(rule()), inputs.own_address, own));
        }
        masquerade.extend(match masquerade_ports {
            MasqueradePorts::Random => vec![leaves_cluster(rule()).masquerade()],
            // A pod that could choose its port towards a Node could take the tunnel's, and get that Node's packets.
            MasqueradePorts::Keep => vec![
                leaves_cluster(rule()).in_set(&NODES, &[Destination]).masquerade(),
                leaves_cluster(rule()).masquerade_keeping_ports(),
            ],
        });
        masquerade.push(enters_tunnel(rule()).masquerade());
        // NAT skips an invalid packet, which would then leave with its own source.
        let leaks = [leaves_cluster(rule().invalid()), enters_tunnel(rule().invalid())];
        forward.extend(leaks.map(|rule| rule.then(Verdict::Goto(UNTRANSLATABLE.into()))));
    }
    // The backstop's rules share a chain with the checks, so that no packet meets one without the other.
    let mut sources = vec![rule().release(held::FOR_SOURCE_CHECK)];
    if let Some(encryption) = encryption {
        sources.extend(encryption.source_checks());
    }
    sources.extend(source_checks(family, inputs, &ranges.own_and_tunnelled));
    let stamp = to_tunnel_port().vxlan(tunnel::NETWORK_ID).replace_priority(stamp::TUNNEL);
    // NAT chains see only the packets that would make an entry.
    let is_over = |role, end| rule().in_set(&over_share(role), &[end]);
    let refuse = |rule: Rule| rule.then(Verdict::Goto(OVER_SHARE.into()));
    let from_outside =
        is_over(Role::Server, Destination).forwarded().does_not_arrive_on(&format!("{POD_LINK_PREFIX}*"));
    let arriving = [refuse(is_over(Role::Client, Source))].into_iter().chain(between_nodes.clone());
    chains.extend([
        Chain::filter("sources", Hook::Prerouting, before_conntrack::SOURCE_CHECK, sources),
        Chain::filter("tunnel-input", Hook::Input, filter::TUNNEL_CHECK, forged_tunnels.into_iter().chain([stamp])),
        Chain::filter("tunnel-forward", Hook::Forward, filter::TUNNEL_CHECK, forward),
        Chain::nat("tunnel-prerouting", Hook::Prerouting, dnat::TUNNEL, arriving),
        Chain::nat("tunnel-output", Hook::Output, dnat::TUNNEL, between_nodes),
        Chain::nat("share-postrouting", Hook::Postrouting, snat::CONNTRACK_SHARE, [refuse(from_outside)]),
        Chain::nat("postrouting", Hook::Postrouting, snat::POD_NETWORK, masquerade),
    ]);
    chains
}

/// Strict reverse-path filtering for pod links, the tunnel and their ranges, whatever the node's `rp_filter`.
fn source_checks(family: Family, inputs: &TableInputs, own_and_tunnelled: &Ranges) -> Vec<Rule> {
    let TableInputs { own_range, tunnelled, excluded, .. } = inputs;
    let rule = || Rule::new(family);
    let check = |rule: Rule| rule.has_forged_source().then(Verdict::Goto(Forgery::Source.chain()));
    let pods = || rule().arrives_on(&format!("{POD_LINK_PREFIX}*"));
    let of_pod_ranges = rule().in_set(&own_and_tunnelled.set(), &[Source]);

    // A prefix is much cheaper to match than a set.
    let on_uplink = rule().does_not_arrive_on(OUR_LINKS);
    let of_other_ranges = match own_range {
        Some(own) if tunnelled.is_empty() => on_uplink.not_in_range(Source, *own),
        _ => on_uplink.not_in_set(&own_and_tunnelled.set(), &[Source]),
    };
    let mut rules = vec![
        // These three only save time: they let out nearly all packets, and none whose source is forged.
        rule()
            .has_priority(stamp::OWN_SOURCE)
            .arrives_on(&format!("{POD_LINK_PREFIX}*"))
            .replace_priority(0)
            .then(Verdict::Accept),
        of_other_ranges.then(Verdict::Accept),
        rule().arrives_on(OUR_LINKS).passes_reverse_path().then(Verdict::Accept),
        check(pods()),
        pods().then(Verdict::Accept),
        // The egress addresses' table checks what comes through their tunnel.
        rule().arrives_on(egress::tunnel::LINK).then(Verdict::Accept),
        check(of_pod_ranges),
    ];
    // An excluded Node replies through the tunnel, with its Node address as the source.
    rules.extend(excluded.iter().map(|&range| rule().in_range(Source, range).then(Verdict::Accept)));
    // So does any Node, on the connections that are older than the tunnel.
    if inputs.has_node_routes {
        rules.push(rule().arrives_on(tunnel::LINKS).in_set(&NODES, &[Source]).then(Verdict::Accept));
    }
    rules.push(check(rule().arrives_on(tunnel::LINKS).not_in_set(&own_and_tunnelled.set(), &[Source])));
    rules
}
