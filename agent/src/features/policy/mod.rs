//! NetworkPolicy, decided in the kernel.

mod enforcer;
mod explain;
mod inputs;

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Result, anyhow};
use async_trait::async_trait;
use nodeweir_cni::agent::Request;
use nodeweir_kernel::conntrack::Conntrack;
use nodeweir_kernel::policy::{PolicyTable, Settings};
use nodeweir_model::policy::Direction;
use nodeweir_model::services::Name;
use tokio::sync::oneshot;

use self::enforcer::{Arrival, Enforcer};
use crate::declaration::explanation::{Frontends, Question};
use crate::declaration::{Declaration, Examination, Feature, Running};
use crate::options::{Flags, Options};
use crate::runtime::metrics::Sample;
use crate::runtime::{Runtime, Verdicts, Worker, threads};
use crate::sources::Sources;
use crate::sources::api::Refusals;

/// How long a new pod waits for our pod watch to catch up with the kubelet's.
const ADMISSION_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct PolicyEnforcement;

impl Feature for PolicyEnforcement {
    fn declaration(&self) -> Declaration {
        Declaration { tables: &[enforcer::TABLE], ..Declaration::named("network-policy") }
    }

    fn is_on(&self, flags: &Flags) -> bool {
        flags.network_policy
    }

    fn start(&self, options: &Options, runtime: &Runtime, sources: &mut Sources) -> Result<Box<dyn Running>> {
        let (flags, nftables) = (&options.flags, runtime.nftables.clone());
        runtime.metrics.on_scrape(move || {
            Sample::per_family(&Direction::ALL, |family, direction| {
                let count = PolicyTable::drops(&nftables, family, direction).ok()?;
                let sample = Sample::counter("policy_dropped_packets", "Packets that NetworkPolicy forbids", count);
                Some(sample.by("ip_family", family.name()).by("direction", direction.name()))
            })
        });
        let refusals = Refusals::new(enforcer::KIND, runtime, sources.api.events.clone());
        let settings =
            Settings { dns_mark: flags.dns.is_on().then(|| flags.dns.mark()), checks_sources: !flags.pod_network };
        let (enforcer, pending) = runtime.worker("network-policy");
        inputs::follow(options, sources, &enforcer);
        pending.start(Enforcer::new(
            settings,
            runtime.table(enforcer::TABLE, &enforcer, |it| &mut it.table),
            refusals,
        ))?;
        Ok(Box::new(Started { enforcer, verdicts: runtime.verdicts.clone() }))
    }

    fn examine(&self, options: &Options, examination: &mut Examination) {
        inputs::examine(options, examination);
    }
}

struct Started {
    enforcer: Worker<Enforcer>,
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

    async fn addresses_of(&self, pod: &Name) -> Vec<IpAddr> {
        let pod = pod.clone();
        self.enforcer.ask(move |enforcer| enforcer.planner.addresses_of(&pod)).await
    }

    async fn explain(&self, question: &Question, mut frontends: Frontends) -> Result<Frontends> {
        let question = question.clone();
        let judge = move |enforcer: &mut Enforcer| {
            frontends.iter_mut().flatten().for_each(|frontend| explain::judge(frontend, &question, &enforcer.planner));
            frontends
        };
        Ok(self.enforcer.ask(judge).await)
    }
}
