//! Keeps the programs in place that stop selected pods' packets while the table is missing.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use nodeweir_kernel::bpf::{self, Backstop, BackstopProgram, Hook};
use nodeweir_link::Netlink;

/// By the link's index, with its name.
pub type Placements = BTreeMap<u32, (String, BackstopProgram)>;

/// It loads nothing until a link needs a program.
pub struct EgressBackstop {
    hook: Hook,
    bpf_dir: PathBuf,
    loaded: Option<Backstop>,
    attached: Placements,
    /// Until then, any link may have an earlier agent's program.
    has_cleared: bool,
    /// Why the programs cannot be loaded.
    pub problem: Option<String>,
}

impl EgressBackstop {
    pub fn new(hook: Hook, bpf_dir: PathBuf) -> Self {
        Self { hook, bpf_dir, loaded: None, attached: Placements::new(), has_cleared: false, problem: None }
    }

    /// Filters go with their qdisc, without a word about which.
    pub fn doubt(&mut self) {
        if self.hook == Hook::Clsact {
            self.attached.clear();
            self.has_cleared = false;
        }
    }

    /// A node without eBPF goes on, as it does for the other backstops.
    pub fn attach(&mut self, wanted: &Placements, netlink: &mut Netlink) -> Result<()> {
        if self.loaded.is_none() && self.problem.is_none() {
            match bpf::prepare(&self.bpf_dir).and_then(|_| Backstop::for_egress(&self.bpf_dir)) {
                Ok(backstop) => self.loaded = Some(backstop),
                Err(error) => self.problem = Some(error.to_string()),
            }
        }
        let Some(backstop) = &mut self.loaded else { return Ok(()) };
        for (&index, placement @ (name, program)) in wanted {
            if self.attached.get(&index) != Some(placement) {
                match backstop.attach(self.hook, *program, index, name) {
                    Ok(()) => _ = self.attached.insert(index, placement.clone()),
                    Err(_) if netlink.link(name)?.is_none() => {}
                    Err(error) => return Err(error.into()),
                }
            }
        }
        Ok(())
    }

    pub fn retain(&mut self, wanted: &Placements, netlink: &mut Netlink) -> Result<()> {
        let Some(backstop) = &self.loaded else { return Ok(()) };
        let mut others =
            Vec::from_iter(self.attached.extract_if(.., |it, _| !wanted.contains_key(it)).map(|it| it.1.0));
        if !self.has_cleared {
            others.extend(netlink.links()?.into_iter().filter(|it| !wanted.contains_key(&it.index)).map(|it| it.name));
        }
        for name in &others {
            BackstopProgram::OF_EGRESS.iter().for_each(|program| program.detach(name));
        }
        if !others.is_empty() {
            backstop.retain(|index| wanted.contains_key(&index))?;
        }
        self.has_cleared = true;
        Ok(())
    }

    pub fn remove(&mut self) -> Result<()> {
        *self = Self::new(self.hook, self.bpf_dir.clone());
        if bpf::unpin(&self.bpf_dir.join(Backstop::EGRESS_PINS))? || self.hook == Hook::Clsact {
            crate::runtime::backstop::detach_filters(BackstopProgram::OF_EGRESS)?;
        }
        Ok(())
    }
}
