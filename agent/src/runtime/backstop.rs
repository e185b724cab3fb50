//! Keeps a feature's backstop on the links that need it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::Result;
use nodeweir_kernel::bpf::{Backstop, BackstopProgram, Hook};
use nodeweir_link::{FilterQdisc, Link, Netlink};
use nodeweir_model::POD_LINK_PREFIX;

use super::known_links::{Extent, KnownLinks};
use super::worker::Pace;

/// The reference bandwidth plugin fails if it finds a clsact qdisc, so other plugins get time to finish.
pub const HEAD_START: Duration = Duration::from_secs(2);

/// Takes the programs off the links that have them as filters. The others end with their pins.
pub fn detach_filters(programs: &[BackstopProgram]) -> Result<()> {
    for link in Netlink::open()?.links()? {
        programs.iter().for_each(|program| program.detach(&link.name));
    }
    Ok(())
}

pub struct Attachments {
    backstop: Backstop,
    hook: Hook,
    /// By the index of the link.
    attached: BTreeMap<u32, BTreeSet<BackstopProgram>>,
    /// When each link that waits for another plugin first needed a program.
    waiting: BTreeMap<u32, Instant>,
}

impl Attachments {
    pub fn new(backstop: Backstop, hook: Hook) -> Self {
        Self { backstop, hook, attached: BTreeMap::new(), waiting: BTreeMap::new() }
    }

    pub fn has(&self, index: u32, program: BackstopProgram) -> bool {
        self.attached.get(&index).is_some_and(|programs| programs.contains(&program))
    }

    /// Gives each touched link the programs that are `wanted`, finishes the sync, and returns a problem for each link
    /// that fails. A program stays until its link goes, since an idle one costs little and a change of programs stalls
    /// the caller.
    pub fn keep(
        &mut self,
        netlink: &mut Netlink,
        links: &mut KnownLinks,
        extent: Extent,
        wanted: impl Fn(&Link) -> Vec<BackstopProgram>,
    ) -> Result<Vec<String>> {
        let touched = links.touched();
        if extent == Extent::Everything {
            self.backstop.retain(|index| links.get(index).is_some())?;
        }
        let qdiscs = if self.hook == Hook::Clsact { netlink.qdiscs(&touched)? } else { Default::default() };
        let mut problems = Vec::new();
        let mut unfinished = Vec::new();
        for index in touched {
            let Some(link) = links.get(index) else {
                self.attached.remove(&index);
                self.waiting.remove(&index);
                self.backstop.unpin(index)?;
                continue;
            };
            let filters = qdiscs.get(&index).and_then(|it| it.filters);
            // Filters go with their qdisc.
            if self.hook == Hook::Clsact && filters.is_none() {
                self.attached.remove(&index);
            }
            let mut missing = wanted(link);
            missing.retain(|&program| !self.has(index, program));
            // Such a qdisc would take the filter, and run it on the other side.
            missing.retain(|program| !(program.is_on_egress() && filters == Some(FilterQdisc::Ingress)));
            if !missing.is_empty() && self.must_wait(link) {
                unfinished.push(index);
                continue;
            }
            self.waiting.remove(&index);
            for program in missing {
                match self.backstop.attach(self.hook, program, index, &link.name) {
                    Ok(()) => _ = self.attached.entry(index).or_default().insert(program),
                    Err(_) if netlink.link(&link.name)?.is_none() => unfinished.push(index),
                    Err(error) => {
                        problems.push(error.to_string());
                        unfinished.push(index);
                    }
                }
            }
        }
        links.finish(extent, unfinished);
        Ok(problems)
    }

    fn must_wait(&mut self, link: &Link) -> bool {
        let is_foreign_pod = link.kind == "veth" && !link.name.starts_with(POD_LINK_PREFIX);
        self.hook == Hook::Clsact
            && is_foreign_pod
            && self.waiting.entry(link.index).or_insert_with(Instant::now).elapsed() < HEAD_START
    }

    pub fn pace(&self, links: &KnownLinks) -> Pace {
        if self.waiting.is_empty() { links.pace() } else { Pace::AgainIn(Duration::from_millis(250)) }
    }
}
