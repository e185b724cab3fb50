//! Keeps the programs in place that stop forged packets while the table is missing.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::Result;
use nodeweir_kernel::bpf::{self, BackstopProgram, Hook, SourceMaps, SourceRanges};
use nodeweir_link::{Link, MAIN_TABLE, Netlink, Route, pod_network};
use nodeweir_model::pod_network::{TableChange, TableInputs, tunnel};
use nodeweir_model::{Family, PerFamily};

use crate::runtime::backstop::Attachments;
use crate::runtime::known_links::{Extent, KnownLinks};
use crate::runtime::{Due, Inputs, Pace, Progress, Reconciler, Runtime, Worker};
use crate::sources::Sources;

pub const NAME: &str = "source-backstop";

pub struct SourceBackstop {
    attachments: Attachments,
    maps: SourceMaps,
    netlink: Netlink,
    links: KnownLinks,
    /// The links that have a default route or one of ours, or have had one since the last resync.
    uplinks: BTreeSet<u32>,
    /// `None` until we have written the table. An earlier agent's may not stamp the tunnel's packets.
    plan: Option<PerFamily<Option<TableInputs>>>,
    is_plan_new: bool,
}

pub fn start(hook: Hook, bpf_dir: &Path, runtime: &Runtime, sources: &Sources) -> Result<Worker<SourceBackstop>> {
    bpf::prepare(bpf_dir)?;
    let (backstop, maps) = SourceMaps::load(bpf_dir)?;
    let attachments = Attachments::new(backstop, hook);
    let (worker, pending) = runtime.worker::<SourceBackstop>(NAME);
    sources.follow_links(&worker, |this| &mut this.links, SourceBackstop::note_route);
    pending.start(SourceBackstop {
        attachments,
        maps,
        netlink: Netlink::open()?,
        links: KnownLinks::open(runtime.sync_period)?,
        uplinks: BTreeSet::new(),
        plan: None,
        is_plan_new: false,
    })?;
    if let Some(local_pods) = &sources.local_pods {
        local_pods.past_connections.rely_on_source_check();
    }
    Ok(worker)
}

impl SourceBackstop {
    /// Call once the table has the plan's rules.
    pub fn set_plan(&mut self, plan: PerFamily<Option<TableInputs>>) -> Due {
        if self.plan.is_none() {
            self.links.touch_all();
        }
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

    fn note_route(&mut self, route: Route) -> Due {
        let makes_uplink = match route.protocol {
            pod_network::ROUTE_PROTOCOL => route.table == MAIN_TABLE,
            _ => route.destination.prefix_len() == 0 && !route.is_of_edge(),
        };
        match route.target.link() {
            Some(link) if makes_uplink && self.uplinks.insert(link) => {
                self.links.touch([link]);
                KnownLinks::DUE
            }
            _ => Due::Never,
        }
    }

    fn write_pods(&mut self, extent: Extent) -> Result<()> {
        let addresses = |index| self.links.get(index).map(nodeweir_cni::aliased_addresses).unwrap_or_default();
        let mut pods: BTreeMap<_, _> =
            self.links.touched().into_iter().map(|index| (index, addresses(index))).collect();
        if extent == Extent::Everything {
            pods.retain(|_, addresses| !addresses.is_empty());
            return Ok(self.maps.set_pods(&pods)?);
        }
        Ok(pods.iter().try_for_each(|(&index, addresses)| self.maps.set_pod(index, addresses))?)
    }

    fn read_uplinks(&mut self) -> Result<()> {
        self.uplinks = BTreeSet::from_iter(self.netlink.default_links()?);
        self.uplinks.extend(pod_network::our_routes(&mut self.netlink)?.filter_map(|route| route.target.link()));
        Ok(())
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
        let extent = self.links.refresh(&mut self.netlink)?;
        self.write_pods(extent)?;
        if let Some(plan) = &self.plan {
            if self.is_plan_new {
                self.maps.set_ranges(&ranges(plan.iter().flatten()))?;
                self.is_plan_new = false;
            }
            if extent == Extent::Everything {
                self.read_uplinks()?;
            }
        }
        let tunnels = Family::ALL.map(tunnel::name);
        let wanted = |link: &Link| {
            let mut programs = Vec::new();
            if !nodeweir_cni::aliased_addresses(link).is_empty() {
                programs.push(BackstopProgram::FromPod);
            }
            match self.plan {
                Some(_) if tunnels.contains(&link.name) => programs.push(BackstopProgram::FromTunnel),
                Some(_) if link.is_ethernet && self.uplinks.contains(&link.index) => {
                    programs.push(BackstopProgram::FromUplink);
                }
                _ => {}
            }
            programs
        };
        self.attachments.keep(&mut self.netlink, &mut self.links, extent, wanted).map(Progress::Done)
    }

    fn pace(&self) -> Pace {
        self.attachments.pace(&self.links)
    }
}
