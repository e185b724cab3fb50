//! Node-local DNS: pods' queries go to the node's cache while it works, and to the cluster DNS while it does not.

mod explain;
mod links;
mod probe;
mod program;
mod status;
mod steering;

use std::net::IpAddr;

use anyhow::{Context, Result};
use async_trait::async_trait;
use nodeweir_kernel::bpf::DnsProgram;
use nodeweir_model::firewall::{Hook, Opening, OpeningChain, Place};
use prometheus_client::metrics::counter::Counter;

use self::program::Program;
use self::status::CacheStatus;
use crate::declaration::explanation::{Frontends, Question};
use crate::declaration::{Cleanup, Declaration, Examination, Feature, Running, Section};
use crate::options::{Flags, Options};
use crate::runtime::metrics::By;
use crate::runtime::{Runtime, threads};
use crate::sources::Sources;
use crate::sources::api::queries;

const OPENINGS: OpeningChain = OpeningChain { name: "NODEWEIR-DNS", hook: Hook::Input, place: Place::Last };

#[derive(clap::Args)]
pub struct Dns;

impl Feature for Dns {
    fn declaration(&self) -> Declaration {
        Declaration {
            tables: &[steering::TABLE],
            openings: &[OPENINGS],
            pins: Some(DnsProgram::PINS),
            status_keys: &["dns"],
            is_essential: false,
            ..Declaration::named("dns")
        }
    }

    fn is_on(&self, flags: &Flags) -> bool {
        flags.dns.is_on()
    }

    fn start(&self, options: &Options, runtime: &Runtime, sources: &mut Sources) -> Result<Box<dyn Running>> {
        let flags = &options.flags;
        // Without the program nothing is marked, so the cluster DNS gets every query.
        let program = program::load(&flags.folders.bpf_dir).context("pods use the cluster DNS directly")?;
        runtime.firewall.open(OPENINGS, vec![Opening::Marked(flags.dns.mark())]);
        steering::start(flags.dns.clone(), program.clone(), runtime, sources)?;
        links::start(flags.bpf_hook(), program.clone(), runtime, sources)?;
        let failovers: By<2, Counter> =
            runtime.metrics.add("nodeweir_dns_failovers", "Times that queries left the DNS cache");
        for &cache in &flags.dns.caches {
            let program = program.clone();
            let failovers = failovers.clone();
            threads::spawn("dns-probe", move || probe::keep_probing(cache, &program, &failovers))?;
        }
        let started = Started { caches: flags.dns.caches.clone(), program };
        let measured = started.clone();
        runtime.metrics.on_scrape(move || measured.caches().iter().flat_map(CacheStatus::samples).collect());
        Ok(Box::new(started))
    }

    fn examine(&self, options: &Options, examination: &mut Examination) {
        examination.must_list(queries::cluster_dns_service(&options.flags.dns.cluster_dns_service));
    }

    fn clean_up(&self, cleanup: &mut Cleanup) {
        cleanup.netlink_step(|netlink| {
            // This removes clsact filters. A tcx attachment ends when its pin is removed.
            netlink.links()?.iter().filter(|link| link.kind == "veth").for_each(|link| DnsProgram::detach(&link.name));
            Ok(Vec::new())
        });
        // When the feature is only turned off, the cache may still be listening on its address.
        if cleanup.is_uninstall {
            cleanup.passive_addresses(|_| true);
        }
    }
}

#[derive(Clone)]
struct Started {
    caches: Vec<IpAddr>,
    program: Program,
}

impl Started {
    fn caches(&self) -> Vec<CacheStatus> {
        self.caches.iter().map(|&cache| CacheStatus::read(cache, &threads::lock(&self.program))).collect()
    }
}

#[async_trait]
impl Running for Started {
    fn status(&self) -> Result<Vec<Section>> {
        Ok(vec![Section::of(&self.caches())?])
    }

    async fn explain(&self, question: &Question, mut frontends: Frontends) -> Result<Frontends> {
        let Self { caches, program } = self.clone();
        let question = question.clone();
        threads::blocking(move || {
            let program = threads::lock(&program);
            frontends.iter_mut().flatten().for_each(|frontend| explain::add(frontend, &question, &caches, &program));
            Ok(frontends)
        })
        .await
    }
}
