//! The fast path: eBPF forwards the packets of established flows, as the stack has just forwarded one of theirs.

mod admission;
mod checks;
mod chores;
mod explain;
mod forwarded;
mod invalidation;
mod links;
mod old_sysctls;
mod removal;
mod status;

use std::sync::Arc;

use anyhow::{Context, Result};
use async_trait::async_trait;
use nodeweir_kernel::Nftables;
use nodeweir_kernel::bpf::{self, FlowCache};
use nodeweir_link::packet_path;
use tracing::warn;

use self::checks::{Condition, Observed};
use self::status::CacheStatus;
use crate::declaration::examination::ok;
use crate::declaration::explanation::{Frontends, Question};
use crate::declaration::{Cleanup, Declaration, Examination, Feature, Running, Section};
use crate::options::{Conntrack, Flags, Options};
use crate::runtime::threads::{self, lock};
use crate::runtime::{Runtime, presence};
use crate::sources::Sources;

const NAME: &str = "fast-path";

#[derive(clap::Args)]
pub struct FastPath {
    #[arg(skip)]
    observed: Observed,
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

    fn is_on(&self, flags: &Flags) -> bool {
        flags.fast_path
    }

    fn prepare_node(&self, options: &Options, nftables: &Nftables) -> Result<()> {
        let is_ours = options.flags.fast_path && !options.flags.init_only;
        if !is_ours && presence::runs(&self.declaration().signs(&options.flags.folders.state_dir)) {
            return Ok(());
        }
        old_sysctls::put_back(nftables, &options.configuration.conntrack)?;
        old_sysctls::finish_later()
    }

    fn start(&self, options: &Options, runtime: &Runtime, sources: &mut Sources) -> Result<Box<dyn Running>> {
        let flags = &options.flags;
        let mut unavailable: fn(String) -> Condition = Condition::Unavailable;
        let mut start = || {
            tables_are_supported(&runtime.nftables)?;
            bpf::prepare(&flags.folders.bpf_dir).inspect_err(|_| unavailable = Condition::NoPlaceForPins)?;
            let (cache, candidates) = FlowCache::load(&flags.folders.bpf_dir, flags.vxlan_port)?;
            let cache = Arc::new(cache);
            chores::start(cache.clone(), runtime)?;
            admission::start(cache.clone(), candidates)?;
            let worker = links::start(cache.clone(), flags, self.observed.clone(), runtime, sources)?;
            invalidation::start(cache.clone(), worker, runtime).map(|()| cache)
        };
        let cache = start().inspect_err(|error| {
            *lock(&self.observed) = Some(unavailable(format!("{error:#}")));
            // Nothing would tell an earlier agent's programs of a change.
            let mut cleanup = Cleanup::new(flags, &runtime.nftables, false);
            self.clean_up(&mut cleanup);
            self.declaration().remove_from_kernel(&mut cleanup);
        });
        let cache = cache.context("packets take the ordinary path")?;
        let measured = cache.clone();
        runtime.metrics.on_scrape(move || CacheStatus::read(&measured).iter().flat_map(CacheStatus::samples).collect());
        Ok(Box::new(Started(cache)))
    }

    fn examine(&self, _: &Options, examination: &mut Examination) {
        // Without a running agent, nothing has been observed.
        let condition = lock(&self.observed).clone().unwrap_or_else(|| {
            let tried =
                Nftables::open().and_then(|it| tables_are_supported(&it)).and_then(|()| FlowCache::is_supported());
            tried.map_or_else(|error| Condition::Unavailable(error.to_string()), |()| Condition::Possible)
        });
        examination.check(NAME, || checks::assess(&condition));
    }

    fn examine_while_off(&self, options: &Options, examination: &mut Examination) {
        if options.flags.pod_network {
            examination.check(NAME, || ok("off, since the agent runs without --fast-path"));
        }
    }

    fn clean_up(&self, cleanup: &mut Cleanup) {
        let bpf_dir = &cleanup.folders.bpf_dir;
        cleanup.step(|| removal::hand_back_connections(bpf_dir).map(|()| None));
        cleanup.netlink_step(removal::detach_all);
        // An agent has done this at its start, with its own flags.
        if cleanup.is_uninstall {
            let nftables = cleanup.nftables;
            cleanup.step(|| old_sysctls::put_back(nftables, &Conntrack::default()).map(|()| None));
            cleanup.step(|| old_sysctls::finish_now().map(|()| None));
        }
    }
}

fn tables_are_supported(nftables: &Nftables) -> Result<(), nodeweir_kernel::Error> {
    packet_path::families().try_for_each(|family| nodeweir_kernel::fast_path::is_supported(nftables, family))
}

struct Started(Arc<FlowCache>);

#[async_trait]
impl Running for Started {
    fn status(&self) -> Result<Vec<Section>> {
        Ok(vec![Section::of(&[CacheStatus::read(&self.0)?])?])
    }

    async fn explain(&self, question: &Question, mut frontends: Frontends) -> Result<Frontends> {
        let cache = self.0.clone();
        let flows = threads::blocking(move || Ok(cache.flows()?)).await?;
        frontends.iter_mut().flatten().for_each(|frontend| explain::add(frontend, question, &flows));
        Ok(frontends)
    }

    /// The next agent may lack the fast path, its pins or the right to read them.
    async fn stop(&self) {
        let cache = self.0.clone();
        threads::blocking(move || Ok(cache.close()?)).await.unwrap_or_else(|error| warn!("{error:#}"));
    }
}
