//! NetworkPolicy and ClusterNetworkPolicy, decided in the kernel.

mod backstop;
mod checks;
mod enforcer;
mod explain;
mod flows;
mod forwarder;
mod inputs;
mod memory;
mod open_connections;
mod reports;
mod steering;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use async_trait::async_trait;
use ipnet::IpNet;
use nodeweir_cni::agent::{Request, Shown};
use nodeweir_kernel::bpf::{PolicyNeeds, Post};
use nodeweir_kernel::conntrack::Conntrack;
use nodeweir_kernel::policy::Settings;
use nodeweir_link::{Netlink, packet_path};
use nodeweir_model::policy::Identity;
use nodeweir_model::services::Name;
use nodeweir_model::{Family, PerFamily};
use tokio::sync::oneshot;
use tokio::time::timeout;
use tracing::warn;

use self::backstop::{Attacher, PolicyBackstop};
use self::enforcer::{Arrival, Enforcer};
use self::explain::Explainer;
use self::forwarder::Relay;
use self::memory::{Memory, Stored};
use self::reports::{Figures, Reports};
use self::steering::Steering;
use crate::declaration::explanation::{Frontends, Question};
use crate::declaration::{Cleanup, Declaration, Examination, Feature, Flow, Running, Section};
use crate::options::{Flags, Options, Span, Switch};
use crate::runtime::{Inputs, Runtime, Verdicts, Worker, threads};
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
            pins: Some(PolicyNeeds::PINS),
            status_keys: &["policies"],
            ..Declaration::named("network-policy")
        }
    }

    fn is_on(&self, flags: &Flags) -> bool {
        flags.network_policy
    }

    fn start(&self, options: &Options, runtime: &Runtime, sources: &mut Sources) -> Result<Box<dyn Running>> {
        let flags = &options.flags;
        let (enforcer, pending) = runtime.worker::<Enforcer>("network-policy");
        let stored = Stored::read(&flags.folders.state_dir).inspect_err(|error| warn!("{error:#}")).unwrap_or_default();
        inputs::follow(options, self.allow_network_policy_audit, &stored, sources, &enforcer);
        let learner = enforcer.clone();
        let steering = Steering::new(
            flags.dns.clone(),
            runtime.table(steering::TABLE, &enforcer, |it| &mut it.steering.table),
            Relay::new(&runtime.metrics, move |lesson| learner.tell(|enforcer| enforcer.learn(lesson))),
            runtime.firewall.clone(),
        )
        .with_pod_network(flags.pod_network);
        let settings = Settings {
            dns_mark: flags.dns.is_on().then(|| flags.dns.mark()),
            checks_sources: !flags.pod_network,
            dns_caches: PerFamily::from_fn(|family| flags.dns.caches.iter().copied().find(|&ip| family.has(ip))),
        };
        let table = runtime.table(enforcer::TABLE, &enforcer, |it| &mut it.table);
        let reports = Reports::new(runtime, sources.api.events.clone());
        let figures = reports.figures.clone();
        let memory = Memory::start(&flags.folders.state_dir, stored, runtime)?;
        let backstop = PolicyBackstop::start(flags.bpf_hook(), &flags.folders.bpf_dir, runtime, sources);
        let backstop = runtime.unless_unavailable(backstop::NAME, backstop);
        let attacher = backstop.as_ref().map(|backstop| backstop.attacher.clone());
        let mut state = Enforcer::new(settings, self.domain_name_grace.0, table, steering, reports, memory, backstop);
        state.planner.remember(state.memory.earlier.identities());
        pending.start(state)?;
        Ok(Box::new(Started { enforcer, attacher, figures, verdicts: runtime.verdicts.clone() }))
    }

    fn examine(&self, options: &Options, examination: &mut Examination) {
        inputs::examine(options, examination);
        checks::examine(examination);
    }

    fn clean_up(&self, cleanup: &mut Cleanup) {
        cleanup.backstop(PolicyNeeds::PINS, Post::OF_POLICY);
        cleanup.file(cleanup.folders.state_dir.join(memory::FILE));
        cleanup.passive_addresses(|ip| ip == packet_path::forwarder(Family::of(ip)).ip());
    }
}

struct Started {
    enforcer: Worker<Enforcer>,
    attacher: Option<Worker<Attacher>>,
    figures: Figures,
    verdicts: Verdicts,
}

impl Started {
    /// Waits for the enforcer on behalf of a new pod.
    async fn hold_pod(&self, until: impl Future<Output = Result<()>>) -> Result<()> {
        match timeout(ADMISSION_TIMEOUT, until).await {
            Ok(outcome) => outcome,
            Err(_) => Err(anyhow!(self.enforcer.ask(|enforcer| enforcer.why_pods_wait()).await)),
        }
    }
}

#[async_trait]
impl Running for Started {
    /// On ADD, waits until the new pod has its rules, and nothing remains of the previous pod with its addresses.
    async fn serve_plugin(&self, request: &Request) -> Result<()> {
        let Request::Admit { addresses } = request.clone() else { return Ok(()) };
        let (admitted, outcome) = oneshot::channel();
        let arrival = Arrival { addresses: addresses.clone(), admitted };
        self.enforcer.tell(|enforcer| enforcer.expect(arrival));
        self.hold_pod(async { outcome.await? }).await?;
        if let Some(attacher) = &self.attacher {
            attacher.synced().await?;
        }
        // Delete the previous pod's conntrack entries, or packets of its connections would pass as replies.
        threads::blocking(move || Ok(Conntrack::open()?.forget(&addresses.into_iter().collect())?)).await?;
        self.verdicts.changed();
        Ok(())
    }

    async fn shown_in(&self, ranges: &[IpNet]) -> Result<Vec<Shown>> {
        if self.enforcer.ask(|enforcer| enforcer.inputs).await == Inputs::Incomplete {
            self.hold_pod(self.enforcer.synced()).await?;
        }
        let ranges = ranges.to_vec();
        let listed =
            self.enforcer.ask(move |it| it.planner.listed(|ip| ranges.iter().any(|range| range.contains(&ip))));
        let shown = |(address, Identity { name, pod })| Shown {
            address,
            namespace: name.namespace().into(),
            name: name.name().into(),
            uid: pod.uid.to_string(),
        };
        Ok(listed.await.into_iter().map(shown).collect())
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
