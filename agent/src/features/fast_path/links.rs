//! Keeps the table in place, and the programs on the pods' links, the tunnels and the uplinks.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use nodeweir_kernel::bpf::{Admission, Delivery, FlowCache, Hook, Hooks, Programs};
use nodeweir_kernel::fast_path as table;
use nodeweir_link::{Change, FilterQdisc, Link, Netlink, Qdiscs, packet_path, pod_network};
use nodeweir_model::POD_LINK_PREFIX;

use super::checks::{Availability, Coverage, Hindrance, Observed};
use super::tunnels::{TunnelFacts, is_tunnel};
use crate::runtime::known_links::{Extent, KnownLinks};
use crate::runtime::threads::lock;
use crate::runtime::{Due, Inputs, ManagedTable, Pace, Progress, Reconciler, Runtime, TableSpec, Worker};
use crate::sources::Sources;
use crate::sources::facts::LinksToPods;

pub const TABLE: TableSpec = TableSpec::named(table::TABLE);

/// A pod's start is a burst of events.
const DUE: Due = Due::Within(Duration::from_millis(50));

pub struct Links {
    cache: Arc<FlowCache>,
    hook: Hook,
    to_pods: LinksToPods,
    netlink: Netlink,
    links: KnownLinks,
    /// The links of the default routes. `None` when they must be read again.
    default_links: Option<BTreeSet<u32>>,
    /// The links other than pods' that should have the programs.
    candidates: BTreeSet<u32>,
    /// Why each link that should have the programs cannot.
    obstacles: BTreeMap<u32, Obstacle>,
    /// With the uplinks on which it marks packets.
    table: ManagedTable<BTreeSet<u32>>,
    observed: Observed,
    /// How each link has our programs.
    attached: HashMap<u32, Hooks>,
    tunnel_facts: TunnelFacts,
    /// The links that are known to have no programs. Any other may have an earlier agent's.
    bare: BTreeSet<u32>,
    /// Those that had our programs after the last sync. Before the first, any link may have an earlier agent's.
    uplinks: Option<BTreeSet<u32>>,
}

enum Obstacle {
    Bridge,
    Other(Hindrance),
}

pub fn start(
    cache: Arc<FlowCache>,
    hook: Hook,
    observed: Observed,
    runtime: &Runtime,
    sources: &Sources,
) -> Result<Worker<Links>> {
    let netlink = Netlink::open()?;
    let (worker, pending) = runtime.worker::<Links>("fast-path");
    let table = runtime.table(TABLE, &worker, |this: &mut Links| &mut this.table);
    let told = worker.clone();
    sources.on_link_change(move |change| {
        let change = change.clone();
        told.tell(move |this| this.note_change(&change));
    });
    sources.follow_fact(&sources.facts.links_to_pods, &worker, |this, to_pods, _| {
        this.to_pods = to_pods;
        Due::NOW
    });
    let links = Links {
        cache,
        hook,
        to_pods: LinksToPods::default(),
        netlink,
        links: KnownLinks::open(runtime.sync_period)?,
        default_links: None,
        candidates: BTreeSet::new(),
        obstacles: BTreeMap::new(),
        table,
        observed,
        attached: HashMap::new(),
        tunnel_facts: TunnelFacts::default(),
        bare: BTreeSet::new(),
        uplinks: None,
    };
    pending.start(links).map(|()| worker)
}

impl Links {
    /// Until the sync, cached packets pass by the qdisc and its filters.
    pub fn note_new_qdisc(&mut self, link: u32) -> Due {
        self.links.touch([link]);
        Due::NOW
    }

    /// Call when a qdisc or a filter has been deleted from this link, or from any if it is `None`.
    pub fn recheck_attachments(&mut self, link: Option<u32>) -> Due {
        let Some(link) = link else {
            self.attached.clear();
            self.links.touch_all();
            return DUE;
        };
        self.attached.remove(&link);
        self.links.touch([link]);
        // Without our filter, segments of cached connections reach a conntrack that is not up to date.
        if self.uplinks.as_ref().is_some_and(|uplinks| uplinks.contains(&link)) { Due::NOW } else { DUE }
    }

    fn note_change(&mut self, change: &Change) -> Due {
        // IPv4 routes go without an event of their own when their link goes down or loses an address.
        let has_default = |link| self.default_links.as_ref().is_some_and(|links| links.contains(&link));
        let may_change_defaults = match change {
            Change::Link(link) => has_default(link.index),
            Change::Address(address) => address.net.addr().is_ipv4() && has_default(address.link),
            Change::Route(route) => {
                route.destination.prefix_len() == 0 && route.protocol != pod_network::ROUTE_PROTOCOL
            }
            Change::Unknown => {
                self.links.touch_all();
                true
            }
        };
        if may_change_defaults {
            self.default_links = None;
        }
        if may_change_defaults || matches!(change, Change::Link(_)) { DUE } else { Due::Never }
    }

    /// Touches the links that have become uplinks, and those that no longer are.
    fn find_candidates(&mut self, extent: Extent) -> Result<()> {
        if extent == Extent::Everything || self.default_links.is_none() {
            self.default_links = Some(BTreeSet::from_iter(self.netlink.default_links()?));
        }
        // The cache learns no encrypted flow, since only clear links get the programs.
        let mut candidates = self.to_pods.clear.clone();
        candidates.extend(self.default_links.iter().flatten());
        self.links.touch(candidates.symmetric_difference(&self.candidates).copied());
        self.candidates = candidates;
        Ok(())
    }

    /// Brings what is known of this link up to date, and returns the programs that it should have.
    fn examine(&mut self, index: u32, qdiscs: Qdiscs) -> Result<Option<Hooks>> {
        let link = self.links.get(index);
        let delivery = if qdiscs.has_queue { Delivery::Queued } else { Delivery::best() };
        self.cache.set_pod(index, link.is_some_and(is_pod).then_some(delivery))?;
        self.obstacles.remove(&index);
        self.tunnel_facts.forget(index);
        let Some(link) = link else {
            self.attached.remove(&index);
            self.bare.remove(&index);
            return Ok(None);
        };
        // A link that leaves the namespace and comes back has lost its filters, without an event for them.
        if qdiscs.filters.is_none() && self.attached.get(&index).is_some_and(|hooks| hooks.forward == Hook::Clsact) {
            self.attached.remove(&index);
        }
        if !is_pod(link) && !self.candidates.contains(&index) {
            return Ok(None);
        }
        if !is_pod(link) {
            self.tunnel_facts.examine(link, qdiscs)?;
        }
        let obstacle = match hooks(self.hook, link, qdiscs) {
            _ if lies_on_bridge(link, &self.links) => Obstacle::Bridge,
            Ok(hooks) => return Ok(Some(hooks)),
            Err(hindrance) => Obstacle::Other(hindrance),
        };
        self.obstacles.insert(index, obstacle);
        Ok(None)
    }

    fn write_table(&mut self, uplinks: &BTreeSet<u32>) -> Result<()> {
        for family in packet_path::families() {
            if self.table.get(family) != Some(uplinks) {
                self.table.forget(family);
            }
            let load = |nftables| table::write(&nftables, family, uplinks).map(|()| uplinks.clone());
            self.table.write(family, load, |_| Ok(()))?;
        }
        Ok(())
    }

    /// Gives each of these links the programs that it should have, or takes them off. Returns a problem for each link
    /// that fails.
    fn attach_all(&mut self, wanted: &BTreeMap<u32, Option<Hooks>>, extent: Extent) -> Result<BTreeMap<u32, String>> {
        let mut problems = BTreeMap::new();
        for (&index, &hooks) in wanted {
            if let Some(Err(error)) = hooks.map(|hooks| self.attach(index, hooks)) {
                problems.insert(index, error.to_string());
            }
        }
        let unwanted = BTreeSet::from_iter(wanted.iter().filter(|(_, hooks)| hooks.is_none()).map(|(&index, _)| index));

        // The table marks no packet for a link that would not take the mark off.
        let mut uplinks = self.candidates.clone();
        uplinks.retain(|index| self.attached.contains_key(index) && !unwanted.contains(index));
        uplinks.retain(|&index| !self.links.get(index).is_some_and(is_pod));
        self.write_table(&uplinks)?;

        let loses_none = self.uplinks.as_ref().is_some_and(|old| old.is_subset(&uplinks));
        let _pause = if loses_none { None } else { Some(self.cache.pause()?) };
        for link in unwanted.into_iter().filter_map(|index| self.links.get(index)) {
            self.attached.remove(&link.index);
            if self.bare.insert(link.index) {
                Programs::detach(&link.name);
            }
        }
        let hooks = |index| self.attached.get(&index).copied();
        match extent {
            Extent::Everything => self.cache.programs().retain(hooks)?,
            Extent::Changes => wanted.keys().try_for_each(|&it| self.cache.programs().unpin_unwanted(it, hooks(it)))?,
        }
        self.uplinks = Some(uplinks);
        Ok(problems)
    }

    fn attach(&mut self, index: u32, hooks: Hooks) -> Result<()> {
        let Some(link) = self.links.get(index).filter(|_| self.attached.get(&index) != Some(&hooks)) else {
            return Ok(());
        };
        self.bare.remove(&index);
        let outcome = self.cache.programs().attach(hooks, index, &link.name);
        match outcome {
            Ok(()) => _ = self.attached.insert(index, hooks),
            Err(_) if self.netlink.link(&link.name)?.is_none() => {}
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    fn coverage(&self, problems: &BTreeMap<u32, String>) -> Coverage {
        let awaits_encryption = self.to_pods.awaits_encryption;
        let mut coverage = Coverage { attached: self.attached.len(), awaits_encryption, ..Coverage::default() };
        for (link, obstacle) in self.obstacles.iter().filter_map(|(&index, it)| Some((self.links.get(index)?, it))) {
            match obstacle {
                Obstacle::Bridge => coverage.bridges.push(link.name.clone()),
                Obstacle::Other(it) => coverage.passed_over.push((format!("{} {}", link.name, it.reason), it.fix)),
            }
        }
        let fix = "use a kernel with CONFIG_NET_SCH_INGRESS and CONFIG_NET_CLS_BPF";
        coverage.passed_over.extend(problems.values().map(|problem| (problem.clone(), fix)));
        coverage
    }
}

impl Reconciler for Links {
    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        let extent = self.links.refresh(&mut self.netlink)?;
        // After a switch to encryption, a Node's segments would come in where no program sees them.
        self.cache.set_admission(if self.to_pods.awaits_encryption {
            Admission::Suspended
        } else {
            Admission::Open
        })?;
        self.find_candidates(extent)?;
        let touched = self.links.touched();
        // Qdiscs are read last: a pod's link that is up has its bandwidth limits.
        let qdiscs = self.netlink.qdiscs(&touched)?;
        let mut wanted = BTreeMap::new();
        for index in touched {
            wanted.insert(index, self.examine(index, qdiscs.get(&index).copied().unwrap_or_default())?);
        }
        self.cache.set_tunnels(&self.tunnel_facts.describe(self.to_pods.tunnels)?)?;
        let problems = self.attach_all(&wanted, extent)?;
        self.links.finish(extent, problems.keys().copied());
        *lock(&self.observed) = Some(Availability::On(self.coverage(&problems)));
        Ok(Progress::Done(problems.into_values().collect()))
    }

    fn pace(&self) -> Pace {
        self.links.pace()
    }
}

/// With `br_netfilter`, which can be loaded at any time, conntrack judges and translates a packet before the bridge's
/// programs see it.
fn lies_on_bridge(link: &Link, links: &KnownLinks) -> bool {
    let lower = |link: &&Link| links.get(link.peer.filter(|_| link.kind != "veth" && !link.peer_is_elsewhere)?);
    std::iter::successors(Some(link), lower).take(links.all().len()).any(|it| it.kind == "bridge")
}

fn is_pod(link: &Link) -> bool {
    link.name.starts_with(POD_LINK_PREFIX) && link.peer_is_elsewhere && link.up
}

/// tcx is quicker, and adding a qdisc makes a link drop packets for a moment. But tcx programs run before all of a
/// link's filters, so on a link that can have filters the forwarding program must be the last of those.
fn hooks(best: Hook, link: &Link, qdiscs: Qdiscs) -> Result<Hooks, Hindrance> {
    let with_last = |last| Hooks { learn: best, forward: last, wrap: is_tunnel(link).then_some(last) };
    match qdiscs.filters {
        _ if !link.is_ethernet => Err(Hindrance::NOT_ETHERNET),
        Some(FilterQdisc::Ingress) if best == Hook::Clsact => Err(Hindrance::INGRESS_QDISC),
        // Such a qdisc has no place for egress filters, ours or others'.
        Some(FilterQdisc::Ingress) => Ok(Hooks { forward: Hook::Clsact, ..with_last(best) }),
        Some(FilterQdisc::Clsact) => Ok(with_last(Hook::Clsact)),
        None => Ok(with_last(best)),
    }
}
