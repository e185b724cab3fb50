//! What only kube-proxy's IPVS mode leaves: a link with every Service's address, virtual servers, and ipsets.
//!
//! An open connection needs its virtual server, and needs its address to stay on the link. So they go one by one, as
//! their connections end. The link goes last, since it shows that work is left.

use std::collections::HashSet;

use nodeweir_link::{Netlink, packet_path};
use nodeweir_model::{Family, Protocol};

use super::{IPVS_GUARDS, remove_chains};
use crate::conntrack::Conntrack;
use crate::ipset::Ipsets;
use crate::ipvs::{Ipvs, VirtualServer};
use crate::{Error, Nftables};

pub const LINK: &str = "kube-ipvs0";

const NODE_PORT_SETS: [(Protocol, &str); 3] =
    [(Protocol::Tcp, "NODE-PORT-TCP"), (Protocol::Udp, "NODE-PORT-UDP"), (Protocol::Sctp, "NODE-PORT-SCTP-HASH")];
const OTHER_SETS: &str = "CLUSTER-IP EXTERNAL-IP EXTERNAL-IP-LOCAL HEALTH-CHECK-NODE-PORT IPVS-IPS LOAD-BALANCER \
    LOAD-BALANCER-FW LOAD-BALANCER-LOCAL LOAD-BALANCER-SOURCE-CIDR LOAD-BALANCER-SOURCE-IP LOOP-BACK \
    NODE-PORT-LOCAL-SCTP-HASH NODE-PORT-LOCAL-TCP NODE-PORT-LOCAL-UDP";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Connections {
    Drain,
    Cut,
}

pub fn is_present() -> Result<bool, Error> {
    Ok(Netlink::open()?.link(LINK)?.is_some())
}

/// Removes what no open connection needs, and returns the number of virtual servers that have to stay.
pub fn remove(nftables: &Nftables, connections: Connections) -> Result<usize, Error> {
    let mut netlink = Netlink::open()?;
    let mut ipsets = Ipsets::open()?;
    let Some(link) = netlink.link(LINK)? else { return Ok(0) };
    let (on_link, of_node): (Vec<_>, Vec<_>) = netlink.addresses()?.into_iter().partition(|it| it.link == link.index);
    let service_ips: HashSet<_> = on_link.iter().map(|address| address.net.addr()).collect();
    let node_ips: HashSet<_> = of_node.iter().map(|address| address.net.addr()).collect();
    let mut node_ports = HashSet::new();
    for (family, (protocol, set)) in Family::ALL.into_iter().flat_map(|it| NODE_PORT_SETS.map(|set| (it, set))) {
        node_ports.extend(ipsets.ports(&set_name(family, set))?.into_iter().map(|port| (family, protocol, port)));
    }
    let is_theirs = |VirtualServer { protocol, address, .. }: &VirtualServer| {
        let is_node_port = node_ports.contains(&(Family::of(address.ip()), *protocol, address.port()));
        service_ips.contains(&address.ip()) || is_node_port && node_ips.contains(&address.ip())
    };

    let mut staying = Vec::new();
    let mut ended_udp = HashSet::new();
    if let Some(mut ipvs) = Ipvs::open()? {
        for server in ipvs.virtual_servers()?.into_iter().filter(is_theirs) {
            // A UDP flow may never end, and loses nothing when its next datagram takes our rules.
            let is_udp = server.protocol == Protocol::Udp;
            if connections == Connections::Drain && !is_udp && ipvs.quiesce(&server)? > 0 {
                staying.push(server.address.ip());
            } else {
                ipvs.delete(&server)?;
                if is_udp {
                    ended_udp.insert(server.address);
                }
            }
        }
    }
    if !ended_udp.is_empty() {
        for family in packet_path::families() {
            // Until its entry is gone, a flow is not translated anew.
            Conntrack::open()?
                .delete_udp(family, None, 0, nftables.announcer(), |flow| ended_udp.contains(&flow.addressed_to))?;
        }
    }
    if !staying.is_empty() {
        let mut unused = on_link.into_iter().filter(|address| !staying.contains(&address.net.addr()));
        unused.try_for_each(|address| netlink.delete_address(address))?;
        return Ok(staying.len());
    }

    for family in packet_path::families() {
        remove_chains(nftables, family, &IPVS_GUARDS)?;
    }
    let sets = NODE_PORT_SETS.iter().map(|(_, set)| *set).chain(OTHER_SETS.split(' '));
    ipsets.destroy(sets.flat_map(|set| Family::ALL.map(|family| set_name(family, set))))?;
    netlink.delete_link(LINK)?;
    Ok(0)
}

fn set_name(family: Family, set: &str) -> String {
    const LONGEST: usize = 31;
    format!("KUBE-{}{set}", if family == Family::V6 { "6-" } else { "" }).chars().take(LONGEST).collect()
}
