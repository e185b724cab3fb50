//! The agent's flags.

use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use ipnet::IpNet;
use nodeweir_kernel::bpf::Hook;
use nodeweir_model::peers::Underlay;
use nodeweir_model::services::Name;

use super::configuration::{ClientConnection, DetectLocal, DetectLocalMode, Ipvs, Mode, Section};
use super::ignored::IgnoredFlags;
use super::node_ports::Entry;
use super::values::{BindAddress, LogFormat, Ranges, Span, Switch, parse_ip, parse_name, parse_range};
use super::{Configuration, Conntrack, Loaded};

pub const DEFAULT_CNI_CONF_DIR: &str = "/etc/cni/net.d";
pub const DEFAULT_CNI_BIN_DIR: &str = "/opt/cni/bin";
pub const DEFAULT_BPF_DIR: &str = "/run/nodeweir/bpf";

#[derive(Clone, Debug, Args)]
#[command(args_override_self = true, version)]
pub struct Flags {
    /// A KubeProxyConfiguration, which replaces the Service and conntrack flags
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The API server's URL [default: from the kubeconfig, or else from the kubelet's]
    #[arg(long, value_name = "URL")]
    pub master: Option<String>,
    /// The Node's name [default: the host name]
    #[arg(long, value_name = "NAME")]
    pub hostname_override: Option<String>,
    /// Where the lease database and the agent's socket are
    #[arg(long, value_name = "DIR", default_value = nodeweir_cni::DEFAULT_STATE_DIR)]
    pub state_dir: PathBuf,
    /// Where eBPF links and maps are pinned; a bpffs is mounted there if need be
    #[arg(long, value_name = "DIR", default_value = DEFAULT_BPF_DIR)]
    pub bpf_dir: PathBuf,
    /// Attach eBPF programs through clsact, as on kernels before 6.6, rather than tcx
    #[arg(long, switch = false)]
    bpf_clsact: bool,
    /// Proxy Services; turn it off to run beside kube-proxy
    #[arg(long, switch = true)]
    pub services: bool,
    /// Enforce NetworkPolicy
    #[arg(long, switch = false)]
    pub network_policy: bool,
    /// Keep other programs from changing or flushing the tables that protect pods, where the kernel can
    #[arg(long, switch = true)]
    lock_tables: bool,
    /// Set the sysctls and exit
    #[arg(long, switch = false)]
    pub init_only: bool,
    /// Do what `nodeweir cleanup` does, remove kube-proxy's rules too, and exit
    #[arg(long, switch = false)]
    pub cleanup: bool,
    /// Write the configuration to this file and exit
    #[arg(long, value_name = "FILE")]
    pub write_config_to: Option<PathBuf>,
    /// 4 logs each sync, 6 the libraries too
    #[arg(short = 'v', long = "v", value_name = "LEVEL")]
    pub verbosity: Option<u32>,
    /// [default: text]
    #[arg(long, value_name = "FORMAT")]
    pub logging_format: Option<LogFormat>,
    #[command(flatten)]
    pub pod_network: PodNetworkFlags,
    #[command(flatten)]
    pub dns: DnsFlags,
    #[command(flatten)]
    pub dra: DraFlags,
    #[command(flatten)]
    proxy: ProxyFlags,
    #[command(flatten)]
    conntrack: Conntrack,
    #[command(flatten)]
    _ignored: IgnoredFlags,
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Pod network")]
pub struct PodNetworkFlags {
    /// Install the CNI plugin, route between nodes and masquerade
    #[arg(id = "pod-network", long, switch = false)]
    pub enabled: bool,
    /// Where the runtime looks for CNI configuration
    #[arg(long, value_name = "DIR", default_value = DEFAULT_CNI_CONF_DIR)]
    pub cni_conf_dir: PathBuf,
    /// Where the runtime looks for CNI plugins
    #[arg(long, value_name = "DIR", default_value = DEFAULT_CNI_BIN_DIR)]
    pub cni_bin_dir: PathBuf,
    /// How to reach other nodes' pods; auto is direct on the same link and VXLAN beyond it
    #[arg(long, value_name = "MODE", default_value = "auto", value_parser = underlay())]
    pub underlay: Underlay,
    /// The UDP port of the tunnels
    #[arg(long, value_name = "PORT", default_value_t = 4789, value_parser = clap::value_parser!(u16).range(1..))]
    pub vxlan_port: u16,
    /// [default: the uplink's, less the tunnel's headers if any node needs one]
    #[arg(long, value_name = "BYTES", value_parser = clap::value_parser!(u32).range(1280..=65535))]
    pub pod_mtu: Option<u32>,
    /// Destinations that see pods' own addresses
    #[arg(long, value_name = "CIDR,...", value_delimiter = ',', value_parser = parse_range)]
    pub masquerade_exclude: Vec<IpNet>,
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Node-local DNS")]
pub struct DnsFlags {
    /// Send pods' DNS queries to a cache on this address of the node, while it works
    #[arg(long = "node-local-dns", value_name = "IP[,IP]", value_delimiter = ',', value_parser = parse_ip)]
    pub caches: Vec<IpAddr>,
    /// The Service in the pods' resolv.conf
    #[arg(long, value_name = "NS/NAME", default_value = "kube-system/kube-dns", value_parser = parse_name)]
    pub cluster_dns_service: Name,
    /// The bit of the packet mark that sends a query to the cache
    #[arg(long, value_name = "BIT", default_value_t = 13, value_parser = clap::value_parser!(u8).range(..32))]
    pub dns_mark_bit: u8,
    /// The conntrack zone of queries to the cache
    #[arg(long, value_name = "ZONE", default_value_t = 53, value_parser = clap::value_parser!(u16).range(1..))]
    pub dns_zone: u16,
}

impl DnsFlags {
    pub fn is_on(&self) -> bool {
        !self.caches.is_empty()
    }

    pub fn mark(&self) -> u32 {
        1 << self.dns_mark_bit
    }
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Secondary NICs")]
pub struct DraFlags {
    /// Offer the node's spare NICs to ResourceClaims
    #[arg(id = "dra", long, switch = false)]
    pub enabled: bool,
    /// Offer only links whose names match one of these, such as 'ens*'
    #[arg(long, value_name = "GLOB,...", value_delimiter = ',')]
    pub dra_links: Vec<glob::Pattern>,
    /// The kubelet's root, at the same path as on the node
    #[arg(long, value_name = "DIR", default_value = "/var/lib/kubelet")]
    pub kubelet_dir: PathBuf,
    /// Where the container runtime serves NRI
    #[arg(long, value_name = "FILE", default_value = "/var/run/nri/nri.sock")]
    pub nri_socket: PathBuf,
}

fn underlay() -> impl TypedValueParser<Value = Underlay> {
    PossibleValuesParser::new(["auto", "direct", "vxlan"]).map(|name| match &*name {
        "direct" => Underlay::Direct,
        "vxlan" => Underlay::Vxlan,
        _ => Underlay::Auto,
    })
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Services, as in kube-proxy")]
struct ProxyFlags {
    /// Credentials for the API server [default: the pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<String>,
    /// Whose defaults to use; the rules are always nftables
    #[arg(long, value_name = "MODE", default_value = "iptables")]
    proxy_mode: Mode,
    /// Overrides the Node's primary address
    #[arg(long, value_name = "IP")]
    bind_address: Option<IpAddr>,
    /// Empty for none [default: 0.0.0.0:10256, or port 10276 without Services]
    #[arg(long, value_name = "IP:PORT")]
    healthz_bind_address: Option<BindAddress>,
    /// Empty for none [default: 127.0.0.1:10249, or port 10269 without Services]
    #[arg(long, value_name = "IP:PORT")]
    metrics_bind_address: Option<BindAddress>,
    #[arg(long, hide = true)]
    healthz_port: Option<u16>,
    #[arg(long, hide = true)]
    metrics_port: Option<u16>,
    /// Exit if either port is taken, rather than retry
    #[arg(long, switch = false)]
    bind_address_hard_fail: bool,
    /// The ranges of all pods
    #[arg(long, value_name = "CIDR,...")]
    cluster_cidr: Option<Ranges>,
    /// How to tell that traffic comes from a pod [default: ClusterCIDR, or NodeCIDR with --pod-network alone]
    #[arg(long, value_name = "MODE")]
    detect_local_mode: Option<DetectLocalMode>,
    /// For BridgeInterface
    #[arg(long, value_name = "NAME")]
    pod_bridge_interface: Option<String>,
    /// For InterfaceNamePrefix
    #[arg(long, value_name = "PREFIX")]
    pod_interface_name_prefix: Option<String>,
    /// Ranges, primary, localhost or all [default: primary in nftables mode, else all]
    #[arg(long, value_name = "LIST", value_parser = entries)]
    nodeport_addresses: Vec<std::vec::Vec<Entry>>,
    /// Masquerade all traffic to ClusterIPs
    #[arg(long, switch = false)]
    masquerade_all: bool,
    /// The bit of the packet mark that asks for masquerading [default: 14]
    #[arg(long, value_name = "BIT")]
    iptables_masquerade_bit: Option<u8>,
    /// In iptables mode, serve NodePorts on loopback
    #[arg(long, switch = true)]
    iptables_localhost_nodeports: bool,
    /// The longest wait before a retry; health fails after twice this
    #[arg(long, value_name = "TIME", default_value = "30s")]
    iptables_sync_period: Span,
    /// The least time between two commits
    #[arg(long, value_name = "TIME", default_value = "0s")]
    iptables_min_sync_period: Span,
    #[arg(long, hide = true, default_value = "30s")]
    ipvs_sync_period: Span,
    #[arg(long, hide = true, default_value = "0s")]
    ipvs_min_sync_period: Span,
    #[arg(long, hide = true)]
    ipvs_scheduler: Option<String>,
    /// [default: -999]
    #[arg(long, value_name = "SCORE", allow_negative_numbers = true)]
    oom_score_adj: Option<i16>,
}

fn entries(list: &str) -> Result<Vec<Entry>, String> {
    list.split(',').filter(|entry| !entry.is_empty()).map(str::parse).collect()
}

impl Flags {
    pub fn bpf_hook(&self) -> Hook {
        if self.bpf_clsact { Hook::Clsact } else { Hook::best() }
    }

    pub fn wants_table_locks(&self) -> bool {
        self.lock_tables && (self.network_policy || self.pod_network.enabled)
    }

    /// From `--config`, or else from the flags.
    pub fn configuration(&self) -> Result<Loaded> {
        let mut loaded = match &self.config {
            Some(path) => Configuration::load(path)?,
            None => {
                Loaded { configuration: self.proxy.clone().into_configuration(self.conntrack), ..Loaded::default() }
            }
        };
        let logging = &mut loaded.configuration.logging;
        logging.format = self.logging_format.unwrap_or(logging.format);
        logging.verbosity = self.verbosity.unwrap_or(logging.verbosity);
        Ok(loaded)
    }
}

impl ProxyFlags {
    fn into_configuration(self, conntrack: Conntrack) -> Configuration {
        let stated = |text: Option<String>| text.filter(|text| !text.is_empty());
        let section = Section {
            masquerade_all: self.masquerade_all,
            masquerade_bit: self.iptables_masquerade_bit,
            localhost_node_ports: None,
            sync_period: self.iptables_sync_period,
            min_sync_period: self.iptables_min_sync_period,
        };
        Configuration {
            mode: self.proxy_mode,
            client_connection: ClientConnection { kubeconfig: stated(self.kubeconfig).map(PathBuf::from) },
            bind_address: self.bind_address,
            healthz_bind_address: BindAddress::with_port(self.healthz_bind_address, self.healthz_port),
            metrics_bind_address: BindAddress::with_port(self.metrics_bind_address, self.metrics_port),
            bind_address_hard_fail: self.bind_address_hard_fail,
            cluster_cidr: self.cluster_cidr.unwrap_or_default(),
            detect_local_mode: self.detect_local_mode,
            detect_local: DetectLocal {
                bridge_interface: self.pod_bridge_interface,
                interface_name_prefix: self.pod_interface_name_prefix,
            },
            node_port_addresses: self.nodeport_addresses.concat(),
            iptables: Section { localhost_node_ports: Some(self.iptables_localhost_nodeports), ..section },
            nftables: section,
            ipvs: Ipvs {
                sync_period: self.ipvs_sync_period,
                min_sync_period: self.ipvs_min_sync_period,
                scheduler: stated(self.ipvs_scheduler),
            },
            conntrack,
            oom_score_adj: self.oom_score_adj,
            ..Configuration::default()
        }
    }
}
