//! kube-proxy's flags, which say the same as a KubeProxyConfiguration.

use std::net::IpAddr;
use std::path::PathBuf;

use clap::Args;

use super::configuration::{
    ClientConnection, Configuration, Conntrack, DetectLocal, DetectLocalMode, Ipvs, Mode, Section,
};
use super::node_ports::NodePortEntry;
use super::values::{BindAddress, Ranges, Span, Switch};

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Services, as in kube-proxy")]
pub struct KubeProxyFlags {
    /// Credentials for the API server [default: the pod's service account]
    #[arg(long, value_name = "FILE")]
    pub(super) kubeconfig: Option<String>,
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
    #[arg(long, value_name = "LIST", value_parser = parse_entries)]
    // The full path keeps clap from taking the inner `Vec` for a list of values.
    nodeport_addresses: Vec<std::vec::Vec<NodePortEntry>>,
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
    /// In ipvs mode, the scheduler of Services that name none: rr, sh or mh [default: random]
    #[arg(long, value_name = "NAME")]
    ipvs_scheduler: Option<String>,
    /// [default: -999]
    #[arg(long, value_name = "SCORE", allow_negative_numbers = true)]
    oom_score_adj: Option<i16>,
}

fn parse_entries(list: &str) -> Result<Vec<NodePortEntry>, String> {
    list.split(',').filter(|entry| !entry.is_empty()).map(str::parse).collect()
}

impl KubeProxyFlags {
    pub fn into_configuration(self, conntrack: Conntrack) -> Configuration {
        let non_empty = |text: Option<String>| text.filter(|text| !text.is_empty());
        let section = Section {
            masquerade_all: self.masquerade_all,
            masquerade_bit: self.iptables_masquerade_bit,
            localhost_node_ports: None,
            sync_period: self.iptables_sync_period,
            min_sync_period: self.iptables_min_sync_period,
        };
        Configuration {
            mode: self.proxy_mode,
            client_connection: ClientConnection { kubeconfig: non_empty(self.kubeconfig).map(PathBuf::from) },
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
                scheduler: non_empty(self.ipvs_scheduler),
            },
            conntrack,
            oom_score_adj: self.oom_score_adj,
            ..Configuration::default()
        }
    }
}
