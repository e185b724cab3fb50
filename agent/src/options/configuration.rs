//! The fields of a KubeProxyConfiguration that nodeweir honours.

use std::io::Read;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use nodeweir_model::services::Scheduler;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::node_ports::NodePortEntry;
use super::values::{BindAddress, LogFormat, Ranges, Span, Switch};

const MAX_FILE: u64 = 1 << 20;

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Configuration {
    pub api_version: ApiVersion,
    pub kind: ConfigurationKind,
    pub mode: Mode,
    pub hostname_override: Option<String>,
    pub client_connection: ClientConnection,
    pub bind_address: Option<IpAddr>,
    pub healthz_bind_address: Option<BindAddress>,
    pub metrics_bind_address: Option<BindAddress>,
    pub bind_address_hard_fail: bool,
    #[serde(rename = "clusterCIDR")]
    pub cluster_cidr: Ranges,
    pub detect_local_mode: Option<DetectLocalMode>,
    pub detect_local: DetectLocal,
    pub node_port_addresses: Vec<NodePortEntry>,
    pub iptables: Section,
    pub nftables: Section,
    pub ipvs: Ipvs,
    pub conntrack: Conntrack,
    pub oom_score_adj: Option<i16>,
    pub logging: Logging,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub enum ApiVersion {
    #[default]
    #[serde(rename = "kubeproxy.config.k8s.io/v1alpha1")]
    V1Alpha1,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub enum ConfigurationKind {
    #[default]
    KubeProxyConfiguration,
}

/// Selects defaults only: the rules are always nftables.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    #[value(alias = "")]
    Iptables,
    Ipvs,
    Nftables,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, ValueEnum)]
#[value(rename_all = "verbatim")]
pub enum DetectLocalMode {
    #[serde(rename = "ClusterCIDR")]
    #[value(name = "ClusterCIDR", alias = "")]
    ClusterCidr,
    #[serde(rename = "NodeCIDR")]
    #[value(name = "NodeCIDR")]
    NodeCidr,
    BridgeInterface,
    InterfaceNamePrefix,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct ClientConnection {
    pub kubeconfig: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DetectLocal {
    pub bridge_interface: Option<String>,
    pub interface_name_prefix: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Section {
    pub masquerade_all: bool,
    pub masquerade_bit: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub localhost_node_ports: Option<bool>,
    pub sync_period: Span,
    pub min_sync_period: Span,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Ipvs {
    pub sync_period: Span,
    pub min_sync_period: Span,
    pub scheduler: Option<String>,
}

/// Zero leaves a setting as it is.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, clap::Args)]
#[serde(default, rename_all = "camelCase")]
#[command(next_help_heading = "Conntrack (zero leaves a setting alone)")]
pub struct Conntrack {
    /// Entries for each CPU
    #[arg(long = "conntrack-max-per-core", value_name = "N", default_value_t = Self::default().max_per_core)]
    pub max_per_core: u32,
    /// Entries at least
    #[arg(long = "conntrack-min", value_name = "N", default_value_t = Self::default().min)]
    pub min: u32,
    /// Idle time of established TCP connections
    #[arg(long = "conntrack-tcp-timeout-established", value_name = "TIME", default_value_t = Self::default().tcp_established_timeout)]
    pub tcp_established_timeout: Span,
    /// Idle time of half-closed TCP connections
    #[arg(long = "conntrack-tcp-timeout-close-wait", value_name = "TIME", default_value_t = Self::default().tcp_close_wait_timeout)]
    pub tcp_close_wait_timeout: Span,
    /// Accept TCP segments outside the window
    #[arg(long = "conntrack-tcp-be-liberal", switch = false)]
    pub tcp_be_liberal: bool,
    /// Idle time of unanswered UDP flows
    #[arg(long = "conntrack-udp-timeout", value_name = "TIME", default_value = "0s")]
    pub udp_timeout: Span,
    /// Idle time of answered UDP flows
    #[arg(long = "conntrack-udp-timeout-stream", value_name = "TIME", default_value = "0s")]
    pub udp_stream_timeout: Span,
}

impl Default for Conntrack {
    fn default() -> Self {
        Self {
            max_per_core: 32768,
            min: 131_072,
            tcp_established_timeout: Span(Duration::from_hours(24)),
            tcp_close_wait_timeout: Span(Duration::from_hours(1)),
            tcp_be_liberal: false,
            udp_timeout: Span::default(),
            udp_stream_timeout: Span::default(),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct Logging {
    pub format: LogFormat,
    pub verbosity: u32,
}

#[derive(Debug, Default)]
pub struct Loaded {
    pub configuration: Configuration,
    pub unknown_fields: Vec<String>,
}

impl Configuration {
    pub fn load(path: &Path) -> Result<Loaded> {
        let read = || {
            let mut bytes = Vec::new();
            std::fs::File::open(path)?.take(MAX_FILE + 1).read_to_end(&mut bytes)?;
            ensure!(bytes.len() as u64 <= MAX_FILE, "it is larger than 1 MiB");
            Self::parse(&bytes)
        };
        read().with_context(|| format!("cannot use configuration file {}", path.display()))
    }

    /// Takes YAML, and so JSON.
    pub fn parse(bytes: &[u8]) -> Result<Loaded> {
        let document = serde_saphyr::from_reader::<_, Value>(bytes);
        let mut document = document.map_err(|error| anyhow::anyhow!("{}", error.without_snippet()))?;
        if !document.is_object() {
            bail!("it holds no KubeProxyConfiguration");
        }
        drop_blanks(&mut document);
        let mut unknown_fields = Vec::new();
        let mut note = |path: serde_ignored::Path| unknown_fields.push(path.to_string());
        let configuration = serde_path_to_error::deserialize(serde_ignored::Deserializer::new(document, &mut note));
        let configuration = configuration.map_err(|error| anyhow::anyhow!("{error}"))?;
        unknown_fields.retain(|path| !super::ignored::is_known_field(path));
        Ok(Loaded { configuration, unknown_fields })
    }

    /// The scheduler of Services that name none, or the reason why the configured one is ignored.
    pub fn scheduler(&self) -> Result<Scheduler, &'static str> {
        match (&self.ipvs.scheduler, self.mode) {
            (None, _) => Ok(Scheduler::Random),
            (Some(name), Mode::Ipvs) => Scheduler::of_ipvs(name).ok_or("only rr, sh and mh have a counterpart here"),
            (Some(_), _) => Err("the mode is not ipvs"),
        }
    }

    /// The section that holds this mode's masquerade settings, with its name.
    pub(super) fn section(&self) -> (&'static str, &Section) {
        if self.mode == Mode::Nftables { ("nftables", &self.nftables) } else { ("iptables", &self.iptables) }
    }
}

/// kubeadm writes `null` and `""` for what it leaves at the default.
fn drop_blanks(value: &mut Value) {
    if let Value::Object(fields) = value {
        fields.retain(|_, field| !field.is_null() && field != "");
        fields.values_mut().for_each(drop_blanks);
    }
}
