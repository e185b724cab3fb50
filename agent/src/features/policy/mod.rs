//! NetworkPolicy and ClusterNetworkPolicy, decided in the kernel.

mod checks;
mod enforcer;
mod explain;
mod flows;
mod forwarder;
mod inputs;
mod reports;
mod steering;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use async_trait::async_trait;
use nodeweir_cni::agent::Request;
use nodeweir_kernel::conntrack::Conntrack;
use nodeweir_kernel::policy::{PolicyTable, Settings};
use nodeweir_link::{Netlink, packet_path};
use nodeweir_model::Family;
use nodeweir_model::services::Name;
use tokio::sync::oneshot;

use self::enforcer::{Arrival, Enforcer};
use self::explain::Explainer;
use self::forwarder::Relay;
use self::reports::{Figures, Reports};
use self::steering::Steering;
use crate::declaration::explanation::{Frontends, Question};
use crate::declaration::{Cleanup, Declaration, Examination, Feature, Flow, Running, Section};
use crate::options::{Flags, Options, Span, Switch};
use crate::runtime::{Runtime, Verdicts, Worker, threads};
use crate::sources::Sources;

/// How long a new pod waits for our pod watch to catch up with the kubelet's.
const ADMISSION_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(next_help_heading = "Policy")]
pub struct PolicyEnforcement {
    /// Obey nodeweir.io/mode: audit on NetworkPolicies, with which whoever may annotate one can switch it off
    #[arg(long, switch = false)]
    allow_network_policy_audit: bool,
    /// How long after its TTL a pod may still connect to an address that it has learnt for a domain name
    #[arg(long, value_name = "DURATION", default_value = "30s")]
    domain_name_grace: Span,
}

impl Feature for PolicyEnforcement {
    fn declaration(&self) -> Declaration {
        Declaration {
            tables: &[enforcer::TABLE, steering::TABLE],
            openings: &[steering::OPENINGS],
            drops: Some(nodeweir_kernel::policy::DROPS),
            status_keys: &["policies"],
            ..Declaration::named("network-policy")
        }
    }

    fn is_on(&self, flags: &Flags) -> bool {
        flags.network_policy
    }

    fn start(&self, options: &Options, runtime: &Runtime, sources: &mut Sources) -> Result<Box<dyn Running>> {
        let (flags, (enforcer, pending)) = (&options.flags, runtime.worker::<Enforcer>("network-policy"));
        inputs::follow(options, self.allow_network_policy_audit, sources, &enforcer);
        let learner = enforcer.clone();
        let steering = Steering::new(
            flags.dns.clone(),
            runtime.table(steering::TABLE, &enforcer, |it| &mut it.steering.table),
            Relay::new(&runtime.metrics, move |lesson| learner.tell(|enforcer| enforcer.learn(lesson))),
            runtime.firewall.clone(),
        );
        let settings = Settings {
            dns_mark: flags.dns.is_on().then(|| flags.dns.mark()),
            checks_sources: !flags.pod_network,
            has_labels: PolicyTable::has_labels(&runtime.nftables),
        };
        let (table, reports) = (
            runtime.table(enforcer::TABLE, &enforcer, |it| &mut it.table),
            Reports::new(runtime, sources.api.events.clone()),
        );
        let figures = reports.figures.clone();
        pending.start(Enforcer::new(settings, self.domain_name_grace.0, table, steering, reports))?;
        Ok(Box::new(Started { enforcer, figures, verdicts: runtime.verdicts.clone() }))
    }

    fn examine(&self, options: &Options, examination: &mut Examination) {
        inputs::examine(options, examination);
        checks::examine(examination);
    }

    fn clean_up(&self, cleanup: &mut Cleanup) {
        cleanup.passive_addresses(|ip| ip == packet_path::forwarder(Family::of(ip)).ip());
    }
}

struct Started {
    enforcer: Worker<Enforcer>,
    figures: Figures,
    verdicts: Verdicts,
}

#[async_trait]
impl Running for Started {
    /// On ADD, waits until the new pod has its rules, and nothing remains of the previous pod with its addresses.
    async fn serve_plugin(&self, request: &Request) -> Result<()> {
        let Request::Admit { addresses } = request.clone() else { return Ok(()) };
        let (admitted, outcome) = oneshot::channel();
        let arrival = Arrival { addresses: addresses.clone(), admitted };
        self.enforcer.tell(|enforcer| enforcer.expect(arrival));
        match tokio::time::timeout(ADMISSION_TIMEOUT, outcome).await {
            Ok(outcome) => outcome??,
            Err(_) => return Err(anyhow!(self.enforcer.ask(|enforcer| enforcer.why_pods_wait()).await)),
        }
        // Delete the previous pod's conntrack entries, or packets of its connections would pass as replies.
        threads::blocking(move || addresses.iter().try_for_each(|&ip| Ok(Conntrack::open()?.forget(ip).map(drop)?)))
            .await
            .inspect(|()| self.verdicts.changed())
    }

    fn status(&self) -> Result<Vec<Section>> {
        Ok(vec![Section::of(&self.figures.statuses())?])
    }

    async fn addresses_of(&self, pod: &Name) -> Vec<IpAddr> {
        let pod = pod.clone();
        self.enforcer.ask(move |enforcer| enforcer.planner.addresses_of(&pod)).await
    }

    async fn pods_at(&self, addresses: &BTreeSet<IpAddr>) -> Vec<(IpAddr, Name)> {
        let addresses = addresses.clone().into_iter();
        self.enforcer.ask(|it| addresses.filter_map(|ip| Some((ip, it.planner.owner(ip)?.clone()))).collect()).await
    }

    async fn describe(&self, flows: Vec<Flow>) -> Vec<Flow> {
        self.enforcer.ask(|enforcer| flows::describe(flows, &enforcer.planner)).await
    }

    async fn explain(&self, question: &Question, frontends: Frontends) -> Result<Frontends> {
        let question = question.clone();
        let explain = move |Enforcer { planner, steering, reports, .. }: &mut Enforcer| {
            let node_addresses = Netlink::open()?.ips()?;
            Explainer { planner, steering, faults: &reports.faults, node_addresses, now: Instant::now() }
                .answer(&question, frontends)
        };
        self.enforcer.ask(explain).await
    }
}
