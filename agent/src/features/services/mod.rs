//! The Service proxy.

mod explain;
mod flows;
mod health_checks;
mod listeners;
mod localhost;
mod memory;
mod metrics;
mod served;
mod sync;
mod tables;
mod takeover;
mod view;

use anyhow::Result;
use async_trait::async_trait;
use nodeweir_kernel::kube_proxy_leftovers::ipvs_mode;
use nodeweir_kernel::services::ServiceTable;
use nodeweir_kernel::{Nftables, kube_proxy_leftovers};
use nodeweir_link::packet_path;
use nodeweir_model::firewall::{Hook, JumpPosition, Opening, OpeningChain, Packet};

use self::sync::Syncer;
use crate::declaration::examination::{Assessment, fault, ok, warning};
use crate::declaration::explanation::Step;
use crate::declaration::{Cleanup, Declaration, Examination, Feature, Flow, Running, checks};
use crate::options::{Flags, Options};
use crate::runtime::firewall::ProbedOpening;
use crate::runtime::{Firewall, Runtime, Worker};
use crate::sources::api::queries;
use crate::sources::facts::ServiceProxy;
use crate::sources::{Facts, Readiness, Sources};

const OPENINGS: OpeningChain =
    OpeningChain { name: "NODEWEIR-SERVICES", hook: Hook::Forward, place: JumpPosition::First };

#[derive(clap::Args)]
pub struct Services;

impl Feature for Services {
    fn declaration(&self) -> Declaration {
        Declaration {
            tables: &[tables::TABLE],
            openings: &[OPENINGS, health_checks::OPENINGS],
            drops: Some(nodeweir_kernel::services::DROPS),
            explain_keys: explain::KEYS,
            ..Declaration::named("services")
        }
    }

    fn is_on(&self, flags: &Flags) -> bool {
        flags.services
    }

    fn publish(&self, facts: &Facts) {
        facts.service_proxy.publish(ServiceProxy, Readiness::Ready);
        facts.lost_addresses.publish(Default::default(), Readiness::Ready);
        facts.served_addresses.publish(Default::default(), Readiness::Pending);
    }

    fn start(&self, options: &Options, runtime: &Runtime, sources: &Sources) -> Result<Box<dyn Running>> {
        Ok(Box::new(Started { syncer: sync::start(options, runtime, sources)? }))
    }

    fn open_firewall(&self, options: &Options, firewall: &Firewall) {
        let mark = options.proxy.masquerade_mark;
        let answers = ProbedOpening::new(Opening::Established, "Services' answers", |node| {
            Ok(node.has_pods.then(|| Packet { is_established: true, is_translated: true, ..node.outbound() }))
        });
        let node_ports = ProbedOpening::new(Opening::Marked(mark), "NodePorts", move |node| {
            Ok(node.has_pods.then(|| Packet { mark, is_translated: true, ..node.inbound() }))
        });
        firewall.open(OPENINGS, vec![answers, node_ports]);
    }

    fn steps_while_off(&self) -> Vec<Step> {
        explain::steps_while_off()
    }

    fn examine(&self, options: &Options, _: &Facts, examination: &mut Examination) {
        checks::forwards(&options.proxy.cluster_ranges, examination);
        examination.check("rival-proxy", kube_proxy_rules);
        examination.check("schedulers", schedulers);
        examination.must_list(queries::services());
        examination.must_list(queries::slices(&options.node_name));
    }

    fn clean_up(&self, cleanup: &mut Cleanup) {
        cleanup.file(cleanup.folders.state_dir.join(memory::FILE));
    }
}

fn kube_proxy_rules() -> Result<Assessment> {
    let nftables = Nftables::open()?;
    let found = packet_path::families().map(|family| kube_proxy_leftovers::find(&nftables, family));
    match &found.collect::<Result<Vec<_>, _>>()?.concat()[..] {
        [] if ipvs_mode::is_present()? => warning(
            format!("kube-proxy's IPVS mode has left {}", ipvs_mode::LINK),
            "let the agent run, which removes it when the last connection in `ipvsadm -Lnc` has ended",
        ),
        [] => ok("no rules of kube-proxy"),
        tables => fault(
            format!("kube-proxy has rules in {}", tables.join(", ")),
            "stop kube-proxy and then start the agent, which removes them; or give the agent --services=false \
             (the chart's services.enabled)",
        ),
    }
}

fn schedulers() -> Result<Assessment> {
    let nftables = Nftables::open()?;
    match packet_path::families().try_for_each(|family| ServiceTable::can_schedule(&nftables, family)) {
        Ok(()) => ok("the kernel has what schedulers and affinity need"),
        Err(error) => warning(
            format!("Services that hash their clients would be refused: {error}"),
            "use a kernel with the module nft_hash",
        ),
    }
}

struct Started {
    syncer: Worker<Syncer>,
}

#[async_trait]
impl Running for Started {
    async fn describe(&self, flows: Vec<Flow>) -> Vec<Flow> {
        self.syncer.ask(|syncer| flows::describe(flows, &syncer.view.planner)).await
    }

    fn steps(&self) -> Vec<Step> {
        explain::steps(&self.syncer)
    }
}
