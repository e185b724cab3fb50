//! Keeps the table in place, and the programs on the pods' links, the tunnels and the uplinks.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use nodeweir_kernel::bpf::{Admission, Delivery, FlowCache, Hook, Hooks, Programs};
use nodeweir_kernel::fast_path as table;
use nodeweir_link::{Change, FilterQdisc, Link, Netlink, Qdiscs, packet_path};
use nodeweir_model::POD_LINK_PREFIX;

use super::checks::{Availability, Coverage, Observed};
use crate::runtime::threads::lock;
use crate::runtime::{Due, Inputs, ManagedTable, Progress, Reconciler, Runtime, TableSpec, Worker};
use crate::sources::Sources;
use crate::sources::facts::LinksToPods;

pub const TABLE: TableSpec = TableSpec::named(table::TABLE);

/// A pod's start is a burst of events, and each sync lists all links and routes.
const DUE: Due = Due::Within(Duration::from_millis(50));

pub struct Links {
    cache: Arc<FlowCache>,
    hook: Hook,
    to_pods: LinksToPods,
    netlink: Netlink,
    /// With the uplinks on which it marks packets.
    table: ManagedTable<BTreeSet<u32>>,
    observed: Observed,
    /// How each link has our programs, if it has them. One that is missing here may have an earlier agent's.
    attached: HashMap<u32, Option<Hooks>>,
    /// Those that had our programs after the last sync. Before the first, any link may have an earlier agent's.
    uplinks: Option<BTreeSet<u32>>,
}

pub fn start(
    cache: Arc<FlowCache>,
    hook: Hook,
    observed: Observed,
    runtime: &Runtime,
    sources: &Sources,
) -> Result<Worker<Links>> {
    let netlink = Netlink::open()?;
    let (worker, pending) = runtime.worker("fast-path");
    let table = runtime.table(TABLE, &worker, |this: &mut Links| &mut this.table);
    let told = worker.clone();
    sources.on_link_change(move |change| {
        if !matches!(change, Change::Address(_)) {
            told.tell(|_| DUE);
        }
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
        table,
        observed,
        attached: HashMap::new(),
        uplinks: None,
    };
    pending.start(links).map(|()| worker)
}

impl Links {
    /// Until the sync, cached packets pass by the qdisc and its filters.
    pub fn note_new_qdisc(&mut self) -> Due {
        Due::NOW
    }

    /// Call when a qdisc or a filter has been deleted from this link, or from any if it is `None`.
    pub fn recheck_attachments(&mut self, link: Option<u32>) -> Due {
        let was_ours = link.is_some_and(|link| self.uplinks.iter().flatten().any(|&it| it == link));
        self.attached.retain(|&index, hooks| hooks.is_none() || link.is_some_and(|link| link != index));
        // Without our filter, segments of cached connections reach a conntrack that is not up to date.
        if was_ours { Due::NOW } else { DUE }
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

    /// Gives each link the `wanted` programs, and takes them off the others. Returns a problem for each link that fails.
    fn attach_all(&mut self, links: &[Link], wanted: &HashMap<u32, Hooks>) -> Result<Vec<String>> {
        let (chosen, others): (Vec<_>, Vec<_>) = links.iter().partition(|link| wanted.contains_key(&link.index));
        let outcomes = chosen.iter().map(|link| self.attach(link, wanted.get(&link.index).copied()));
        let problems = outcomes.filter_map(Result::err).map(|error| error.to_string()).collect();

        // The table marks no packet for a link that would not take the mark off.
        let uplinks = chosen.iter().filter(|link| !is_pod(link)).map(|link| link.index);
        let uplinks =
            BTreeSet::from_iter(uplinks.filter(|index| self.attached.get(index).is_some_and(Option::is_some)));
        self.write_table(&uplinks)?;

        let loses_none = self.uplinks.as_ref().is_some_and(|old| old.is_subset(&uplinks));
        let _pause = if loses_none { None } else { Some(self.cache.pause()?) };
        others.into_iter().try_for_each(|link| self.attach(link, None))?;
        self.cache.programs().retain(|index| self.attached.get(&index).copied().flatten())?;
        self.uplinks = Some(uplinks);
        Ok(problems)
    }

    fn attach(&mut self, link: &Link, hooks: Option<Hooks>) -> Result<()> {
        if self.attached.get(&link.index) == Some(&hooks) {
            return Ok(());
        }
        match hooks.map(|hooks| self.cache.programs().attach(hooks, link.index, &link.name)) {
            None => _ = Programs::detach(&link.name),
            Some(Ok(())) => {}
            Some(Err(_)) if self.netlink.link(&link.name)?.is_none() => return Ok(()),
            Some(Err(error)) => return Err(error.into()),
        }
        self.attached.insert(link.index, hooks);
        Ok(())
    }
}

impl Reconciler for Links {
    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        let links = self.netlink.links()?;
        // The cache learns no encrypted flow, since only clear links get the programs.
        let LinksToPods { clear: mut uplinks, tunnels, awaits_encryption } = self.to_pods.clone();
        // After a switch to encryption, a Node's segments would come in where no program sees them.
        self.cache.set_admission(if awaits_encryption { Admission::Suspended } else { Admission::Open })?;
        uplinks.extend(self.netlink.default_links()?);
        // Qdiscs are read last: a pod's link that is up has its bandwidth limits.
        let qdiscs = self.netlink.qdiscs()?;
        let qdiscs = |link: &Link| qdiscs.get(&link.index).copied().unwrap_or_default();
        let delivery = |link: &Link| if qdiscs(link).has_queue { Delivery::Queued } else { Delivery::best() };
        self.cache.set_pods(&links.iter().filter(|it| is_pod(it)).map(|it| (it.index, delivery(it))).collect())?;
        self.cache.set_tunnels(tunnels)?;

        // A link that leaves the namespace and comes back has lost its filters, without an event for them.
        let present: HashMap<_, _> = links.iter().map(|link| (link.index, qdiscs(link).filters.is_some())).collect();
        self.attached.retain(|index, hooks| {
            let needs_qdisc = hooks.is_some_and(|hooks| hooks.forward == Hook::Clsact);
            present.get(index).is_some_and(|&has_qdisc| has_qdisc || !needs_qdisc)
        });
        let mut coverage = Coverage { awaits_encryption, ..Coverage::default() };
        let mut wanted = HashMap::new();
        for link in links.iter().filter(|link| is_pod(link) || uplinks.contains(&link.index)) {
            match hooks(self.hook, link, qdiscs(link)) {
                _ if lies_on_bridge(link, &links) => coverage.bridges.push(link.name.clone()),
                Ok(hooks) => _ = wanted.insert(link.index, hooks),
                Err(obstacle) => coverage.passed_over.push(format!("{} {obstacle}", link.name)),
            }
        }
        let problems = self.attach_all(&links, &wanted)?;
        coverage.attached = self.attached.values().flatten().count();
        coverage.passed_over.extend(problems.iter().cloned());
        *lock(&self.observed) = Some(Availability::On(coverage));
        Ok(Progress::Done(problems))
    }
}

/// With `br_netfilter`, which can be loaded at any time, conntrack judges and translates a packet before the bridge's
/// programs see it.
fn lies_on_bridge(link: &Link, links: &[Link]) -> bool {
    let lower = |link: &&Link| {
        let index = link.peer.filter(|_| link.kind != "veth" && !link.peer_is_elsewhere)?;
        links.iter().find(|it| it.index == index)
    };
    std::iter::successors(Some(link), lower).take(links.len()).any(|it| it.kind == "bridge")
}

fn is_pod(link: &Link) -> bool {
    link.name.starts_with(POD_LINK_PREFIX) && link.peer_is_elsewhere && link.up
}

/// tcx is quicker, and adding a qdisc makes a link drop packets for a moment. But tcx programs run before all of a
/// link's filters, so on a link that can have filters the forwarding program must be the last of those.
fn hooks(best: Hook, link: &Link, qdiscs: Qdiscs) -> Result<Hooks, &'static str> {
    match qdiscs.filters {
        _ if !link.is_ethernet => Err("is not Ethernet"),
        Some(FilterQdisc::Ingress) if best == Hook::Clsact => Err("has an ingress qdisc, and so no room for clsact"),
        None => Ok(Hooks { learn: best, forward: best }),
        Some(_) => Ok(Hooks { learn: best, forward: Hook::Clsact }),
    }
}
