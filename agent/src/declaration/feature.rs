//! What a feature says about itself, whether it runs or not.

use std::path::{Path, PathBuf};

use anyhow::Result;
use nodeweir_kernel::Nftables;
use nodeweir_kernel::drops::Drops;
use nodeweir_model::firewall::OpeningChain;

use super::cleanup::Cleanup;
use super::examination::Examination;
use super::explanation::{ExplainKeys, Step};
use super::running::Running;
use crate::options::{Flags, Options};
use crate::runtime::{Firewall, Runtime, TableSpec};
use crate::sources::{Facts, Sources};

/// A feature's type holds its own flags.
pub trait Feature: Send + Sync {
    fn declaration(&self) -> Declaration;

    fn is_on(&self, flags: &Flags) -> bool;

    /// Gives the feature's facts their first values. It runs only if the feature is on, and must read no fact.
    fn publish(&self, _: &Facts) {}

    /// Refuses flags that cannot work, alone or beside these facts. It runs whether the feature is on or off.
    fn validate(&self, _: &Options, _: &Facts) -> Result<()> {
        Ok(())
    }

    /// Runs at each start, whether the feature is on or off, and with `--init-only`. A failure is only logged.
    fn prepare_node(&self, _: &Options, _: &Nftables) -> Result<()> {
        Ok(())
    }

    /// Builds the feature's workers, which run only once this has succeeded. After a failure it may be called again.
    fn start(&self, options: &Options, runtime: &Runtime, sources: &Sources) -> Result<Box<dyn Running>>;

    /// Asks for the openings that follow from the flags alone. A worker asks for those that come and go.
    fn open_firewall(&self, _: &Options, _: &Firewall) {}

    /// What `explain` must say while the feature is turned off.
    fn steps_while_off(&self) -> Vec<Step> {
        Vec::new()
    }

    /// Adds `doctor`'s checks, beyond those that follow from the declaration.
    fn examine(&self, options: &Options, facts: &Facts, examination: &mut Examination);

    /// Adds `doctor`'s checks for a feature that is turned off.
    fn examine_while_off(&self, _: &Facts, _: &mut Examination) {}

    /// Removes what the feature keeps on the node, beyond its tables, openings and pins.
    fn clean_up(&self, _: &mut Cleanup) {}
}

/// Collects the facts of the features that are on. Fails if any feature's flags do not fit them.
pub fn agree_on_facts(features: &[Box<dyn Feature>], options: &Options) -> Result<Facts> {
    let facts = Facts::default();
    for feature in features.iter().filter(|feature| feature.is_on(&options.flags)) {
        feature.publish(&facts);
    }
    for feature in features {
        feature.validate(options, &facts)?;
    }
    Ok(facts)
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
    /// The keys of its [`Section`](super::Section)s in the JSON of `status`.
    pub status_keys: &'static [&'static str],
    pub explain_keys: ExplainKeys,
    pub when_off: WhenOff,
    /// If such a feature cannot start, the agent exits. Otherwise the others go on, and the agent tries it again.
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
            explain_keys: ExplainKeys::NONE,
            when_off: WhenOff::Remove,
            is_essential: true,
        }
    }

    /// The path of the marker file, which records that this agent, and not another on the node, wrote the rules.
    pub fn marker(&self, state_dir: &Path) -> Option<PathBuf> {
        (self.when_off == WhenOff::Remove).then(|| state_dir.join(self.name).with_extension("on"))
    }

    /// A table that protects pods makes the agent lock all of its tables. Without one it locks none, since a firewall
    /// that restores a saved ruleset beside kube-proxy would fail on the first lock.
    pub fn locks_tables(&self, flags: &Flags) -> bool {
        flags.lock_tables && self.tables.iter().any(|table| table.standby.is_some())
    }

    pub fn remove_from_kernel(&self, cleanup: &mut Cleanup) {
        for table in self.tables {
            cleanup.table(table.name);
            if let Some(standby) = table.standby {
                cleanup.table(standby);
            }
        }
        cleanup.openings(self.openings);
        if let Some(folder) = self.pins {
            cleanup.pins(folder);
        }
    }
}
