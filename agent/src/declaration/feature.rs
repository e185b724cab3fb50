use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::Result;
use async_trait::async_trait;
use ipnet::IpNet;
use nodeweir_cni::agent::{Request, Shown};
use nodeweir_kernel::Nftables;
use nodeweir_kernel::drops::Drops;
use nodeweir_model::firewall::OpeningChain;
use nodeweir_model::services::Name;

use super::cleanup::Cleanup;
use super::examination::Examination;
use super::explanation::{Frontends, Protection, Question};
use super::flow::Flow;
use super::section::Section;
use crate::options::{Flags, Options};
use crate::runtime::presence::Signs;
use crate::runtime::{Runtime, TableSpec};
use crate::sources::Sources;

/// A feature's type holds its own flags.
pub trait Feature: Send + Sync {
    fn declaration(&self) -> Declaration;

    fn is_on(&self, flags: &Flags) -> bool;

    /// Runs at each start, whether the feature is on or off, and with `--init-only`. A failure is only logged.
    fn prepare_node(&self, _: &Options, _: &Nftables) -> Result<()> {
        Ok(())
    }

    fn start(&self, options: &Options, runtime: &Runtime, sources: &mut Sources) -> Result<Box<dyn Running>>;

    /// Adds `doctor`'s checks, beyond those that follow from the declaration.
    fn examine(&self, options: &Options, examination: &mut Examination);

    /// Adds `doctor`'s checks for a feature that is turned off.
    fn examine_while_off(&self, _: &Options, _: &mut Examination) {}

    /// Removes what the feature keeps on the node, beyond its tables, openings and pins.
    fn clean_up(&self, _: &mut Cleanup) {}
}

pub struct Declaration {
    pub name: &'static str,
    pub tables: &'static [TableSpec],
    /// Its chains in a firewall, which it fills through `Runtime::firewall`.
    pub openings: &'static [OpeningChain],
    /// What its table reports of the packets that it stops.
    pub drops: Option<Drops>,
    /// Its folder under `--bpf-dir`.
    pub pins: Option<&'static str>,
    /// The keys of its [`Section`]s in the JSON of `status`.
    pub status_keys: &'static [&'static str],
    pub when_off: WhenOff,
    /// If such a feature cannot start, the agent exits. Otherwise the other features go on without it.
    pub is_essential: bool,
}

/// What the agent does with a feature's rules when it starts with that feature turned off.
#[derive(PartialEq, Eq)]
pub enum WhenOff {
    /// Remove the rules: nothing would update them, so in time they would drop traffic.
    Remove,
    /// Keep the rules: running pods still depend on them.
    Keep,
}

impl Declaration {
    /// An essential feature that keeps nothing on the node.
    pub const fn named(name: &'static str) -> Self {
        Self {
            name,
            tables: &[],
            openings: &[],
            drops: None,
            pins: None,
            status_keys: &[],
            when_off: WhenOff::Remove,
            is_essential: true,
        }
    }

    /// The path of the marker file, which records that this agent, and not another on the node, wrote the rules.
    pub fn marker(&self, state_dir: &Path) -> Option<PathBuf> {
        (self.when_off == WhenOff::Remove).then(|| state_dir.join(self.name).with_extension("on"))
    }

    pub fn signs(&self, state_dir: &Path) -> Signs {
        let drops_group: Option<u16> = self.drops.map(|drops| drops.group);
        Signs { feature: self.name, drops_group, control_socket: nodeweir_cni::agent::socket_path(state_dir) }
    }

    /// A table that protects pods makes the agent lock all of its tables. Without one it locks none, since a firewall
    /// that restores a saved ruleset beside kube-proxy would fail on the first lock.
    pub fn locks_tables(&self, flags: &Flags) -> bool {
        flags.lock_tables && self.tables.iter().any(|table| table.standby.is_some())
    }

    pub fn remove_from_kernel(&self, cleanup: &mut Cleanup) {
        self.tables
            .iter()
            .flat_map(|table| [Some(table.name), table.standby])
            .flatten()
            .for_each(|it| cleanup.table(it));
        cleanup.openings(self.openings);
        self.pins.into_iter().for_each(|folder| cleanup.pins(folder));
    }
}

/// A feature that has started. The agent asks all of them in turn, in the order of the list of features.
#[async_trait]
pub trait Running: Send + Sync {
    /// Handles a request of the CNI plugin, which waits for the result. The local pods have just been read again.
    async fn serve_plugin(&self, _: &Request) -> Result<()> {
        Ok(())
    }

    /// The addresses in these ranges that the API server shows for pods, if the feature gives them those pods' rights.
    async fn shown_in(&self, _ranges: &[IpNet]) -> Result<Vec<Shown>> {
        Ok(Vec::new())
    }

    /// A section for each of the declaration's keys. This may block.
    fn status(&self) -> Result<Vec<Section>> {
        Ok(Vec::new())
    }

    /// For `explain --from`. Empty if the feature does not know the pod.
    async fn addresses_of(&self, _pod: &Name) -> Vec<IpAddr> {
        Vec::new()
    }

    /// Those of the addresses whose pods the feature knows.
    async fn pods_at(&self, _addresses: &BTreeSet<IpAddr>) -> Vec<(IpAddr, Name)> {
        Vec::new()
    }

    /// Whether the feature gives a client's packets for this server one of the node's addresses as their source.
    fn masquerades(&self, _client: IpAddr, _server: IpAddr) -> bool {
        false
    }

    /// What the feature's encryption does with a pod's packets for this server, which is on that Node.
    fn protection(&self, _node: &str, _server: IpAddr) -> Option<Protection> {
        None
    }

    /// Returns the flows with this feature's part added.
    async fn describe(&self, flows: Vec<Flow>) -> Vec<Flow> {
        flows
    }

    /// Takes the answer of the features earlier in the list, and returns it with this feature's part added.
    async fn explain(&self, _: &Question, frontends: Frontends) -> Result<Frontends> {
        Ok(frontends)
    }

    /// The agent is about to exit.
    async fn stop(&self) {}
}
