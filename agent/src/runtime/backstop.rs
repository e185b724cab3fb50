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

/// A post on the link with this index.
pub type Station = (BackstopProgram, u32);

/// Takes the programs off the links that have them as filters. The others end with their pins.
pub fn detach_filters(posts: &[BackstopProgram]) -> Result<()> {
    for link in Netlink::open()?.links()? {
        posts.iter().for_each(|post| post.detach(&link.name));
    }
    Ok(())
}

pub struct Stations {
    backstop: Backstop,
    hook: Hook,
    attached: BTreeSet<Station>,
    /// When each station that waits for another plugin was first wanted.
    waiting: BTreeMap<Station, Instant>,
}

impl Stations {
    pub fn new(backstop: Backstop, hook: Hook) -> Self {
        Self { backstop, hook, attached: BTreeSet::new(), waiting: BTreeMap::new() }
    }

    /// Attaches the programs that are `wanted`, and returns a problem for each link that fails. A program stays until
    /// its link goes, since an idle one costs little and a change of programs stalls the caller.
    pub fn keep(&mut self, netlink: &mut Netlink, links: &[Link], wanted: &BTreeSet<Station>) -> Result<Vec<String>> {
        let links: BTreeMap<_, _> = links.iter().map(|link| (link.index, link)).collect();
        self.backstop.retain(|_, index| links.contains_key(&index))?;
        self.waiting.retain(|station, _| wanted.contains(station));
        let qdiscs = if self.hook == Hook::Clsact { netlink.qdiscs()? } else { Default::default() };
        let filters = |index| qdiscs.get(&index).and_then(|it| it.filters);
        // Filters go with their qdisc.
        let hook = self.hook;
        self.attached
            .retain(|&(_, index)| links.contains_key(&index) && (hook == Hook::Tcx || filters(index).is_some()));

        let mut problems = Vec::new();
        for &station @ (post, index) in wanted {
            let Some(link) = links.get(&index).filter(|_| !self.attached.contains(&station)) else { continue };
            // Such a qdisc would take the filter, and run it on the other side.
            let has_no_room = post.is_on_egress() && filters(index) == Some(FilterQdisc::Ingress);
            if has_no_room || self.must_wait(station, link) {
                continue;
            }
            match self.backstop.attach(self.hook, post, index, &link.name) {
                Ok(()) => _ = self.attached.insert(station),
                Err(_) if netlink.link(&link.name)?.is_none() => {}
                Err(error) => problems.push(error.to_string()),
            }
        }
        Ok(problems)
    }

    fn must_wait(&mut self, station: Station, link: &Link) -> bool {
        let is_foreign_pod = link.kind == "veth" && !link.name.starts_with(POD_LINK_PREFIX);
        let waited = self.waiting.entry(station).or_insert_with(Instant::now).elapsed();
        let must_wait = self.hook == Hook::Clsact && is_foreign_pod && waited < HEAD_START;
        if !must_wait {
            self.waiting.remove(&station);
        }
        must_wait
    }

    pub fn pace(&self) -> Pace {
        if self.waiting.is_empty() { Pace::Usual } else { Pace::AgainIn(Duration::from_millis(250)) }
    }
}
