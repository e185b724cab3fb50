//! Keeps the program on the node's end of every pod's veth.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use nodeweir_kernel::bpf::Hook;
use nodeweir_link::{Link, Netlink};
use nodeweir_model::POD_LINK_PREFIX;

use super::Program;
use crate::agent::Agent;
use crate::worker::{Progress, Reconciler, lock};

/// The reference bandwidth plugin fails if it finds a clsact qdisc, so other plugins get time to finish.
const HEAD_START: Duration = Duration::from_secs(2);

pub struct Links {
    program: Program,
    netlink: Netlink,
    hook: Hook,
    /// When each link that waits for the program was first seen.
    waiting: HashMap<u32, Instant>,
    attached: HashSet<u32>,
}

impl Links {
    /// A pod's start is a burst of events, and each pass lists all links.
    pub const SETTLE: Duration = Duration::from_millis(20);

    pub fn new(agent: &Arc<Agent>, program: &Program) -> Result<Self> {
        let (hook, netlink) = (agent.options.flags.bpf_hook(), Netlink::open()?);
        Ok(Self { program: program.clone(), netlink, hook, waiting: HashMap::new(), attached: HashSet::new() })
    }

    /// In a container, the node's uplink is such a veth too.
    fn pod_links(&mut self) -> Result<Vec<Link>> {
        let mut links = self.netlink.links()?;
        links.retain(|link| link.kind == "veth" && link.peer_is_elsewhere);
        if links.iter().any(|link| !link.name.starts_with(POD_LINK_PREFIX)) {
            let uplinks = self.netlink.default_links()?;
            links.retain(|link| !uplinks.contains(&link.index));
        }
        Ok(links)
    }
}

impl Reconciler for Links {
    const NAME: &str = "dns-links";

    fn sync(&mut self) -> Result<Progress> {
        let links = self.pod_links()?;
        let present: HashSet<_> = links.iter().map(|link| link.index).collect();
        self.waiting.retain(|index, _| present.contains(index));
        self.attached.retain(|index| present.contains(index));
        lock(&self.program).retain(|index| present.contains(&index))?;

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
        Ok(if self.waiting.is_empty() { Progress::Done(problems) } else { Progress::Unfinished })
    }
}
