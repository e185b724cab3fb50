//! Keeps the eBPF program attached to the node's end of every pod's veth.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::Result;
use nodeweir_kernel::bpf::Hook;
use nodeweir_link::{Change, Link, Netlink};
use nodeweir_model::POD_LINK_PREFIX;

use super::program::Program;
use crate::runtime::backstop::HEAD_START;
use crate::runtime::known_links::{Extent, KnownLinks};
use crate::runtime::threads::lock;
use crate::runtime::{Due, Inputs, Pace, Progress, Reconciler, Runtime};
use crate::sources::Sources;

struct Links {
    program: Program,
    netlink: Netlink,
    known: KnownLinks,
    hook: Hook,
    /// When each link that waits for the program was first seen.
    waiting: HashMap<u32, Instant>,
    attached: HashSet<u32>,
}

pub fn start(hook: Hook, program: Program, runtime: &Runtime, sources: &Sources) -> Result<()> {
    let (worker, pending) = runtime.worker("dns-links");
    sources.on_link_change(move |change| {
        if matches!(change, Change::Link(_) | Change::Unknown) {
            // A pod's start is a burst of events.
            worker.tell(|_| Due::Within(Duration::from_millis(20)));
        }
    });
    let known = KnownLinks::open(runtime.sync_period)?;
    pending.start(Links {
        program,
        netlink: Netlink::open()?,
        known,
        hook,
        waiting: HashMap::new(),
        attached: HashSet::new(),
    })
}

impl Links {
    /// Those that are touched. Leaves out uplinks: when the node is a container, its uplink is also a veth into another namespace.
    fn pod_links(&mut self) -> Result<Vec<Link>> {
        let mut links = Vec::from_iter(self.known.touched().into_iter().filter_map(|it| self.known.get(it).cloned()));
        links.retain(|link| link.kind == "veth" && link.peer_is_elsewhere);
        if links.iter().any(|link| !link.name.starts_with(POD_LINK_PREFIX)) {
            let uplinks = self.netlink.default_links()?;
            links.retain(|link| !uplinks.contains(&link.index));
        }
        Ok(links)
    }
}

impl Reconciler for Links {
    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        let extent = self.known.refresh(&mut self.netlink)?;
        let links = self.pod_links()?;
        let present: HashSet<_> = links.iter().map(|link| link.index).collect();
        for index in self.known.touched().into_iter().filter(|index| !present.contains(index)) {
            self.waiting.remove(&index);
            self.attached.remove(&index);
            lock(&self.program).unpin(index)?;
        }
        if extent == Extent::Everything {
            lock(&self.program).retain(|index| present.contains(&index))?;
        }

        let mut problems = Vec::new();
        for Link { index, name, .. } in links {
            if self.attached.contains(&index) {
                continue;
            }
            let waited = self.waiting.entry(index).or_insert_with(Instant::now).elapsed();
            if self.hook == Hook::Clsact && !name.starts_with(POD_LINK_PREFIX) && waited < HEAD_START {
                continue;
            }
            self.waiting.remove(&index);
            let outcome = lock(&self.program).attach(self.hook, index, &name);
            match outcome {
                Ok(()) => _ = self.attached.insert(index),
                Err(_) if self.netlink.link(&name)?.is_none() => {}
                Err(error) => problems.push(error.to_string()),
            }
        }
        self.known.finish(extent, present.into_iter().filter(|index| !self.attached.contains(index)));
        Ok(if self.waiting.is_empty() { Progress::Done(problems) } else { Progress::Waiting })
    }

    fn pace(&self) -> Pace {
        if self.waiting.is_empty() { self.known.pace() } else { Pace::AgainIn(Duration::from_millis(250)) }
    }
}
