//! From flags and a KubeProxyConfiguration to the settings that the features use.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;
use nodeweir_link::packet_path::MASQUERADE_MARK_BIT;
use nodeweir_model::Family;
use nodeweir_model::services::Scheduler;

use super::configuration::{Configuration, DetectLocalMode, Mode};
use super::flags::Flags;
use super::node_ports::{NodePortAddresses, NodePortEntry};
use super::values::BindAddress;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DetectPods {
    ClusterRanges,
    NodeRanges,
    /// A name that ends in `*` is a prefix.
    Link(String),
}

#[derive(Clone, Debug)]
pub struct Options {
    pub flags: Flags,
    pub configuration: Configuration,
    pub node_name: String,
    pub metrics_address: Option<SocketAddr>,
    pub sync_period: Duration,
    pub opens_firewall: bool,
    pub proxy: ProxyOptions,
}

/// What decides the rules of Services.
#[derive(Clone, Debug)]
pub struct ProxyOptions {
    /// Replaces the Node's address of its family.
    pub node_address: Option<IpAddr>,
    pub health_address: Option<SocketAddr>,
    pub cluster_ranges: Vec<IpNet>,
    /// `None` if the configuration says nothing of pods' addresses.
    pub detect_pods: Option<DetectPods>,
    pub node_port_addresses: NodePortAddresses,
    pub masquerade_all: bool,
    pub masquerade_mark: u32,
    pub min_sync_period: Duration,
    /// For Services that name none.
    pub scheduler: Scheduler,
}

impl Options {
    pub fn new(flags: Flags, configuration: Configuration) -> Result<Self> {
        let node_name = node_name(&flags, &configuration)?;
        let (section_name, section) = configuration.section();
        let masquerade_bit = section.masquerade_bit.unwrap_or(MASQUERADE_MARK_BIT);
        ensure!(masquerade_bit < 32, "{section_name}.masqueradeBit: {masquerade_bit} is not between 0 and 31");
        let SyncPeriods { sync_period, min_sync_period } = sync_periods(&configuration)?;
        let ranges = &configuration.cluster_cidr.0;
        ensure!(
            Family::ALL.iter().all(|family| family.ranges(ranges).len() < 2),
            "clusterCIDR: give at most one range of each family"
        );

        let family = configuration.bind_address.map_or(Family::V4, Family::of);
        // Without Services, kube-proxy may be running too, and needs its ports.
        let default_health = SocketAddr::new(family.unspecified(), if flags.services { 10256 } else { 10276 });
        let default_metrics = SocketAddr::new(family.localhost(), if flags.services { 10249 } else { 10269 });
        let is_stated = configuration.detect_local_mode.is_some() || !ranges.is_empty();
        let proxy = ProxyOptions {
            node_address: configuration.bind_address.filter(|ip| !ip.is_unspecified() && !ip.is_loopback()),
            health_address: BindAddress::resolve(configuration.healthz_bind_address, default_health),
            cluster_ranges: ranges.clone(),
            detect_pods: is_stated.then(|| detect_pods(&configuration)).transpose()?,
            node_port_addresses: node_port_addresses(&configuration),
            masquerade_all: section.masquerade_all,
            masquerade_mark: 1 << masquerade_bit,
            min_sync_period,
            scheduler: configuration.scheduler().unwrap_or_default(),
        };
        let metrics_address = BindAddress::resolve(configuration.metrics_bind_address, default_metrics);
        let opens_firewall = flags.open_firewall.unwrap_or(configuration.mode != Mode::Nftables);
        Ok(Self { flags, configuration, node_name, metrics_address, sync_period, opens_firewall, proxy })
    }
}

fn node_name(flags: &Flags, configuration: &Configuration) -> Result<String> {
    let from_flag = flags.hostname_override.as_ref().filter(|name| !name.is_empty());
    let name = match from_flag.or(configuration.hostname_override.as_ref()) {
        Some(name) => name.clone(),
        None => nix::unistd::gethostname().context("cannot read the host name")?.to_string_lossy().into_owned(),
    };
    let name = name.trim().to_lowercase();
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    ensure!(!name.is_empty() && name.chars().all(is_plain), "hostnameOverride: {name:?} is not a node name");
    Ok(name)
}

struct SyncPeriods {
    sync_period: Duration,
    min_sync_period: Duration,
}

fn sync_periods(configuration: &Configuration) -> Result<SyncPeriods> {
    let (mut section_name, section) = configuration.section();
    let mut sync_period = section.sync_period.0;
    let mut min_sync_period = section.min_sync_period.0;
    if configuration.mode == Mode::Ipvs {
        section_name = "ipvs";
        sync_period = configuration.ipvs.sync_period.0;
        min_sync_period = configuration.ipvs.min_sync_period.0;
    }
    if sync_period.is_zero() {
        sync_period = Duration::from_secs(30);
    }
    ensure!(min_sync_period <= sync_period, "{section_name}.minSyncPeriod: it is longer than syncPeriod");
    Ok(SyncPeriods { sync_period, min_sync_period })
}

fn node_port_addresses(configuration: &Configuration) -> NodePortAddresses {
    let mut entries = configuration.node_port_addresses.clone();
    if entries.is_empty() {
        entries.push(if configuration.mode == Mode::Nftables { NodePortEntry::Primary } else { NodePortEntry::All });
    }
    let implies_localhost =
        configuration.mode == Mode::Iptables && configuration.iptables.localhost_node_ports != Some(false);
    NodePortAddresses { entries, implies_localhost }
}

fn detect_pods(configuration: &Configuration) -> Result<DetectPods> {
    let link = |field: &str, name: &Option<String>, suffix: &str| match name {
        Some(name) if (1..16).contains(&name.len()) => Ok(DetectPods::Link(format!("{name}{suffix}"))),
        _ => bail!("detectLocal.{field}: this detectLocalMode needs a link name of 1 to 15 bytes"),
    };
    let links = &configuration.detect_local;
    match configuration.detect_local_mode {
        None | Some(DetectLocalMode::ClusterCidr) => Ok(DetectPods::ClusterRanges),
        Some(DetectLocalMode::NodeCidr) => Ok(DetectPods::NodeRanges),
        Some(DetectLocalMode::BridgeInterface) => link("bridgeInterface", &links.bridge_interface, ""),
        Some(DetectLocalMode::InterfaceNamePrefix) => link("interfaceNamePrefix", &links.interface_name_prefix, "*"),
    }
}
