//! Follows a packet of each kind of our traffic through the firewalls' rules.

use anyhow::Result;
use nodeweir_kernel::Nftables;
use nodeweir_kernel::firewalls::{self, Backend};
use nodeweir_link::packet_path;
use nodeweir_model::firewall::{Block, Ruleset};

use super::traffic::{self, Traffic};
use crate::options::Options;
use crate::runtime::firewall::ProbedOpening;
use crate::sources::Facts;

/// Calls `found` for each packet that a firewall stops.
pub fn for_each(
    options: &Options,
    facts: &Facts,
    openings: &[ProbedOpening],
    mut found: impl FnMut(&Backend, &Ruleset, &Traffic, &Block),
) -> Result<()> {
    let nftables = Nftables::open()?;
    for family in packet_path::families() {
        let traffic = traffic::of(openings, options, facts, family)?;
        for (backend, ruleset) in firewalls::all(&nftables, family)? {
            for (traffic, block) in traffic.iter().filter_map(|it| Some((it, ruleset.blocks(&it.packet)?))) {
                found(&backend, &ruleset, traffic, &block);
            }
        }
    }
    Ok(())
}
