//! Egress addresses: the pods that an EgressAddress selects leave the cluster through one node, with that address.

mod admission;
mod api;
mod backstop;
mod cluster;
mod connections;
mod explain;
mod inputs;
mod keeper;
mod line;
mod memory;
mod openings;
mod pods;
mod report;
mod stance;
mod status;
mod talks;
mod writer;

use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use nodeweir_cni::agent::Request;
use nodeweir_kernel::bpf::{Backstop, BackstopProgram};
use nodeweir_link::packet_path::snat;
use tokio::runtime::Handle;
use tokio::sync::watch;

use self::backstop::EgressBackstop;
use self::keeper::{Keeper, Surroundings};
use self::memory::Memory;
use self::openings::Openings;
use self::report::Overview;
use self::status::Findings;
use self::writer::Writer;
use crate::declaration::explanation::{Stage, Step};
use crate::declaration::{Cleanup, Declaration, Examination, Feature, Flow, Running, Section};
use crate::options::{Flags, Options};
use crate::runtime::threads::lock;
use crate::runtime::{Runtime, Worker};
use crate::sources::api::{Need, queries};
use crate::sources::{Facts, Readiness, Sources};

#[derive(clap::Args)]
pub struct EgressAddresses {
    #[arg(skip)]
    keeper: Mutex<Option<Worker<Keeper>>>,
}

impl Feature for EgressAddresses {
    fn declaration(&self) -> Declaration {
        Declaration {
            tables: &[writer::TABLE],
            openings: &[openings::PORTS, openings::TUNNEL],
            drops: Some(nodeweir_kernel::egress::DROPS),
            pins: Some(Backstop::EGRESS_PINS),
            status_keys: &["egressAddresses"],
            ..Declaration::named("egress-addresses")
        }
    }

    fn is_on(&self, flags: &Flags) -> bool {
        flags.egress_addresses
    }

    fn publish(&self, facts: &Facts) {
        facts.egress_offers.publish(Arc::default(), Readiness::Pending);
    }

    fn validate(&self, options: &Options, facts: &Facts) -> Result<()> {
        ensure!(
            !self.is_on(&options.flags) || facts.pod_network.is_published(),
            "--egress-addresses needs --pod-network, since only our plugin holds a new pod back until it has its rules"
        );
        Ok(())
    }

    fn start(&self, options: &Options, runtime: &Runtime, sources: &Sources) -> Result<Box<dyn Running>> {
        let folders = &options.flags.folders;
        let (keeper, pending) = runtime.worker::<Keeper>("egress-addresses");
        let (need, is_needed) = watch::channel(Need::NotYet);
        inputs::follow(&options.node_name, is_needed, sources, &keeper);
        let memory = Memory::start(&folders.state_dir, runtime)?;
        let table = runtime.table(writer::TABLE, &keeper, |this: &mut Keeper| &mut this.writer.table);
        let backstop = EgressBackstop::new(options.flags.bpf_hook(), folders.bpf_dir.clone());
        let writer = Writer::new(table, backstop, memory.gateways())?;
        let told = keeper.clone();
        let surroundings = Surroundings {
            nodes: sources.nodes.clone(),
            pod_network: sources.facts.pod_network.get().context("the pod network has not started")?,
            cluster_ranges: options.proxy.cluster_ranges.clone(),
            sync_period: runtime.sync_period,
            offers: sources.facts.egress_offers.clone(),
            need,
            tasks: Handle::current(),
            listener: Arc::new(move |from, messages| told.tell(move |this| this.hear(from, messages))),
        };
        let findings = Findings::start(&sources.api, runtime)?;
        let openings = Openings::new(runtime.firewall.clone());
        pending.start(Keeper::new(&options.node_name, writer, memory, findings, openings, surroundings))?;
        keeper.tell(Keeper::resume);
        let measured = keeper.clone();
        runtime.metrics.on_scrape(move || overview(&measured).map(|it| it.samples()).unwrap_or_default());
        *lock(&self.keeper) = Some(keeper.clone());
        Ok(Box::new(Started { keeper }))
    }

    fn examine(&self, options: &Options, _: &Facts, examination: &mut Examination) {
        examination.must_list(api::query());
        examination.must_list(queries::local_pods(&options.node_name));
        examination.must_list(queries::namespaces());
        if let Some(keeper) = lock(&self.keeper).clone() {
            examination.check("egress-addresses", || overview(&keeper)?.assess());
        }
    }

    fn clean_up(&self, cleanup: &mut Cleanup) {
        cleanup.file(cleanup.folders.state_dir.join(nodeweir_cni::EGRESS_FILE));
        cleanup.backstop(Backstop::EGRESS_PINS, BackstopProgram::OF_EGRESS);
        cleanup.netlink_step(|netlink| Ok(netlink.remove_egress_paths()?));
        let announcer = cleanup.nftables.announcer();
        cleanup.step(|| connections::end_all(announcer).map(|()| None));
    }
}

fn overview(keeper: &Worker<Keeper>) -> Result<Overview> {
    keeper.ask_blocking(|keeper| Overview::of(keeper))
}

struct Started {
    keeper: Worker<Keeper>,
}

#[async_trait]
impl Running for Started {
    async fn serve_plugin(&self, request: &Request) -> Result<()> {
        let Request::Admit { addresses } = request else { return Ok(()) };
        admission::admit(&self.keeper, addresses).await
    }

    fn status(&self) -> Result<Vec<Section>> {
        Ok(vec![Section::of(&overview(&self.keeper)?.rows)?])
    }

    async fn describe(&self, flows: Vec<Flow>) -> Vec<Flow> {
        self.keeper.ask(|keeper| explain::describe(flows, keeper)).await
    }

    fn steps(&self) -> Vec<Step> {
        vec![Step::on_worker(Stage::Postrouting(snat::EGRESS), &self.keeper, explain::step)]
    }
}
