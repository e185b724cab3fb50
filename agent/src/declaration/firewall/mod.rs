//! `doctor`'s check of firewalls.

mod advice;
mod blocks;
mod traffic;
pub mod watch;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use nodeweir_kernel::firewalls::Backend;

use super::examination::{Assessment, fault, ok, warning};
use crate::options::Options;
use crate::runtime::firewall::ProbedOpening;
use crate::sources::Facts;

/// The most commands that one finding spells out. There can be an opening for each of thousands of ports.
const SHOWN_COMMANDS: usize = 20;

pub fn check(options: &Options, facts: &Facts, openings: &[ProbedOpening]) -> Result<Assessment> {
    let mut is_certain = false;
    let mut is_iptables = false;
    // Each rule that blocks, with what it blocks.
    let mut rules = BTreeMap::<_, BTreeSet<_>>::new();
    let mut commands = Vec::new();
    blocks::for_each(options, facts, openings, |backend, ruleset, traffic, block| {
        is_certain |= block.is_certain;
        rules.entry(advice::rule(backend, ruleset, traffic.packet.family, block)).or_default().insert(traffic.what);
        is_iptables |= !matches!(backend, Backend::Nftables { .. });
        let command = format!("`{}`", advice::command(backend, ruleset, traffic, block));
        if !commands.contains(&command) {
            commands.push(command);
        }
    })?;
    if rules.is_empty() {
        return ok("no firewall blocks our traffic");
    }
    let finding =
        |(rule, kinds): (String, BTreeSet<&str>)| format!("{rule} blocks {}", Vec::from_iter(kinds).join(", "));
    let findings: Vec<_> = rules.into_iter().map(finding).collect();
    let mut fix = format!("run {}", commands[..commands.len().min(SHOWN_COMMANDS)].join(" and "));
    if commands.len() > SHOWN_COMMANDS {
        fix += &format!(", and then doctor again for {} more", commands.len() - SHOWN_COMMANDS);
    }
    if is_iptables && !options.opens_firewall {
        fix += "; or give the agent --open-firewall (the chart's openFirewall), which keeps iptables open after a \
                reboot too";
    }
    match is_certain {
        true => fault(findings.join("; "), &fix),
        false => warning(findings.join("; ") + ", unless an earlier rule that doctor cannot read accepts them", &fix),
    }
}
