//! Floating addresses: of the nodes that other features nominate, one answers ARP or NDP for each address.

mod elector;
mod keeper;
mod link_election;
mod report;
mod routers;
mod tables;
mod wire;

use anyhow::Result;
use async_trait::async_trait;
use nodeweir_kernel::Nftables;
use nodeweir_kernel::floating::{FloatingTable, TABLE};

use self::report::Observations;
use crate::declaration::examination::{Assessment, ok, warning};
use crate::declaration::explanation::{Stage, Step};
use crate::declaration::{Cleanup, Declaration, Examination, Feature, Running, Section};
use crate::options::{Flags, Options, Span};
use crate::runtime::Runtime;
use crate::sources::{Facts, Readiness, Sources};

#[derive(clap::Args)]
#[command(next_help_heading = "Floating addresses")]
pub struct FloatingAddresses {
    /// How long a node whose agent is down keeps its addresses, before this one takes them
    #[arg(long, value_name = "DURATION", default_value = "5m")]
    floating_address_grace: Span,
    #[arg(skip)]
    observations: Observations,
}

impl Feature for FloatingAddresses {
    fn declaration(&self) -> Declaration {
        Declaration {
            tables: &[tables::SPEC],
            status_keys: &["floatingAddresses"],
            ..Declaration::named("floating-addresses")
        }
    }

    fn is_on(&self, flags: &Flags) -> bool {
        flags.has_edge()
    }

    fn publish(&self, facts: &Facts) {
        facts.answered_addresses.publish(None, Readiness::Ready);
    }

    fn start(&self, options: &Options, runtime: &Runtime, sources: &Sources) -> Result<Box<dyn Running>> {
        keeper::start(self.floating_address_grace.0, self.observations.clone(), options, runtime, sources)?;
        let measured = self.observations.clone();
        runtime.metrics.on_scrape(move || measured.samples());
        Ok(Box::new(Started { observations: self.observations.clone() }))
    }

    fn examine(&self, _: &Options, _: &Facts, examination: &mut Examination) {
        examination.check("floating-addresses", || self.observations.assess());
        if !self.observations.is_empty() {
            examination.check("arp-table", arp_table);
        }
    }

    fn clean_up(&self, cleanup: &mut Cleanup) {
        cleanup.netlink_step(|netlink| {
            let mut removed = Vec::new();
            for (link, address) in netlink.answered_addresses()? {
                netlink.stop_answering(link, address)?;
                removed.push(format!("floating address {address}"));
            }
            for address in netlink.diverted_addresses()? {
                netlink.stop_diverting(address)?;
                removed.push(format!("route to {address}"));
            }
            let rules = netlink.steer_replies(&[], &[].into())?;
            removed.extend((rules > 0).then(|| "routing rules for floating addresses' replies".into()));
            Ok(removed)
        });
        let nftables = cleanup.nftables;
        cleanup
            .step(|| Ok(FloatingTable::remove_arp_table(nftables)?.then(|| format!("nftables table {TABLE} (ARP)"))));
    }
}

fn arp_table() -> Result<Assessment> {
    match FloatingTable::is_supported(&Nftables::open()?) {
        Ok(()) => ok("the kernel can stop answering for an address while the agent is down"),
        Err(error) => warning(
            format!("while this agent is down, no other node can take its IPv4 addresses: {error}"),
            "use a kernel with CONFIG_NF_TABLES_ARP",
        ),
    }
}

struct Started {
    observations: Observations,
}

#[async_trait]
impl Running for Started {
    fn status(&self) -> Result<Vec<Section>> {
        Ok(vec![Section::of(&self.observations.rows())?])
    }

    fn steps(&self) -> Vec<Step> {
        let observations = self.observations.clone();
        vec![Step::new(Stage::Link, move |journey| {
            journey.frontends.iter_mut().for_each(|frontend| observations.explain(frontend));
            Ok(())
        })]
    }
}
