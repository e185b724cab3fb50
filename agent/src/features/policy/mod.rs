//! NetworkPolicy and ClusterNetworkPolicy, decided in the kernel.

mod api;
mod backstop;
mod checks;
mod enforcer;
mod explain;
mod flows;
mod forwarder;
mod inputs;
mod learner;
mod memory;
mod name_watch;
mod open_connections;
mod peers;
mod reports;
mod steering;

use std::time::Duration;

use anyhow::{Result, anyhow};
use async_trait::async_trait;
use nodeweir_cni::agent::Request;
use nodeweir_kernel::Announcer;
use nodeweir_kernel::bpf::{BackstopProgram, PolicyNeeds};
use nodeweir_kernel::conntrack::Conntrack;
use nodeweir_kernel::policy::Settings;
use nodeweir_link::packet_path;
use nodeweir_model::Family;
use nodeweir_model::policy::{AddressSource, Planner};
use tokio::sync::oneshot;
use tokio::time::timeout;

use self::backstop::{Attacher, PolicyBackstop};
use self::enforcer::{Enforcer, WaitingPod};
use self::forwarder::Relay;
use self::memory::{Memory, Stored};
use self::name_watch::NameWatch;
use self::peers::{PeerWatches, Peers};
use self::reports::{PolicyCounters, Reports};
use self::steering::Steering;
use crate::declaration::explanation::Step;
use crate::declaration::{Cleanup, Declaration, Examination, Feature, Flow, Running, Section};
use crate::options::{Flags, Options, Span, Switch};
use crate::runtime::{Due, Runtime, Worker, threads};
use crate::sources::api::policies::AuditAnnotation;
use crate::sources::facts::PodIsolation;
use crate::sources::past_connections::PastConnections;
use crate::sources::pods::RemotePods;
use crate::sources::{Facts, Readiness, Sources};

/// How long a new pod waits for our pod watch to catch up with the kubelet's.
const ADMISSION_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(next_help_heading = "Policy")]
pub struct PolicyEnforcement {
    /// Enforce NetworkPolicy and ClusterNetworkPolicy
    #[arg(long, switch = false)]
    network_policy: bool,
    /// Obey nodeweir.io/mode: audit on NetworkPolicies, with which whoever may annotate one can switch it off
    #[arg(long, switch = false)]
    allow_network_policy_audit: bool,
    /// How long after its TTL a pod may still connect to an address that it has learnt for a domain name
    #[arg(long, value_name = "DURATION", default_value = "30s")]
    domain_name_grace: Span,
}

impl PolicyEnforcement {
    fn audit(&self) -> AuditAnnotation {
        if self.allow_network_policy_audit { AuditAnnotation::Obeyed } else { AuditAnnotation::Ignored }
    }
}

impl Feature for PolicyEnforcement {
    fn declaration(&self) -> Declaration {
        Declaration {
            tables: &[enforcer::TABLE, steering::TABLE, name_watch::TABLE],
            openings: &[steering::OPENINGS],
            drops: Some(nodeweir_kernel::policy::DROPS),
            pins: Some(PolicyNeeds::PINS),
            status_keys: &["policies", "podWatches"],
            explain_keys: explain::KEYS,
            ..Declaration::named("network-policy")
        }
    }

    fn is_on(&self, _: &Flags) -> bool {
        self.network_policy
    }

    fn publish(&self, facts: &Facts) {
        facts.pod_isolation.publish(PodIsolation, Readiness::Ready);
        facts.policy_audit.publish(self.audit(), Readiness::Ready);
        facts.cluster_denials.publish(Default::default(), Readiness::Ready);
    }

    fn start(&self, options: &Options, runtime: &Runtime, sources: &Sources) -> Result<Box<dyn Running>> {
        let flags = &options.flags;
        let (enforcer, pending) = runtime.worker::<Enforcer>("network-policy");
        let stored = Stored::read(&flags.folders.state_dir);
        inputs::follow(options, self.audit(), &stored, sources, &enforcer);

        let planner = Planner::default();
        let learner = learner::start(planner.learnt.clone(), self.domain_name_grace.0, enforcer.clone(), runtime)?;
        // The cache must be guarded even if nothing steers queries to it, since a pod can ask it directly.
        let cache = sources.facts.dns_cache.get();
        let steering = Steering::new(
            flags.cluster_dns.clone(),
            cache,
            runtime.table(steering::TABLE, &enforcer, |it| &mut it.steering.table),
            Relay::new(&runtime.metrics, move |answer| learner.tell(|learner| learner.learn(answer))),
            runtime.firewall.clone(),
        );
        let settings = Settings {
            dns_mark: cache.map(|cache| cache.mark),
            checks_sources: true,
            dns_caches: cache.unwrap_or_default().addresses,
        };
        let table = runtime.table(enforcer::TABLE, &enforcer, |it| &mut it.table);
        let names = NameWatch::new(runtime.table(name_watch::TABLE, &enforcer, |it| &mut it.names.table));
        let cluster_denials = sources.facts.cluster_denials.clone();
        let reports = Reports::new(runtime, sources.api.events.clone(), planner.learnt.clone(), cluster_denials);
        let counters = reports.counters.clone();
        let memory = Memory::start(&flags.folders.state_dir, stored, runtime)?;
        let backstop = PolicyBackstop::start(flags.bpf_hook(), &flags.folders.bpf_dir, runtime, sources);
        let backstop = runtime.unless_unavailable(backstop::NAME, backstop);
        let attacher = backstop.as_ref().map(|backstop| backstop.attacher.clone());
        let remote_pods = sources.remote_pods(&enforcer, |enforcer, listed| {
            enforcer.peers.note_listed(listed);
            Due::NOW
        });
        let has_pod_network = sources.facts.pod_network.is_published();
        let address_source = if has_pod_network { AddressSource::OurPlugin } else { AddressSource::AnotherPlugin };
        let peers =
            Peers::new(address_source, Some(PeerWatches::new(remote_pods.clone(), sources.nodes.clone(), runtime)));
        pending.start(Enforcer::new(
            (planner, peers),
            settings,
            table,
            (steering, names),
            reports,
            memory,
            backstop,
        ))?;
        Ok(Box::new(Started {
            enforcer,
            attacher,
            counters,
            remote_pods,
            announcer: runtime.nftables.announcer().clone(),
            past_connections: sources.local_pods.as_ref().map(|pods| pods.past_connections.clone()),
        }))
    }

    fn steps_while_off(&self) -> Vec<Step> {
        explain::steps_while_off()
    }

    fn examine(&self, options: &Options, _: &Facts, examination: &mut Examination) {
        inputs::examine(options, examination);
        checks::examine(examination);
    }

    fn examine_while_off(&self, facts: &Facts, examination: &mut Examination) {
        checks::examine_while_off(facts, examination);
    }

    fn clean_up(&self, cleanup: &mut Cleanup) {
        cleanup.backstop(PolicyNeeds::PINS, BackstopProgram::OF_POLICY);
        cleanup.file(cleanup.folders.state_dir.join(memory::FILE));
        cleanup.passive_addresses(|ip| ip == packet_path::forwarder(Family::of(ip)).ip());
    }
}

struct Started {
    enforcer: Worker<Enforcer>,
    attacher: Option<Worker<Attacher>>,
    counters: PolicyCounters,
    remote_pods: RemotePods,
    announcer: Announcer,
    /// `None` without our own pod network.
    past_connections: Option<PastConnections>,
}

#[async_trait]
impl Running for Started {
    /// On ADD, waits until the new pod has its rules, and nothing remains of the previous pod with its addresses.
    async fn serve_plugin(&self, request: &Request) -> Result<()> {
        let Request::Admit { addresses } = request.clone() else { return Ok(()) };
        let (admitted, outcome) = oneshot::channel();
        let waiting_pod = WaitingPod { addresses: addresses.clone(), admitted };
        self.enforcer.tell(|enforcer| enforcer.hold(waiting_pod));
        match timeout(ADMISSION_TIMEOUT, outcome).await {
            Ok(outcome) => outcome??,
            Err(_) => return Err(anyhow!(self.enforcer.ask(|enforcer| enforcer.why_pods_wait()).await)),
        }
        if let Some(attacher) = &self.attacher {
            attacher.synced().await?;
        }
        // Delete the previous pod's conntrack entries, or packets of its connections would pass as replies.
        let addresses = addresses.into_iter().collect();
        let announcer = self.announcer.clone();
        match self.past_connections.clone() {
            Some(past) => threads::blocking(move || past.clear_for_new_pod(&addresses)).await?,
            None => _ = threads::blocking(move || Ok(Conntrack::open()?.forget(&addresses, &announcer)?)).await?,
        }
        Ok(())
    }

    fn status(&self) -> Result<Vec<Section>> {
        Ok(vec![Section::of(&self.counters.statuses())?, Section::of(&self.remote_pods.statuses())?])
    }

    async fn describe(&self, flows: Vec<Flow>) -> Vec<Flow> {
        self.enforcer.ask(|enforcer| flows::describe(flows, &enforcer.planner, &enforcer.names)).await
    }

    fn steps(&self) -> Vec<Step> {
        explain::steps(&self.enforcer)
    }
}
