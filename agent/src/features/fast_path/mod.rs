//! The fast path: eBPF forwards the packets of established flows, as the stack has just forwarded one of theirs.

mod admission;
mod assurance;
mod blind_spots;
mod checks;
mod explain;
mod forwarded;
mod heartbeat;
mod invalidation;
mod lifetimes;
mod links;
mod old_sysctls;
mod removal;
mod status;
mod tunnels;
mod upkeep;

use std::sync::Arc;

use anyhow::{Context, Error, Result, ensure};
use async_trait::async_trait;
use nodeweir_kernel::Nftables;
use nodeweir_kernel::bpf::{self, FlowCache};
use nodeweir_link::packet_path;
use tracing::warn;

use self::assurance::SharedAssurance;
use self::checks::{Availability, Observed};
use self::status::CacheStatus;
use crate::declaration::examination::ok;
use crate::declaration::explanation::{Stage, Step};
use crate::declaration::{Cleanup, Declaration, Examination, Feature, Occasion, Running, Section};
use crate::options::{Conntrack, Flags, Options, Switch};
use crate::runtime::threads::{self, lock};
use crate::runtime::{Runtime, presence};
use crate::sources::{Facts, Sources};

const NAME: &str = "fast-path";

#[derive(clap::Args)]
#[command(next_help_heading = "Pod network")]
pub struct FastPath {
    /// Forward the packets of established flows in eBPF; needs --pod-network
    #[arg(long, switch = false)]
    fast_path: bool,
    #[arg(skip)]
    observed: Observed,
    #[arg(skip)]
    assurance: SharedAssurance,
}

impl Feature for FastPath {
    fn declaration(&self) -> Declaration {
        Declaration {
            tables: &[links::TABLE],
            pins: Some(FlowCache::PINS),
            status_keys: &["fastPath"],
            is_essential: false,
            ..Declaration::named(NAME)
        }
    }

    fn is_on(&self, _: &Flags) -> bool {
        self.fast_path
    }

    fn validate(&self, _: &Options, facts: &Facts) -> Result<()> {
        ensure!(!self.fast_path || facts.pod_network.is_published(), "--fast-path: it needs --pod-network");
        Ok(())
    }

    fn prepare_node(&self, options: &Options, nftables: &Nftables) -> Result<()> {
        let is_ours = self.fast_path && !options.flags.init_only;
        if !is_ours && presence::runs(NAME) {
            return Ok(());
        }
        old_sysctls::put_back(nftables, &options.configuration.conntrack)?;
        old_sysctls::finish_later()
    }

    fn start(&self, options: &Options, runtime: &Runtime, sources: &Sources) -> Result<Box<dyn Running>> {
        let cache = self.start_cache(&options.flags, runtime, sources).context("packets take the ordinary path")?;
        let measured = cache.clone();
        let assurance = self.assurance.clone();
        runtime.metrics.on_scrape(move || {
            CacheStatus::estimate(&measured, &assurance).iter().flat_map(CacheStatus::samples).collect()
        });
        Ok(Box::new(Started { cache, assurance: self.assurance.clone() }))
    }

    fn examine(&self, _: &Options, _: &Facts, examination: &mut Examination) {
        // Without a running agent, nothing has been observed.
        let availability = lock(&self.observed).clone().unwrap_or_else(|| {
            let tried =
                Nftables::open().and_then(|it| tables_are_supported(&it)).and_then(|()| FlowCache::is_supported());
            tried.map_or_else(|error| Availability::after(&error.into()), |()| Availability::Possible)
        });
        let assurance = lock(&self.assurance).clone();
        examination.check(NAME, || checks::assess(&availability, &assurance));
    }

    fn examine_while_off(&self, facts: &Facts, examination: &mut Examination) {
        if facts.pod_network.is_published() {
            examination.check(NAME, || ok("off, since the agent runs without --fast-path"));
        }
    }

    fn clean_up(&self, cleanup: &mut Cleanup) {
        let bpf_dir = &cleanup.folders.bpf_dir;
        cleanup.step(|| removal::hand_back_connections(bpf_dir).map(|()| None));
        cleanup.netlink_step(removal::detach_all);
        // An agent has done this at its start, with its own flags.
        if cleanup.occasion == Occasion::Uninstall {
            let nftables = cleanup.nftables;
            cleanup.step(|| old_sysctls::put_back(nftables, &Conntrack::default()).map(|()| None));
            cleanup.step(|| old_sysctls::finish_now().map(|()| None));
        }
    }
}

impl FastPath {
    fn start_cache(&self, flags: &Flags, runtime: &Runtime, sources: &Sources) -> Result<Arc<FlowCache>> {
        let bpf_dir = &flags.folders.bpf_dir;
        // Read first, since a load that fails halfway leaves the same pins as an agent that was killed.
        let was_left_open = FlowCache::is_left_open(bpf_dir);
        let give_up = |error: Error| {
            *lock(&self.observed) = Some(Availability::after(&error));
            // Nothing would tell an earlier agent's programs of a change.
            let mut cleanup = Cleanup::new(flags, &runtime.nftables, Occasion::FeatureOff);
            if was_left_open {
                cleanup.step(|| removal::hand_back_connections(bpf_dir).map(|()| None));
            }
            cleanup.netlink_step(removal::detach_all);
            self.declaration().remove_from_kernel(&mut cleanup);
            error
        };
        tables_are_supported(&runtime.nftables).map_err(|error| give_up(error.into()))?;
        bpf::prepare(bpf_dir).map_err(|error| give_up(error.into()))?;
        self.start_workers(flags, runtime, sources).map_err(give_up)
    }

    fn start_workers(&self, flags: &Flags, runtime: &Runtime, sources: &Sources) -> Result<Arc<FlowCache>> {
        let network = sources.facts.pod_network.get().context("there is no pod network")?;
        let (cache, candidates) = FlowCache::load(&flags.folders.bpf_dir, network.tunnel_port)?;
        let cache = Arc::new(cache);
        upkeep::start(cache.clone(), runtime)?;
        admission::start(cache.clone(), candidates, runtime)?;
        let links = links::start(cache.clone(), flags.bpf_hook(), self.observed.clone(), runtime, sources)?;
        let invalidator = invalidation::start(cache.clone(), links, runtime)?;
        heartbeat::start(cache.clone(), invalidator, self.assurance.clone(), runtime)?;
        Ok(cache)
    }
}

fn tables_are_supported(nftables: &Nftables) -> Result<(), nodeweir_kernel::Error> {
    packet_path::families().try_for_each(|family| nodeweir_kernel::fast_path::is_supported(nftables, family))
}

struct Started {
    cache: Arc<FlowCache>,
    assurance: SharedAssurance,
}

#[async_trait]
impl Running for Started {
    fn status(&self) -> Result<Vec<Section>> {
        Ok(vec![Section::of(&[CacheStatus::read(&self.cache, &self.assurance)?])?])
    }

    fn steps(&self) -> Vec<Step> {
        let cache = self.cache.clone();
        vec![Step::new(Stage::Link, move |journey| {
            let flows = cache.flows()?;
            for frontend in &mut journey.frontends {
                explain::add(frontend, &journey.question, &flows);
            }
            Ok(())
        })]
    }

    /// The next agent may lack the fast path, its pins or the right to read them.
    async fn stop(&self) {
        let cache = self.cache.clone();
        threads::blocking(move || Ok(cache.close()?)).await.unwrap_or_else(|error| warn!("{error:#}"));
    }
}
