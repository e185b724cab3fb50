//! Removes things from the node, and notes how each removal went. One failure does not stop the rest.

use std::fs;
use std::io::ErrorKind;
use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Context, Result};
use nodeweir_kernel::bpf::BackstopProgram;
use nodeweir_kernel::{Nftables, bpf, firewalls};
use nodeweir_link::Netlink;
use nodeweir_model::Family;
use nodeweir_model::firewall::OpeningChain;
use serde::Serialize;

use crate::options::{Flags, Folders, Options};
use crate::runtime::backstop;
use crate::sources::api::Api;

pub struct Cleanup<'a> {
    pub folders: &'a Folders,
    flags: &'a Flags,
    pub nftables: &'a Nftables,
    pub occasion: Occasion,
    pub report: CleanupReport,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Occasion {
    /// nodeweir is leaving the node.
    Uninstall,
    /// The agent goes on without this feature.
    FeatureOff,
}

#[derive(Default, Serialize)]
pub struct CleanupReport {
    pub removed: Vec<String>,
    pub kept: Vec<String>,
    pub failed: Vec<String>,
}

impl<'a> Cleanup<'a> {
    pub fn new(flags: &'a Flags, nftables: &'a Nftables, occasion: Occasion) -> Self {
        Self { folders: &flags.folders, flags, nftables, occasion, report: CleanupReport::default() }
    }

    /// `remove` returns the names of what it has removed.
    pub fn step<I: IntoIterator<Item = String>>(&mut self, remove: impl FnOnce() -> Result<I>) {
        match remove() {
            Ok(removed) => self.report.removed.extend(removed),
            Err(error) => self.report.failed.push(format!("{error:#}")),
        }
    }

    pub fn netlink_step(&mut self, remove: impl FnOnce(&mut Netlink) -> Result<Vec<String>>) {
        self.step(|| remove(&mut Netlink::open()?));
    }

    /// Removes those of our addresses on the loopback link that are `unwanted`.
    pub fn passive_addresses(&mut self, unwanted: impl Fn(IpAddr) -> bool) {
        self.netlink_step(|netlink| {
            Ok(netlink
                .delete_passive_addresses(unwanted)?
                .iter()
                .map(|it| format!("address {}", it.net.addr()))
                .collect())
        });
    }

    /// Call before the backstop's table goes, or it would stop pods' packets.
    pub fn backstop(&mut self, pins: &str, programs: &[BackstopProgram]) {
        self.pins(pins);
        self.step(|| backstop::detach_filters(programs).map(|()| None));
    }

    pub fn file(&mut self, path: PathBuf) {
        self.step(|| match fs::remove_file(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            outcome => outcome
                .map(|()| Some(format!("file {}", path.display())))
                .with_context(|| format!("cannot remove {}", path.display())),
        });
    }

    /// Removes annotations from the Node, if the agent has written them or the user has named an API server.
    ///
    /// It is no failure if nobody has named one and we find none, since the agent's rights may be gone by now.
    pub fn annotations(&mut self, names: &[&str], are_written: bool) {
        let remove = || -> Result<_> {
            let options = Options::new(self.flags.clone(), self.flags.configuration()?.configuration)?;
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime
                .block_on(async { Api::connect(&options).await?.remove_annotations(&options.node_name, names).await })
        };
        // With kube-proxy's `--cleanup`, the server's flags are only left over from the agent's command line.
        let is_asked = self.flags.names_api_server() && !self.flags.cleanup;
        match (are_written || is_asked).then(remove) {
            Some(Err(error)) if !is_asked => {
                self.report.kept.push(format!("the Node's annotations {}: {error:#}", names.join(", ")));
            }
            Some(outcome) => self.step(|| Ok(outcome?.into_iter().map(|name| format!("annotation {name}")))),
            None => {}
        }
    }

    pub(super) fn table(&mut self, name: &'static str) {
        for family in Family::ALL {
            self.step(|| Ok(self.nftables.remove(family, name)?.then(|| format!("nftables table {name} ({family})"))));
        }
    }

    pub(super) fn openings(&mut self, chains: &[OpeningChain]) {
        let emptied: Vec<_> = chains.iter().map(|&chain| (chain, Vec::new())).collect();
        for family in Family::ALL.into_iter().filter(|_| !chains.is_empty()) {
            self.step(|| Ok(firewalls::open(self.nftables, family, &emptied)?));
        }
    }

    pub(super) fn pins(&mut self, folder: &str) {
        let path = self.folders.bpf_dir.join(folder);
        self.step(|| Ok(bpf::unpin(&path)?.then(|| format!("eBPF pins under {}", path.display()))));
    }
}
