//! Keeps the table in place, and the programs on the pods' links, the tunnels and the uplinks.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use nodeweir_kernel::bpf::{Delivery, FlowCache, Hook};
use nodeweir_kernel::fast_path as table;
use nodeweir_link::{Change, FilterQdisc, Link, Netlink, packet_path, pod_network};
use nodeweir_model::pod_network::tunnel;
use nodeweir_model::{POD_LINK_PREFIX, PerFamily};

use super::checks::{Condition, Observed};
use super::conntrack;
use crate::runtime::threads::lock;
use crate::runtime::{Due, Inputs, ManagedTable, Progress, Reconciler, Runtime, TableSpec, Worker};
use crate::sources::Sources;

pub const TABLE: TableSpec = TableSpec::named(table::TABLE);

/// A pod's start is a burst of events, and each sync lists all links and routes.
const DUE: Due = Due::Within(Duration::from_millis(50));

pub struct Links {
    cache: Arc<FlowCache>,
    hook: Hook,
    netlink: Netlink,
    table: ManagedTable<()>,
    observed: Observed,
    /// Whether each link has our programs. One that is missing here may have an earlier agent's.
    attached: HashMap<u32, bool>,
}

pub fn start(
    cache: Arc<FlowCache>,
    hook: Hook,
    observed: Observed,
    runtime: &Runtime,
    sources: &mut Sources,
) -> Result<Worker<Links>> {
    let (netlink, (worker, pending)) = (Netlink::open()?, runtime.worker("fast-path"));
    let table = runtime.table(TABLE, &worker, |this: &mut Links| &mut this.table);
    let told = worker.clone();
    sources.on_link_change(move |change| {
        if !matches!(change, Change::Address(_)) {
            told.tell(|_| DUE);
        }
    });
    pending.start(Links { cache, hook, netlink, table, observed, attached: HashMap::new() }).map(|()| worker)
}

/// Returns the names of what it has removed.
pub fn detach_all(netlink: &mut Netlink) -> Result<Vec<String>> {
    let detached = netlink.links()?.into_iter().filter(|link| FlowCache::detach(&link.name));
    Ok(detached.map(|link| format!("the fast path's programs on {}", link.name)).collect())
}

impl Links {
    pub fn note_new_qdisc(&mut self) -> Due {
        DUE
    }

    /// Call when a qdisc or a filter has been deleted from this link, or from any if it is `None`.
    pub fn distrust(&mut self, link: Option<u32>) -> Due {
        self.attached.retain(|&index, &mut is_attached| !is_attached || link.is_some_and(|link| link != index));
        DUE
    }

    /// The links of the default routes and of the routes to other nodes' pods.
    fn uplinks(&mut self) -> Result<HashSet<u32>> {
        let to_pods = pod_network::our_routes(&mut self.netlink)?.filter_map(|route| route.target.link());
        Ok(to_pods.chain(self.netlink.default_links()?).collect())
    }

    fn set_attached(&mut self, link: &Link, wanted: bool) -> Result<()> {
        if self.attached.get(&link.index) == Some(&wanted) {
            return Ok(());
        }
        if !wanted {
            FlowCache::detach(&link.name);
        } else if let Err(error) = self.cache.attach(self.hook, link.index, &link.name) {
            return if self.netlink.link(&link.name)?.is_some() { Err(error.into()) } else { Ok(()) };
        }
        self.attached.insert(link.index, wanted);
        Ok(self.cache.invalidate()?)
    }
}

impl Reconciler for Links {
    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        conntrack::tolerate_gaps()?;
        for family in packet_path::families() {
            self.table.write(family, |nftables| table::write(&nftables, family), |()| Ok(()))?;
        }
        let (links, uplinks, qdiscs) = (self.netlink.links()?, self.uplinks()?, self.netlink.qdiscs()?);
        let qdiscs = |index: u32| qdiscs.get(&index).copied().unwrap_or_default();
        let is_pod = |link: &Link| link.name.starts_with(POD_LINK_PREFIX) && link.peer_is_elsewhere;
        let delivery = |link: &Link| if qdiscs(link.index).has_queue { Delivery::Queued } else { Delivery::Direct };
        let pods: BTreeMap<_, _> = links.iter().filter(|it| is_pod(it)).map(|it| (it.index, delivery(it))).collect();
        self.cache.set_pods(&pods)?;
        let index_of = |name: String| links.iter().find(|link| link.name == name).map(|link| link.index);
        self.cache.set_tunnels(PerFamily::from_fn(|family| index_of(tunnel::name(family))))?;

        // A link that leaves the namespace loses its filters without an event for them.
        let present: HashSet<_> = links.iter().map(|link| link.index).collect();
        self.attached.retain(|&index, &mut is_attached| {
            present.contains(&index) && (!is_attached || qdiscs(index).filters.is_some())
        });
        let (mut problems, mut passed_over) = (Vec::new(), Vec::new());
        for link in &links {
            let is_on_path = is_pod(link) || uplinks.contains(&link.index);
            let obstacle = match qdiscs(link.index).filters {
                _ if !link.is_ethernet => Some("is not Ethernet"),
                Some(FilterQdisc::Ingress) if self.hook == Hook::Clsact => {
                    Some("has an ingress qdisc, which leaves no room for clsact")
                }
                _ => None,
            };
            passed_over.extend(obstacle.filter(|_| is_on_path).map(|obstacle| format!("{} {obstacle}", link.name)));
            problems.extend(self.set_attached(link, is_on_path && obstacle.is_none()).err().map(|it| it.to_string()));
        }
        self.cache.retain(|index| self.hook == Hook::Tcx && self.attached.get(&index) == Some(&true))?;
        passed_over.extend(problems.iter().cloned());
        let attached = self.attached.values().filter(|&&is_attached| is_attached).count();
        *lock(&self.observed) = Some(Condition::On { attached, passed_over });
        Ok(Progress::Done(problems))
    }
}
