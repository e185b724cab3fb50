//! Removes the rules of a feature that has been turned off. Nothing would update them, so they would come to
//! drop traffic.
//!
//! Another agent on the node may run that feature, so a file in the state directory says that it was ours.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Result;
use nodeweir_kernel::bpf::DnsProgram;
use nodeweir_kernel::{Nftables, dns, policy, services};
use nodeweir_link::Netlink;
use nodeweir_model::Family;
use tracing::{debug, info, warn};

use crate::options::Flags;

/// The pod network and DRA are not among them: running pods still depend on what those have made.
#[derive(Clone, Copy)]
pub enum Switch {
    Services,
    Policy,
    Dns,
}

impl Switch {
    pub const ALL: [Self; 3] = [Self::Services, Self::Policy, Self::Dns];

    pub fn marker(self, state_dir: &Path) -> PathBuf {
        state_dir.join(self.name()).with_extension("on")
    }

    fn name(self) -> &'static str {
        match self {
            Self::Services => "services",
            Self::Policy => "network-policy",
            Self::Dns => "dns",
        }
    }

    fn is_on(self, flags: &Flags) -> bool {
        match self {
            Self::Services => flags.services,
            Self::Policy => flags.network_policy,
            Self::Dns => flags.dns.is_on(),
        }
    }

    fn mark(self, state_dir: &Path) -> io::Result<File> {
        nodeweir_cni::create_private_dir(state_dir)?;
        let marker = File::create(self.marker(state_dir))?;
        marker.lock_shared().map(|()| marker)
    }

    fn retire(self, flags: &Flags, nftables: &Nftables) -> Result<()> {
        let marker = self.marker(&flags.state_dir);
        // A lock means that an agent with the same state directory runs the feature now.
        if !File::open(&marker).is_ok_and(|marker| marker.try_lock().is_ok()) {
            return Ok(());
        }
        let tables: &[_] = match self {
            Self::Services => &[services::TABLE],
            Self::Policy => &[policy::TABLE, policy::STANDBY],
            Self::Dns => &[dns::TABLE],
        };
        for table in tables {
            Family::ALL.into_iter().try_for_each(|family| nftables.remove(family, table).map(drop))?;
        }
        if let Self::Dns = self {
            crate::dns::detach(&mut Netlink::open()?)?;
            DnsProgram::unpin(&flags.bpf_dir)?;
        }
        info!(feature = self.name(), "removed the rules of a feature that is now off");
        Ok(fs::remove_file(marker)?)
    }
}

/// Keep the files for as long as the agent runs.
pub fn apply(flags: &Flags, nftables: &Nftables) -> Vec<File> {
    let mut markers = Vec::new();
    for switch in Switch::ALL {
        let feature = switch.name();
        if switch.is_on(flags) {
            // kube-proxy's manifests give it no state directory.
            let marked = switch.mark(&flags.state_dir);
            markers.extend(marked.inspect_err(|error| debug!(feature, %error, "cannot note that it is on")));
        } else if let Err(error) = switch.retire(flags, nftables) {
            warn!(feature, "{error:#}; the feature is off, so remove its rules with `nodeweir cleanup`");
        }
    }
    markers
}
