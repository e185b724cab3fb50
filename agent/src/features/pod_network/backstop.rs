//! Keeps the programs in place that stop forged packets while the table is missing.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use nodeweir_kernel::bpf::{self, BackstopProgram, Hook, SourceMaps, SourceRanges};
use nodeweir_link::{Change, Link, Netlink, pod_network};
use nodeweir_model::pod_network::{TableChange, TableInputs, tunnel};
use nodeweir_model::{Family, PerFamily};

use crate::runtime::backstop::{Attachment, Attachments};
use crate::runtime::{Due, Inputs, Pace, Progress, Reconciler, Runtime, Worker};
use crate::sources::Sources;

pub const NAME: &str = "source-backstop";

pub struct SourceBackstop {
    attachments: Attachments,
    maps: SourceMaps,
    netlink: Netlink,
    /// `None` until we have written the table. An earlier agent's may not stamp the tunnel's packets.
    plan: Option<PerFamily<Option<TableInputs>>>,
    is_plan_new: bool,
}

pub fn start(hook: Hook, bpf_dir: &Path, runtime: &Runtime, sources: &Sources) -> Result<Worker<SourceBackstop>> {
    bpf::prepare(bpf_dir)?;
    let (backstop, maps) = SourceMaps::load(bpf_dir)?;
    let attachments = Attachments::new(backstop, hook);
    let (worker, pending) = runtime.worker(NAME);
    let told = worker.clone();
    sources.on_link_change(move |change| {
        if !matches!(change, Change::Address(_)) {
            // A pod's start is a burst of events, and each sync lists all links and routes.
            told.tell(|_| Due::Within(Duration::from_millis(100)));
        }
    });
    pending.start(SourceBackstop { attachments, maps, netlink: Netlink::open()?, plan: None, is_plan_new: false })?;
    Ok(worker)
}

impl SourceBackstop {
    /// Call once the table has the plan's rules.
    pub fn set_plan(&mut self, plan: PerFamily<Option<TableInputs>>) -> Due {
        self.is_plan_new |= self.plan.replace(plan) != self.plan;
        Due::NOW
    }

    /// Call once the table has the change. If the maps refuse it, a sync writes them whole.
    pub fn change_plan(&mut self, family: Family, change: &TableChange) -> Due {
        if let Some(inputs) = self.plan.as_mut().and_then(|plan| plan[family].as_mut()) {
            inputs.apply(change);
        }
        let old = ranges([&change.old].into_iter());
        let new = ranges([&change.new].into_iter());
        self.is_plan_new = self.is_plan_new || self.maps.change_ranges(&old, &new).is_err();
        if self.is_plan_new { Due::NOW } else { Due::Never }
    }

    fn ways_in(&mut self, links: &[Link]) -> Result<Vec<Attachment>> {
        let mut uplinks = BTreeSet::from_iter(self.netlink.default_links()?);
        uplinks.extend(pod_network::our_routes(&mut self.netlink)?.filter_map(|route| route.target.link()));
        let tunnels = Family::ALL.map(tunnel::name);
        let attachment = |link: &Link| match tunnels.contains(&link.name) {
            true => Some((BackstopProgram::FromTunnel, link.index)),
            false => {
                (link.is_ethernet && uplinks.contains(&link.index)).then_some((BackstopProgram::FromUplink, link.index))
            }
        };
        Ok(links.iter().filter_map(attachment).collect())
    }
}

fn ranges<'a>(tables: impl Iterator<Item = &'a TableInputs>) -> SourceRanges {
    let mut ranges = SourceRanges::default();
    for inputs in tables {
        ranges.own.extend(inputs.own_range);
        ranges.inner.extend(inputs.own_range.iter().chain(&inputs.tunnelled));
        ranges.inner.extend(inputs.encrypted.iter().flat_map(|sealed| &sealed.ranges));
        ranges.through_tunnel.extend(inputs.tunnelled.iter().chain(&inputs.excluded));
        ranges.encrypted_nodes.extend(inputs.encrypted.iter().flat_map(|sealed| &sealed.nodes));
    }
    ranges
}

impl Reconciler for SourceBackstop {
    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        let links = self.netlink.links()?;
        let mut pods: BTreeMap<_, _> = links.iter().map(|it| (it.index, nodeweir_cni::aliased_addresses(it))).collect();
        pods.retain(|_, addresses| !addresses.is_empty());
        self.maps.set_pods(&pods)?;
        let mut wanted: BTreeSet<_> = pods.keys().map(|&link| (BackstopProgram::FromPod, link)).collect();
        if let Some(plan) = &self.plan {
            if self.is_plan_new {
                self.maps.set_ranges(&ranges(plan.iter().flatten()))?;
                self.is_plan_new = false;
            }
            wanted.extend(self.ways_in(&links)?);
        }
        self.attachments.keep(&mut self.netlink, &links, &wanted).map(Progress::Done)
    }

    fn pace(&self) -> Pace {
        self.attachments.pace()
    }
}
