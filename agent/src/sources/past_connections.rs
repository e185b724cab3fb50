//! Deletes the conntrack entries of a pod's addresses, so that the next pod there inherits none.
//!
//! The kernel can find them only by walking its whole table. So each walk also notes which addresses nearby have no
//! entries. Conntrack keeps no entry for a packet that is dropped, so such an address stays clean for as long as
//! nothing is routed to it and nobody can forge it. A new pod that gets one needs no walk.

use std::collections::{BTreeSet, HashSet};
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use ipnet::IpNet;
use nodeweir_kernel::Announcer;
use nodeweir_kernel::conntrack::Conntrack;
use nodeweir_link::{Backlog, Change, Netlink};
use nodeweir_model::{Concern, POD_LINK_PREFIX};

use crate::runtime::threads::lock;

/// A walk surveys blocks of 256 addresses, and at most about this many.
const BLOCK_BITS: u8 = 8;
const MOST_BLOCKS: usize = 32;

/// Callers take turns, so pods that start together share one walk.
#[derive(Clone)]
pub struct PastConnections(Arc<Mutex<State>>);

struct State {
    announcer: Announcer,
    netlink: Netlink,
    backlog: Backlog,
    are_sources_checked: bool,
    /// Around the addresses that pods have had lately.
    blocks: BTreeSet<IpNet>,
    /// The addresses in the blocks that may have entries. `None` if any may.
    used: Option<HashSet<IpAddr>>,
}

impl PastConnections {
    pub fn open(announcer: Announcer) -> Result<Self> {
        let state = State {
            announcer,
            netlink: Netlink::open()?,
            backlog: Backlog::of_routing()?,
            are_sources_checked: false,
            blocks: BTreeSet::new(),
            used: None,
        };
        Ok(Self(Arc::new(Mutex::new(state))))
    }

    /// Call if forged sources are dropped even while the tables are missing. Otherwise every new pod needs a walk.
    pub fn rely_on_source_check(&self) {
        lock(&self.0).are_sources_checked = true;
    }

    /// For pods that have gone.
    pub fn forget(&self, addresses: &BTreeSet<IpAddr>) -> Result<()> {
        lock(&self.0).walk(addresses)
    }

    /// For `work` that writes entries, and so could bring back those that a walk has just deleted.
    pub fn while_writing<T>(&self, work: impl FnOnce(&Announcer) -> T) -> T {
        let mut state = lock(&self.0);
        state.used = None;
        work(&state.announcer)
    }

    /// For a pod whose link is still down.
    pub fn clear_for_new_pod(&self, addresses: &BTreeSet<IpAddr>) -> Result<()> {
        let mut state = lock(&self.0);
        if !state.are_clean(addresses) {
            return state.walk(addresses);
        }
        // Another program may have deleted their entries.
        state.announcer.announce(&Vec::from_iter(addresses.iter().copied().map(Concern::Address)));
        Ok(())
    }
}

impl State {
    fn walk(&mut self, addresses: &BTreeSet<IpAddr>) -> Result<()> {
        self.used = None;
        self.backlog.take();
        if self.blocks.len() > MOST_BLOCKS {
            self.blocks.clear();
        }
        self.blocks.extend(addresses.iter().map(|&ip| block_of(ip)));
        let mut used = HashSet::new();
        Conntrack::open()?.forget_and_survey(addresses, &self.announcer, |ip| {
            if self.blocks.contains(&block_of(ip)) {
                used.insert(ip);
            }
        })?;
        self.used = (!self.netlink.has_foreign_rules()?).then_some(used);
        Ok(())
    }

    /// An address that has no route now, and whose routes have not changed since the walk, has had none since.
    fn are_clean(&mut self, addresses: &BTreeSet<IpAddr>) -> bool {
        let are_unrouted = addresses.iter().all(|&ip| matches!(self.netlink.route_to(ip, None), Ok(None)));
        for change in self.backlog.take() {
            self.note(change);
        }
        let Some(used) = &self.used else { return false };
        let is_unused = |&ip: &IpAddr| self.blocks.contains(&block_of(ip)) && !used.contains(&ip);
        self.are_sources_checked && are_unrouted && addresses.iter().all(is_unused)
    }

    /// IPv4 routes go without an event of their own when their link goes down or loses an address.
    fn note(&mut self, change: Change) {
        let Some(used) = &mut self.used else { return };
        let is_surveyed = |ip: &IpAddr| self.blocks.contains(&block_of(*ip));
        let keeps_survey = match change {
            Change::Route(route) if route.destination.prefix_len() == route.destination.max_prefix_len() => {
                used.extend(Some(route.destination.addr()).filter(is_surveyed));
                true
            }
            Change::Route(route) => {
                !self.blocks.iter().any(|block| block.contains(&route.destination) || route.destination.contains(block))
            }
            Change::Link(link) => {
                used.extend(nodeweir_cni::aliased_addresses(&link).into_iter().filter(is_surveyed));
                link.name.starts_with(POD_LINK_PREFIX)
            }
            Change::Address(address) if address.net.addr().is_ipv6() => true,
            // A link that has gone has an event of its own.
            Change::Address(address) => {
                let link = self.netlink.link_at(address.link);
                link.is_ok_and(|link| link.is_none_or(|link| link.name.starts_with(POD_LINK_PREFIX)))
            }
            Change::Unknown => false,
        };
        if !keeps_survey {
            self.used = None;
        }
    }
}

fn block_of(ip: IpAddr) -> IpNet {
    IpNet::new_assert(ip, IpNet::from(ip).max_prefix_len() - BLOCK_BITS).trunc()
}

#[test]
fn a_walk_is_skipped_only_for_an_address_that_nothing_can_have_reached() {
    use nodeweir_lab::{Lab, Subnet};

    let lab = Lab::enter();
    let host = lab.host("a", Subnet::Near);
    host.sh("nft 'table inet tracked { chain out { type filter hook output priority 0; ct state new accept; }; }'");
    host.ip("route add unreachable 10.244.1.0/24\nroute add unreachable fd00:244::/64");
    let past = host.enter(|| PastConnections::open(Announcer::default())).unwrap();
    let only = |ip: &str| BTreeSet::from([ip.parse::<IpAddr>().unwrap()]);
    let survey = || host.enter(|| past.forget(&(&only("10.244.1.2") | &only("fd00:244::2")))).unwrap();
    let is_clean = |ip| lock(&past.0).are_clean(&only(ip));
    let entries = |ip| host.sh("conntrack -L -f ipv4; conntrack -L -f ipv6").matches(&format!("dst={ip} ")).count();
    let send = |ip: &str| {
        let ip: IpAddr = ip.parse().unwrap();
        host.udp(nodeweir_model::Family::of(ip)).send_to(b"x", (ip, 9))
    };

    survey();
    assert!(!is_clean("10.244.1.3"), "sources are not checked");
    past.rely_on_source_check();
    host.ip("route add 10.244.2.0/24 dev eth0");
    send("10.244.1.3").unwrap_err();
    assert!(["10.244.1.2", "10.244.1.3", "fd00:244::3"].into_iter().all(is_clean));
    assert!(!is_clean("fd00:244::103"), "it lies outside the survey");

    let link = |name| {
        format!("link add {name} up type veth peer name peer\nlink set peer up\nroute add 10.244.1.3 dev {name}")
    };
    let burst = String::from_iter((1..2000).map(|step| format!("route add fd00:9::{step} dev eth0\n")));
    let (v4, v6) = ("10.244.1.3", "fd00:244::3");
    for (ip, open, close) in [
        (v4, "route add 10.244.1.3 dev eth0".into(), "route delete 10.244.1.3".into()),
        (v6, "route add fd00:244::3 dev eth0".into(), "route delete fd00:244::3".into()),
        (v4, "route add 10.244.1.0/28 dev eth0".into(), "route delete 10.244.1.0/28".into()),
        (v6, "route delete fd00:244::/64".into(), "route add unreachable fd00:244::/64".into()),
        (v4, "route add default dev eth0 table 7\nrule add priority 7 table 7".into(), "rule delete priority 7".into()),
        (v4, link("foreign"), "link delete foreign".into()),
        (v4, link("nwp1") + "\nlink set nwp1 alias \"nodeweir 10.244.1.3\"", "link delete nwp1".into()),
        (v4, "route add 10.244.1.3 dev eth0".into(), burst + "route delete 10.244.1.3"),
        (v4, link("bare") + "\naddress add 10.9.0.1/32 dev bare", "address delete 10.9.0.1/32 dev bare".into()),
        (v4, "route add 10.244.1.3 dev eth0".into(), String::from("route show")),
    ] {
        host.ip(&open);
        survey();
        send(ip).unwrap();
        host.ip(&close);
        assert_eq!(entries(ip), 1, "{open}");
        host.enter(|| past.clear_for_new_pod(&only(ip))).unwrap();
        assert_eq!(entries(ip), 0, "{open}");
    }

    // An entry from before the walk.
    send(v4).unwrap();
    host.ip("route delete 10.244.1.3");
    survey();
    assert_eq!([is_clean(v4), is_clean("10.244.1.4")], [false, true]);

    // A lookup without the mark does not show where such packets go.
    host.ip("rule add fwmark 1 table 7");
    survey();
    assert!(!is_clean("10.244.1.4"));
}
