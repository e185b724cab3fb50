//! The flags of the agent as a whole, and those that more than one feature reads.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Command, FromArgMatches};
use nodeweir_kernel::bpf::Hook;
use nodeweir_link::packet_path::DNS_ZONE;
use nodeweir_model::services::Name;

use super::configuration::{Configuration, Conntrack, Loaded};
use super::ignored::IgnoredFlags;
use super::kube_proxy_flags::KubeProxyFlags;
use super::values::{LogFormat, Switch, parse_name};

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
    #[command(flatten)]
    pub folders: Folders,
    /// Attach eBPF programs through clsact, as on kernels before 6.6, rather than tcx
    #[arg(long, switch = false)]
    bpf_clsact: bool,
    /// Proxy Services; turn it off to run beside kube-proxy
    #[arg(long, switch = true)]
    pub services: bool,
    /// Answer ARP and NDP for, or announce, the addresses that LoadBalancer Services have from an AddressPool
    #[arg(long, switch = false)]
    pub load_balancer: bool,
    /// Let the pods that an EgressAddress selects leave the cluster only with its address; it needs --pod-network
    #[arg(long, switch = false)]
    pub egress_addresses: bool,
    /// Write every flow, allowed ones too, to standard output as a line of JSON
    #[arg(long, switch = false)]
    pub flow_log: bool,
    /// Keep other programs from changing or flushing our tables, if one of them protects pods and the kernel can
    #[arg(long, switch = true)]
    pub lock_tables: bool,
    /// Let Services and pods through a firewall in iptables [default: on, except in nftables mode]
    #[arg(long, switch = true, default_value = None)]
    pub open_firewall: Option<bool>,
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
    pub cluster_dns: ClusterDnsFlags,
    #[command(flatten)]
    proxy: KubeProxyFlags,
    #[command(flatten)]
    conntrack: Conntrack,
    #[command(flatten)]
    _ignored: IgnoredFlags,
}

#[derive(Clone, Debug, Args)]
pub struct Folders {
    /// Where the databases and the agent's socket are
    #[arg(long, value_name = "DIR", default_value = nodeweir_cni::DEFAULT_STATE_DIR)]
    pub state_dir: PathBuf,
    /// Where eBPF links and maps are pinned; the agent mounts a bpffs there if need be
    #[arg(long, value_name = "DIR", default_value = "/run/nodeweir/bpf")]
    pub bpf_dir: PathBuf,
    /// Where the runtime looks for CNI configuration
    #[arg(long, value_name = "DIR", default_value = "/etc/cni/net.d")]
    pub cni_conf_dir: PathBuf,
    /// Where the runtime looks for CNI plugins
    #[arg(long, value_name = "DIR", default_value = "/opt/cni/bin")]
    pub cni_bin_dir: PathBuf,
    /// Where the runtime looks for CDI specs, through which containers wait for their claimed NICs
    #[arg(long, value_name = "DIR")]
    pub cdi_dir: Option<PathBuf>,
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "The cluster DNS")]
pub struct ClusterDnsFlags {
    /// The Service in the pods' resolv.conf
    #[arg(long = "cluster-dns-service", value_name = "NS/NAME", default_value = "kube-system/kube-dns")]
    #[arg(value_parser = parse_name)]
    pub service: Name,
    /// The conntrack zone of queries to the node's cache; the forwarder for domain names takes the next
    #[arg(long = "dns-zone", value_name = "ZONE", default_value_t = DNS_ZONE)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    pub zone: u16,
}

/// What a command needs to write to its Node.
#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "To remove the Node's annotations")]
pub struct NodeAccess {
    /// Credentials for the API server [default: the pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<String>,
    /// The API server's URL [default: from the kubeconfig]
    #[arg(long, value_name = "URL")]
    master: Option<String>,
    /// The Node's name [default: the host name]
    #[arg(long, value_name = "NAME")]
    hostname_override: Option<String>,
}

impl Flags {
    /// For a command that runs no agent: the default flags without Services, and with these folders and credentials.
    pub fn with(folders: Folders, NodeAccess { kubeconfig, master, hostname_override }: NodeAccess) -> Self {
        let matches = Self::augment_args(Command::new("").version("")).get_matches_from([""]);
        let mut flags = Self::from_arg_matches(&matches).expect("every flag is optional");
        flags.proxy.kubeconfig = kubeconfig;
        Self { folders, master, hostname_override, services: false, ..flags }
    }

    /// Whether a feature is on that has addresses to float or to announce.
    pub fn has_edge(&self) -> bool {
        self.load_balancer || self.egress_addresses
    }

    pub fn names_api_server(&self) -> bool {
        self.master.is_some() || self.proxy.kubeconfig.is_some()
    }

    pub fn bpf_hook(&self) -> Hook {
        if self.bpf_clsact { Hook::Clsact } else { Hook::best() }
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
