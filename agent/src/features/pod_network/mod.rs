//! The node's side of the pod network: routes and tunnels to other nodes, masquerading, hostPorts, and the plugin.

mod admission;
mod backstop;
mod checks;
mod conntrack;
mod encryption;
mod explain;
mod flags;
mod host_ports;
mod install;
mod leftovers;
mod links_to_pods;
mod lookout;
mod metrics;
mod observations;
mod openings;
mod pod_routes;
mod probes;
mod publisher;
mod reachability;
mod status;
mod sync;

use anyhow::{Context, Result};
use async_trait::async_trait;
use nodeweir_cni::agent::Request;
use nodeweir_kernel::Nftables;
use nodeweir_kernel::bpf::{BackstopProgram, SourceMaps};
use nodeweir_link::Netlink;

use self::admission::Admission;
use self::flags::NetworkFlags;
use self::host_ports::HostPorts;
use self::install::Installer;
use self::observations::Observations;
use crate::declaration::explanation::Step;
use crate::declaration::{Cleanup, Declaration, Examination, Feature, Running, Section, WhenOff};
use crate::options::{Flags, Options};
use crate::runtime::{Firewall, Runtime, Worker};
use crate::sources::api::objects::{ADDRESS_DIGEST, ON_LINK, SETTINGS, WIREGUARD_KEY};
use crate::sources::facts::{self, LinksToPods};
use crate::sources::local_pods::LocalPods;
use crate::sources::nodes::Nodes;
use crate::sources::{Facts, Readiness, Sources};

#[derive(clap::Args)]
pub struct PodNetwork {
    #[command(flatten)]
    flags: NetworkFlags,
    #[arg(skip)]
    observations: Observations,
}

impl Feature for PodNetwork {
    fn declaration(&self) -> Declaration {
        Declaration {
            tables: &[sync::TABLE, host_ports::TABLE],
            openings: &[openings::PODS, openings::TUNNELS],
            drops: Some(nodeweir_kernel::pod_network::DROPS),
            pins: Some(SourceMaps::PINS),
            status_keys: &["routes", "encryption", "clusterRanges"],
            when_off: WhenOff::Keep,
            ..Declaration::named("pod-network")
        }
    }

    fn is_on(&self, _: &Flags) -> bool {
        self.flags.pod_network
    }

    fn publish(&self, facts: &Facts) {
        let network =
            facts::PodNetwork { tunnel_port: self.flags.vxlan_port, routed_ranges: links_to_pods::routed_ranges };
        facts.pod_network.publish(network, Readiness::Pending);
        facts.links_to_pods.publish(LinksToPods::default(), Readiness::Pending);
    }

    fn validate(&self, options: &Options, facts: &Facts) -> Result<()> {
        self.flags.validate(options, facts)
    }

    fn start(&self, options: &Options, runtime: &Runtime, sources: &Sources) -> Result<Box<dyn Running>> {
        let settings = self.flags.settings(options);
        let folders = &options.flags.folders;
        let installer = Installer::new(folders.clone(), settings.encryption, sources.facts.pod_isolation.get());
        let local_pods = sources.local_pods.clone().context("the registry of local pods has not started")?;
        links_to_pods::start(settings.encryption, runtime, sources)?;
        let state_dir = folders.state_dir.clone();
        let backstop = backstop::start(options.flags.bpf_hook(), &folders.bpf_dir, runtime, sources);
        let backstop = runtime.unless_unavailable(backstop::NAME, backstop);
        let syncer =
            sync::start(settings, state_dir, installer, backstop.clone(), self.observations.clone(), runtime, sources)?;
        let table = syncer.clone();
        let refuse = move |pods, time| table.tell(move |syncer| syncer.refuse(&pods, time));
        let admission = Admission {
            syncer,
            backstop,
            entries: conntrack::start(Box::new(refuse), runtime, sources)?,
            observations: self.observations.clone(),
            nftables: runtime.nftables.clone(),
        };
        metrics::register(runtime, self.observations.clone());
        metrics::register_addresses(runtime, self.observations.clone(), local_pods.clone(), folders.state_dir.clone());
        metrics::register_agents(runtime, options.node_name.clone(), sources.nodes.clone());
        let period = self.flags.probe_period.0;
        if !period.is_zero() {
            lookout::start(&options.node_name, period, self.observations.clone(), sources.nodes.clone(), runtime)?;
        }
        pod_routes::start(runtime, sources)?;
        self.observations.lock().nodes = Some(sources.nodes.clone());
        Ok(Box::new(Started {
            admission,
            host_ports: host_ports::start(local_pods.clone(), runtime, sources)?,
            local_pods,
            nodes: sources.nodes.clone(),
            nftables: runtime.nftables.clone(),
            observations: self.observations.clone(),
        }))
    }

    fn open_firewall(&self, options: &Options, firewall: &Firewall) {
        openings::open(&self.flags.settings(options), firewall);
    }

    fn examine(&self, options: &Options, facts: &Facts, examination: &mut Examination) {
        let observed = self.observations.lock().clone();
        checks::all(options, facts, &self.flags.settings(options), &observed, examination);
    }

    fn clean_up(&self, cleanup: &mut Cleanup) {
        // The configuration goes first, so that no new pod gets our network.
        cleanup.file(cleanup.folders.cni_conf_dir.join(install::CONFLIST));
        cleanup.file(cleanup.folders.cni_bin_dir.join(nodeweir_cni::NAME));
        let loopback = cleanup.folders.cni_bin_dir.join(nodeweir_cni::loopback::NAME);
        if install::is_our_loopback(&loopback) {
            cleanup.report.kept.push(format!("file {}, which the runtime needs for any network", loopback.display()));
        }
        // Our Services' rules are still there, and so a pod can reach the API server's ClusterIP.
        let key = encryption::key::path(&cleanup.folders.state_dir);
        cleanup.annotations(&[WIREGUARD_KEY, SETTINGS, ON_LINK, ADDRESS_DIGEST], key.exists());
        cleanup.file(key);
        cleanup.file(nodeweir_cni::failed_adds::path(&cleanup.folders.state_dir));
        cleanup.backstop(SourceMaps::PINS, BackstopProgram::OF_SOURCES);
        cleanup.file(cleanup.folders.state_dir.join(encryption::cluster_ranges::FILE));
        cleanup.netlink_step(|netlink| Ok(nodeweir_link::pod_network::remove_all(netlink)?));
    }
}

struct Started {
    admission: Admission,
    host_ports: Worker<HostPorts>,
    local_pods: LocalPods,
    nodes: Nodes,
    nftables: Nftables,
    observations: Observations,
}

#[async_trait]
impl Running for Started {
    async fn serve_plugin(&self, request: &Request) -> Result<()> {
        match request {
            Request::SyncHostPorts => self.host_ports.synced().await,
            Request::Admit { addresses } => self.admission.admit(addresses).await,
            Request::AttachNics(_) => Ok(()),
        }
    }

    fn status(&self) -> Result<Vec<Section>> {
        let plan = self.observations.lock().plan.clone();
        let peers = encryption::report::peers(plan.as_deref())?;
        let ranges = encryption::cluster_ranges::status(&self.observations.lock());
        Ok(vec![Section::of(&status::routes(&mut Netlink::open()?)?)?, Section::of(&peers)?, Section::of(&ranges)?])
    }

    fn steps(&self) -> Vec<Step> {
        let observed = self.observations.lock().clone();
        vec![
            explain::host_ports(self.nftables.clone(), self.local_pods.clone()),
            explain::masquerading(observed.plan.clone()),
            encryption::explain::step(observed, self.nodes.clone()),
        ]
    }
}
