//! The list of features. None of them imports another.

mod bgp;
mod dns;
mod dra;
mod egress;
mod fast_path;
mod floating;
mod load_balancer;
mod pod_network;
mod policy;
mod services;

use std::sync::Arc;

use clap::{ArgMatches, Args, Command, FromArgMatches};

use crate::declaration::Feature;

/// The agent starts them, asks them and cleans up after them in this order.
const ALL: &[Entry] = &[
    entry::<pod_network::PodNetwork>(),
    entry::<services::Services>(),
    entry::<load_balancer::LoadBalancer>(),
    entry::<egress::EgressAddresses>(),
    entry::<floating::FloatingAddresses>(),
    entry::<bgp::Bgp>(),
    entry::<dns::Dns>(),
    entry::<policy::PolicyEnforcement>(),
    entry::<dra::Dra>(),
    entry::<fast_path::FastPath>(),
];

struct Entry {
    add_flags: fn(Command) -> Command,
    read_flags: fn(&ArgMatches) -> clap::error::Result<Box<dyn Feature>>,
}

const fn entry<F: Feature + Args + 'static>() -> Entry {
    Entry { add_flags: F::augment_args, read_flags: |matches| Ok(Box::new(F::from_arg_matches(matches)?)) }
}

/// Every feature with its own flags, whether it is on or off.
pub struct Features(pub Arc<[Box<dyn Feature>]>);

impl Features {
    pub fn with_default_flags() -> Self {
        let matches = Self::augment_args(Command::new("")).get_matches_from([""]);
        Self::from_arg_matches(&matches).expect("every flag of a feature is optional")
    }
}

impl Args for Features {
    fn augment_args(command: Command) -> Command {
        ALL.iter().fold(command, |command, entry| (entry.add_flags)(command).next_help_heading(None))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Features {
    fn from_arg_matches(matches: &ArgMatches) -> clap::error::Result<Self> {
        ALL.iter().map(|entry| (entry.read_flags)(matches)).collect::<Result<_, _>>().map(Self)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> clap::error::Result<()> {
        Self::from_arg_matches(matches).map(|features| *self = features)
    }
}

#[test]
fn no_two_features_are_claimed_by_one_group() {
    let Features(all) = Features::with_default_flags();
    let groups = all.iter().map(|feature| crate::runtime::presence::group(feature.declaration().name));
    assert_eq!(groups.collect::<std::collections::HashSet<u16>>().len(), all.len());
}
