//! The node's side of the pod network: routes and tunnels to other nodes, masquerading, hostPorts, and the plugin.

mod admission;
mod backstop;
mod checks;
mod conntrack;
mod encryption;
mod explain;
mod host_ports;
mod install;
mod leftovers;
mod metrics;
mod observations;
mod pod_routes;
mod publisher;
mod reachability;
mod status;
mod sync;

use std::net::IpAddr;

use anyhow::Result;
use async_trait::async_trait;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use ipnet::IpNet;
use nodeweir_cni::agent::Request;
use nodeweir_kernel::Nftables;
use nodeweir_kernel::bpf::{Post, SourceMaps};
use nodeweir_link::Netlink;
use nodeweir_model::firewall::{Hook, Opening, OpeningChain, Place};
use nodeweir_model::pod_network::{Encryption, MasqueradePorts, NetworkSettings, Underlay};
use nodeweir_model::{Family, Protocol};

use self::admission::Admission;
use self::host_ports::HostPorts;
use self::install::Installer;
use self::observations::Observations;
use crate::declaration::explanation::{Frontends, Protection, Question};
use crate::declaration::{Cleanup, Declaration, Examination, Feature, Running, Section, WhenOff};
use crate::options::{Flags, Options, parse_range};
use crate::runtime::{Runtime, Worker, threads};
use crate::sources::Sources;
use crate::sources::api::objects::{ON_LINK, SETTINGS, WIREGUARD_KEY};
use crate::sources::local_pods::LocalPods;

const POD_OPENINGS: OpeningChain = OpeningChain { name: "NODEWEIR-PODS", hook: Hook::Forward, place: Place::Last };
const TUNNEL_OPENINGS: OpeningChain = OpeningChain { name: "NODEWEIR-TUNNEL", hook: Hook::Input, place: Place::Last };

#[derive(clap::Args)]
#[command(next_help_heading = "Pod network")]
pub struct PodNetwork {
    /// How to reach other nodes' pods; auto is direct on the same link and VXLAN beyond it
    #[arg(long, value_name = "MODE", default_value = "auto", value_parser = underlay())]
    underlay: Underlay,
    /// [default: the uplink's, less the tunnel's headers if any node needs one]
    #[arg(long, value_name = "BYTES", value_parser = pod_mtu())]
    pod_mtu: Option<u32>,
    /// Destinations that see pods' own addresses
    #[arg(long, value_name = "CIDR,...", value_delimiter = ',', value_parser = parse_range)]
    masquerade_exclude: Vec<IpNet>,
    /// The source ports of masqueraded connections; with keep, a socket has one port towards all peers, as STUN needs
    #[arg(long, value_name = "MODE", default_value = "random", value_parser = masquerade_ports())]
    masquerade_ports: MasqueradePorts,
    #[arg(skip)]
    observations: Observations,
}

fn pod_mtu() -> impl TypedValueParser<Value = u32> {
    clap::value_parser!(u32).range(i64::from(Family::V6.least_mtu())..=65535)
}

fn masquerade_ports() -> impl TypedValueParser<Value = MasqueradePorts> {
    PossibleValuesParser::new(["random", "keep"])
        .map(|name| if name == "keep" { MasqueradePorts::Keep } else { MasqueradePorts::Random })
}

fn underlay() -> impl TypedValueParser<Value = Underlay> {
    PossibleValuesParser::new(["auto", "direct", "vxlan"]).map(|name| match &*name {
        "direct" => Underlay::Direct,
        "vxlan" => Underlay::Vxlan,
        _ => Underlay::Auto,
    })
}

impl Feature for PodNetwork {
    fn declaration(&self) -> Declaration {
        Declaration {
            tables: &[sync::TABLE, host_ports::TABLE],
            openings: &[POD_OPENINGS, TUNNEL_OPENINGS],
            drops: Some(nodeweir_kernel::pod_network::DROPS),
            pins: Some(SourceMaps::PINS),
            status_keys: &["routes", "encryption", "clusterRanges"],
            when_off: WhenOff::Keep,
            ..Declaration::named("pod-network")
        }
    }

    fn is_on(&self, flags: &Flags) -> bool {
        flags.pod_network
    }

    fn start(&self, options: &Options, runtime: &Runtime, sources: &mut Sources) -> Result<Box<dyn Running>> {
        let settings = NetworkSettings {
            node_name: options.node_name.clone(),
            underlay: self.underlay,
            tunnel_port: options.flags.vxlan_port,
            pod_mtu: self.pod_mtu,
            cluster_ranges: options.proxy.cluster_ranges.clone(),
            guarded_ranges: Vec::new(),
            excluded: self.masquerade_exclude.clone(),
            masquerade_ports: self.masquerade_ports,
            encryption: options.flags.encryption(),
        };
        let installer = Installer::new(options.flags.folders.clone(), options.flags.network_policy);
        let local_pods = sources.local_pods.clone().expect("--pod-network starts the registry");
        let mut ports = Vec::from_iter((self.underlay != Underlay::Direct).then_some(options.flags.vxlan_port));
        if let Encryption::WireGuard { port } = settings.encryption {
            ports.push(port);
        }
        let state_dir = options.flags.folders.state_dir.clone();
        let backstop = backstop::start(options.flags.bpf_hook(), &options.flags.folders.bpf_dir, runtime, sources);
        let backstop = runtime.unless_unavailable(backstop::NAME, backstop);
        let syncer =
            sync::start(settings, state_dir, installer, backstop.clone(), self.observations.clone(), runtime, sources)?;
        let table = syncer.clone();
        let refuse = move |pods, time| table.tell(move |syncer| syncer.refuse(&pods, time));
        let admission = Admission {
            syncer,
            backstop,
            entries: conntrack::start(Box::new(refuse), runtime, &local_pods)?,
            observations: self.observations.clone(),
            nftables: runtime.nftables.clone(),
        };
        metrics::register(runtime, self.observations.clone());
        runtime.firewall.open(TUNNEL_OPENINGS, ports.into_iter().map(|it| Opening::Port(Protocol::Udp, it)).collect());
        runtime.firewall.open(POD_OPENINGS, vec![Opening::FromPods, Opening::ToPods]);
        pod_routes::start(runtime, sources, &local_pods)?;
        self.observations.lock().nodes = sources.nodes.clone();
        Ok(Box::new(Started {
            admission,
            host_ports: host_ports::start(runtime, local_pods.clone())?,
            local_pods,
            nftables: runtime.nftables.clone(),
            observations: self.observations.clone(),
        }))
    }

    fn examine(&self, options: &Options, examination: &mut Examination) {
        let observed = self.observations.lock().clone();
        checks::all(options, self.pod_mtu, &observed, examination);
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
        cleanup.annotations(&[WIREGUARD_KEY, SETTINGS, ON_LINK], key.exists());
        cleanup.file(key);
        cleanup.backstop(SourceMaps::PINS, Post::OF_SOURCES);
        cleanup.file(cleanup.folders.state_dir.join(encryption::cluster_ranges::FILE));
        cleanup.netlink_step(|netlink| Ok(nodeweir_link::pod_network::remove_all(netlink)?));
    }
}

struct Started {
    admission: Admission,
    host_ports: Worker<HostPorts>,
    local_pods: LocalPods,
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

    fn protection(&self, node: &str, server: IpAddr) -> Option<Protection> {
        let observed = self.observations.lock();
        encryption::report::protection_towards(observed.plan.as_ref()?, node, server, observed.link_problem.is_none())
    }

    fn masquerades(&self, client: IpAddr, server: IpAddr) -> bool {
        let plan = self.observations.lock().plan.clone();
        plan.is_some_and(|plan| plan.table_inputs[Family::of(client)].iter().any(|it| it.masquerades(client, server)))
    }

    async fn explain(&self, question: &Question, mut frontends: Frontends) -> Result<Frontends> {
        let question = question.clone();
        let nftables = self.nftables.clone();
        let pods = self.local_pods.latest().await;
        threads::blocking(move || {
            frontends.iter_mut().try_for_each(|all| explain::add(all, &question, &nftables, &pods)).map(|()| frontends)
        })
        .await
    }
}
