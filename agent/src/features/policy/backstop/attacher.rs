//! Attaches policy's backstop to the links that need it.

use std::collections::BTreeSet;

use anyhow::Result;
use nodeweir_kernel::bpf::{BackstopProgram, Need, Passage};
use nodeweir_link::{LOOPBACK, Link, Netlink, Route};
use nodeweir_model::{Family, IPV6_LINK_LOCAL, POD_LINK_PREFIX};

use crate::runtime::backstop::Attachments;
use crate::runtime::known_links::{Extent, KnownLinks};
use crate::runtime::{Due, Inputs, Pace, Progress, Reconciler, Runtime, Worker};
use crate::sources::Sources;

pub struct Attacher {
    attachments: Attachments,
    netlink: Netlink,
    links: KnownLinks,
    /// `None` until the table has been written.
    needs: Option<BTreeSet<Need>>,
    /// Some pod's egress is isolated, so every way out needs the program.
    guards_ways_out: bool,
    /// The links that have a route, or have had one since the last resync. `None` until they are needed.
    routed: Option<BTreeSet<u32>>,
}

pub fn start(
    name: &'static str,
    attachments: Attachments,
    runtime: &Runtime,
    sources: &Sources,
) -> Result<Worker<Attacher>> {
    let (worker, pending) = runtime.worker::<Attacher>(name);
    sources.follow_links(&worker, |this| &mut this.links, Attacher::note_route);
    pending.start(Attacher {
        attachments,
        netlink: Netlink::open()?,
        links: KnownLinks::open(runtime.sync_period)?,
        needs: None,
        guards_ways_out: false,
        routed: None,
    })?;
    Ok(worker)
}

impl Attacher {
    pub fn set_needs(&mut self, needs: BTreeSet<Need>) -> Due {
        if self.needs.as_ref() == Some(&needs) {
            return Due::Never;
        }
        let old = self.needs.take().unwrap_or_default();
        self.links.touch(needs.difference(&old).map(|need| need.link));
        self.needs = Some(needs);
        self.follow_egress();
        Due::NOW
    }

    pub fn add_need(&mut self, need: Need) -> Due {
        self.needs.get_or_insert_default().insert(need);
        self.links.touch([need.link]);
        if need.passage == Passage::Egress {
            self.follow_egress();
        }
        Due::NOW
    }

    pub fn remove_need(&mut self, need: Need) -> Due {
        self.needs.get_or_insert_default().remove(&need);
        if need.passage == Passage::Egress {
            self.follow_egress();
        }
        Due::Never
    }

    fn follow_egress(&mut self) {
        let guards_ways_out = self.needs.iter().flatten().any(|need| need.passage == Passage::Egress);
        if guards_ways_out && !self.guards_ways_out {
            let indexes = self.links.all().map(|link| link.index);
            let bare = Vec::from_iter(indexes.filter(|&index| !self.attachments.has(index, BackstopProgram::Leaving)));
            self.links.touch(bare);
        }
        self.guards_ways_out = guards_ways_out;
    }

    fn note_route(&mut self, route: Route) -> Due {
        // Every link has a route to the link-local range, and no packet is forwarded by it.
        let link = route.target.link().filter(|_| !IPV6_LINK_LOCAL.contains(&route.destination.addr()));
        if let (Some(link), Some(routed)) = (link, &mut self.routed)
            && routed.insert(link)
        {
            self.links.touch([link]);
            return KnownLinks::DUE;
        }
        Due::Never
    }
}

impl Reconciler for Attacher {
    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        let Some(needs) = &self.needs else { return Ok(Progress::Waiting) };
        let extent = self.links.refresh(&mut self.netlink)?;
        if extent == Extent::Everything {
            self.routed = None;
        }
        if self.guards_ways_out && self.routed.is_none() {
            self.routed = Some(self.netlink.routed_links()?);
        }
        let wanted = |link: &Link| {
            let has =
                |passage| Family::ALL.iter().any(|&family| needs.contains(&Need { link: link.index, family, passage }));
            let is_routed = link.index != LOOPBACK && self.routed.as_ref().is_some_and(|it| it.contains(&link.index));
            let is_way_out = is_routed || link.name.starts_with(POD_LINK_PREFIX);
            let mut programs = Vec::new();
            if has(Passage::ToNode) {
                programs.push(BackstopProgram::ToNode);
            }
            if has(Passage::Ingress) || has(Passage::BetweenPorts) || self.guards_ways_out && is_way_out {
                programs.push(BackstopProgram::Leaving);
            }
            programs
        };
        self.attachments.keep(&mut self.netlink, &mut self.links, extent, wanted).map(Progress::Done)
    }

    fn pace(&self) -> Pace {
        self.attachments.pace(&self.links)
    }
}
