//! The hostPort table of one family.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use nodeweir_link::packet_path::{before_conntrack, dnat, snat};
use nodeweir_model::{Family, Frontend, POD_LINK_PREFIX};

use crate::nft::Field::{Destination, Port, Protocol, Source};
use crate::nft::{self, Batch, Chain, Data, Element, Holds, Hook, Rule, Set, TableId, Value, Verdict};
use crate::{Error, Nftables};

pub const TABLE: &str = "nodeweir-host-ports";

const ADDRESSES: Set = Set::new("addresses", &[Destination, Protocol, Port], Holds::Endpoints);
const PORTS: Set = Set::new("ports", &[Protocol, Port], Holds::Endpoints);
const HAIRPINS: Set = Set::new("hairpins", &[Source, Destination], Holds::Keys);

pub type Mappings = BTreeMap<Frontend, SocketAddr>;

/// After an error the table is in an unknown state: drop this value and load again.
pub struct HostPortTable {
    nftables: Nftables,
    table: TableId,
    mappings: Mappings,
}

impl HostPortTable {
    pub fn load(nftables: Nftables, family: Family, mappings: Mappings) -> Result<Self, Error> {
        let table = TableId { family, name: TABLE };
        let fill = |batch: &mut Batch| write(batch, &Mappings::new(), &mappings);
        nftables.replace(table, &[ADDRESSES, PORTS, HAIRPINS], &chains(family), fill)?;
        Ok(Self { nftables, table, mappings })
    }

    /// The mappings that the kernel holds now, perhaps from an earlier run.
    pub fn installed(nftables: &Nftables, family: Family) -> Result<Mappings, Error> {
        let mut mappings = Mappings::new();
        for map in [ADDRESSES, PORTS] {
            nftables.elements(TableId { family, name: TABLE }, &map, |key, data| {
                if let Some(frontend) = nft::frontend(family, key)
                    && let Some(pod) = data.and_then(nft::endpoint)
                {
                    mappings.insert(frontend, pod);
                }
            })?;
        }
        Ok(mappings)
    }

    pub fn update(&mut self, mappings: Mappings) -> Result<(), Error> {
        let mut batch = Batch::new(self.table);
        // Only NAT chains read these sets.
        batch.harmless(|batch| write(batch, &self.mappings, &mappings));
        self.mappings = mappings;
        self.nftables.commit(batch)
    }
}

fn chains(family: Family) -> Vec<Chain> {
    let rule = || Rule::new(family);
    let loopback = family.loopback_range();
    let dispatch = || rule().local(Destination).then(Verdict::Goto("dispatch".into()));
    let skip_loopback = || rule().in_range(Destination, loopback).then(Verdict::Return);
    let hairpin = rule().translated().in_set(&HAIRPINS, HAIRPINS.key).masquerade();
    let mut output = vec![dispatch()];
    let mut postrouting = vec![hairpin];
    let mut chains = Vec::new();
    match family {
        // Links of pods with hostPorts have `route_localnet`, which must not open the node's loopback to them.
        Family::V4 => {
            let pods = format!("{POD_LINK_PREFIX}*");
            postrouting.push(rule().in_range(Source, loopback).leaves_on(&pods).masquerade());
            let forged = |address| rule().in_range(address, loopback).arrives_on(&pods).then(Verdict::Drop);
            chains.push(Chain::filter(
                "guard-loopback",
                Hook::Prerouting,
                before_conntrack::LOOPBACK_GUARD,
                [Source, Destination].map(forged),
            ));
        }
        // IPv6 cannot route a packet from ::1 to a pod.
        Family::V6 => output.insert(0, skip_loopback()),
    }
    chains.extend([
        Chain::nat("prerouting", Hook::Prerouting, dnat::HOST_PORTS, [skip_loopback(), dispatch()]),
        Chain::nat("output", Hook::Output, dnat::HOST_PORTS, output),
        Chain::nat("postrouting", Hook::Postrouting, snat::HOST_PORTS, postrouting),
        Chain::plain("dispatch", [ADDRESSES, PORTS].map(|set| rule().translate_by(&set, set.key))),
    ]);
    chains
}

fn write(batch: &mut Batch, old: &Mappings, new: &Mappings) {
    for set in [ADDRESSES, PORTS] {
        let has_address = set.key.contains(&Destination);
        let only_in = |these: &Mappings, those: &Mappings| -> Vec<Element> {
            let differing =
                these.iter().filter(|&(at, pod)| at.ip().is_some() == has_address && those.get(at) != Some(pod));
            differing.map(|(&at, &pod)| Element { key: at.into(), data: Data::Value(pod.into()) }).collect()
        };
        batch.delete_elements(&set, only_in(old, new));
        batch.add_elements(&set, only_in(new, old));
    }
    let [old, new] = [old, new].map(|mappings| mappings.values().map(SocketAddr::ip).collect::<BTreeSet<_>>());
    batch.change_keys(&HAIRPINS, &old, &new, |&ip| Value::from(ip).ip(ip));
}
