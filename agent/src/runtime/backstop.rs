//! Keeps a feature's backstop on the links that need it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::Result;
use nodeweir_kernel::bpf::{Backstop, BackstopProgram, Hook};
use nodeweir_link::{FilterQdisc, Link, Netlink};
use nodeweir_model::POD_LINK_PREFIX;

use super::worker::Pace;

/// The reference bandwidth plugin fails if it finds a clsact qdisc, so other plugins get time to finish.
pub const HEAD_START: Duration = Duration::from_secs(2);

/// A program on the link with this index.
pub type Attachment = (BackstopProgram, u32);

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
    attached: BTreeSet<Attachment>,
    /// When each attachment that waits for another plugin was first wanted.
    waiting: BTreeMap<Attachment, Instant>,
}

impl Attachments {
    pub fn new(backstop: Backstop, hook: Hook) -> Self {
        Self { backstop, hook, attached: BTreeSet::new(), waiting: BTreeMap::new() }
    }

    /// Attaches the programs that are `wanted`, and returns a problem for each link that fails. A program stays until
    /// its link goes, since an idle one costs little and a change of programs stalls the caller.
    pub fn keep(
        &mut self,
        netlink: &mut Netlink,
        links: &[Link],
        wanted: &BTreeSet<Attachment>,
    ) -> Result<Vec<String>> {
        let links: BTreeMap<_, _> = links.iter().map(|link| (link.index, link)).collect();
        self.backstop.retain(|_, index| links.contains_key(&index))?;
        self.waiting.retain(|attachment, _| wanted.contains(attachment));
        let qdiscs = if self.hook == Hook::Clsact { netlink.qdiscs()? } else { Default::default() };
        let filters = |index| qdiscs.get(&index).and_then(|it| it.filters);
        // Filters go with their qdisc.
        let hook = self.hook;
        self.attached
            .retain(|&(_, index)| links.contains_key(&index) && (hook == Hook::Tcx || filters(index).is_some()));

        let mut problems = Vec::new();
        for &attachment @ (program, index) in wanted {
            let Some(link) = links.get(&index).filter(|_| !self.attached.contains(&attachment)) else { continue };
            // Such a qdisc would take the filter, and run it on the other side.
            let has_no_room = program.is_on_egress() && filters(index) == Some(FilterQdisc::Ingress);
            if has_no_room || self.must_wait(attachment, link) {
                continue;
            }
            match self.backstop.attach(self.hook, program, index, &link.name) {
                Ok(()) => _ = self.attached.insert(attachment),
                Err(_) if netlink.link(&link.name)?.is_none() => {}
                Err(error) => problems.push(error.to_string()),
            }
        }
        Ok(problems)
    }

    fn must_wait(&mut self, attachment: Attachment, link: &Link) -> bool {
        let is_foreign_pod = link.kind == "veth" && !link.name.starts_with(POD_LINK_PREFIX);
        let waited = self.waiting.entry(attachment).or_insert_with(Instant::now).elapsed();
        let must_wait = self.hook == Hook::Clsact && is_foreign_pod && waited < HEAD_START;
        if !must_wait {
            self.waiting.remove(&attachment);
        }
        must_wait
    }

    pub fn pace(&self) -> Pace {
        if self.waiting.is_empty() { Pace::Usual } else { Pace::AgainIn(Duration::from_millis(250)) }
    }
}
