//! Starts the features, and brings them the news that they share.

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow};
use nodeweir_link::{Change, Events};
use tracing::warn;

use crate::agent::Agent;
use crate::api::{Node, Update};
use crate::commands::status;
use crate::control;
use crate::dns::{self, Dns};
use crate::dra::{self, Dra};
use crate::pod_network::{HostPorts, PodNetwork};
use crate::policy::{self, Policy};
use crate::services::{self, Services};
use crate::worker::{self, Worker};

/// These are called from any thread, and must not block.
pub trait Feature: Send + Sync {
    /// Other Nodes are reported only with `--pod-network`.
    fn node(&self, _: &Update<Node>) {}
    fn link_change(&self, _: &Change) {}
    /// Another program has changed an nftables table of that name.
    fn interference(&self, _table: &str) {}
}

/// Those that are on.
pub struct Features {
    pub agent: Arc<Agent>,
    pub services: Option<Services>,
    pub pod_network: Option<Worker<PodNetwork>>,
    pub host_ports: Option<Worker<HostPorts>>,
    pub dns: Option<Arc<Dns>>,
    pub dra: Option<Arc<Dra>>,
    pub policy: Option<Policy>,
}

impl Features {
    fn start(agent: &Arc<Agent>) -> Result<Self> {
        let flags = &agent.options.flags;
        Ok(Self {
            agent: agent.clone(),
            services: flags.services.then(|| services::start(agent)).transpose()?,
            pod_network: flags.pod_network.enabled.then(|| PodNetwork::start(agent)).transpose()?,
            host_ports: flags.pod_network.enabled.then(|| HostPorts::start(agent)).transpose()?,
            dns: flags.dns.is_on().then(|| dns::start(agent)).and_then(|outcome| optional(agent, "dns", outcome)),
            policy: flags.network_policy.then(|| policy::start(agent)).transpose()?,
            dra: flags.dra.enabled.then(|| dra::start(agent)).and_then(|outcome| optional(agent, "dra", outcome)),
        })
    }

    fn tell(&self, news: impl Fn(&dyn Feature)) {
        self.services.iter().for_each(|it| news(it));
        self.pod_network.iter().for_each(|it| news(it));
        self.host_ports.iter().for_each(|it| news(it));
        self.policy.iter().for_each(|it| news(it));
        self.dns.iter().for_each(|it| news(&**it));
        self.dra.iter().for_each(|it| news(&**it));
    }

    /// The plugin may still have the configuration of an earlier run, which had policies.
    pub async fn admit(&self, addresses: Vec<IpAddr>) -> Result<(), String> {
        let Some(policy) = &self.policy else { return Ok(()) };
        policy.admit(addresses).await
    }

    pub async fn leases(&self) -> Result<Vec<status::Lease>, String> {
        let state_dir = self.pod_network.as_ref().map(|_| self.agent.options.flags.state_dir.clone());
        worker::blocking(move || state_dir.map_or(Ok(Vec::new()), |it| status::leases(&it))).await
    }

    pub async fn sync_host_ports(&self) -> Result<(), String> {
        self.host_ports.as_ref().ok_or("the agent runs without --pod-network")?.synced().await
    }
}

/// A feature that pods can do without must not keep the others from starting.
fn optional<T>(agent: &Agent, name: &'static str, started: Result<T>) -> Option<T> {
    let give_up = |error: &anyhow::Error| {
        warn!(feature = name, "{error:#}");
        agent.health.give_up(name, format!("{error:#}"));
    };
    started.inspect_err(give_up).ok()
}

/// The future ends if the kernel's news stops.
pub fn start(agent: &Arc<Agent>) -> Result<(Arc<Features>, impl Future<Output = anyhow::Error> + use<>)> {
    // Subscribed before any feature looks at the kernel, so that no change falls in between.
    let later: Arc<OnceLock<Arc<Features>>> = Arc::default();
    let started = later.clone();
    let rules = agent.nftables.monitor(move |table| started.wait().tell(|feature| feature.interference(table)))?;
    let links = Events::open()?;
    let features = Arc::new(Features::start(agent)?);
    later.get_or_init(|| features.clone());

    let flags = &agent.options.flags;
    if flags.pod_network.enabled {
        agent.health.expect(control::NAME);
    }
    tokio::spawn(control::serve(features.clone()));

    let (rules_failed, mut failures) = tokio::sync::mpsc::unbounded_channel();
    let (links_failed, told) = (rules_failed.clone(), features.clone());
    worker::spawn("rule-events", move || drop(rules_failed.send(rules.run().into())))?;
    worker::spawn("link-events", move || {
        let error = links.run(|change| told.tell(|feature| feature.link_change(&change)));
        drop(links_failed.send(error.into()));
    })?;
    let (own, told) = (agent.clone(), features.clone());
    agent.api.watch_nodes(flags.pod_network.enabled, move |update| {
        if let Update::Set(name, node) = &update
            && name.name() == own.options.node_name
        {
            own.health.set_eligible(node.as_ref().is_some_and(|node| !node.leaving));
        }
        told.tell(|feature| feature.node(&update));
    });
    Ok((features, async move { failures.recv().await.unwrap_or_else(|| anyhow!("the kernel's events stopped")) }))
}
