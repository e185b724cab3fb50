//! From flags and a KubeProxyConfiguration to the settings that the features use.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;
use nodeweir_link::packet_path::{MASQUERADE_MARK_BIT, WIREGUARD_MARK};
use nodeweir_model::Family;
use nodeweir_model::pod_network::Encryption;
use nodeweir_model::services::Scheduler;

use super::configuration::{Configuration, DetectLocalMode, Mode};
use super::flags::{DnsFlags, Flags};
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
    pub detect_pods: DetectPods,
    pub node_port_addresses: NodePortAddresses,
    pub masquerade_all: bool,
    /// Do not masquerade the node's own pods, so that policies see their addresses whichever Service address they dial.
    pub spares_own_pods: bool,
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
        check_pod_network_flags(&flags, masquerade_bit)?;
        check_dns_flags(&flags.dns, masquerade_bit)?;

        let family = configuration.bind_address.map_or(Family::V4, Family::of);
        // Without Services, kube-proxy may be running too, and needs its ports.
        let default_health = SocketAddr::new(family.unspecified(), if flags.services { 10256 } else { 10276 });
        let default_metrics = SocketAddr::new(family.localhost(), if flags.services { 10249 } else { 10269 });
        let proxy = ProxyOptions {
            node_address: configuration.bind_address.filter(|ip| !ip.is_unspecified() && !ip.is_loopback()),
            health_address: BindAddress::resolve(configuration.healthz_bind_address, default_health),
            cluster_ranges: ranges.clone(),
            detect_pods: detect_pods(&flags, &configuration)?,
            node_port_addresses: node_port_addresses(&configuration),
            masquerade_all: section.masquerade_all,
            spares_own_pods: flags.pod_network && flags.network_policy && !section.masquerade_all,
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

fn check_pod_network_flags(flags: &Flags, masquerade_bit: u8) -> Result<()> {
    ensure!(flags.pod_network || !flags.fast_path, "--fast-path: it needs --pod-network");
    if let Encryption::WireGuard { port } = flags.encryption() {
        ensure!(flags.pod_network, "--encryption: it needs --pod-network");
        ensure!(port != flags.vxlan_port, "--wireguard-port: {port} is the port of VXLAN");
        ensure!(
            ![1 << masquerade_bit, flags.dns.mark()].contains(&WIREGUARD_MARK),
            "--encryption: it needs bit {} of the packet mark; choose another masquerade or DNS bit",
            WIREGUARD_MARK.ilog2()
        );
    }
    Ok(())
}

fn check_dns_flags(dns: &DnsFlags, masquerade_bit: u8) -> Result<()> {
    let is_usable = |ip: &IpAddr| {
        let is_link_local = matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        !ip.is_loopback() && !ip.is_unspecified() && !ip.is_multicast() && !is_link_local
    };
    let has_at_most_one = |family: &Family| dns.caches.iter().filter(|&&ip| family.has(ip)).count() <= 1;
    ensure!(
        dns.caches.iter().all(is_usable) && Family::ALL.iter().all(has_at_most_one),
        "--node-local-dns: give at most one address of each family, such as 169.254.20.10 and fd00::a9fe:140a"
    );
    ensure!(
        !dns.is_on() || dns.dns_mark_bit != masquerade_bit,
        "--dns-mark-bit: {masquerade_bit} is the masquerade bit"
    );
    Ok(())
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

fn detect_pods(flags: &Flags, configuration: &Configuration) -> Result<DetectPods> {
    let link = |field: &str, name: &Option<String>, suffix: &str| match name {
        Some(name) if (1..16).contains(&name.len()) => Ok(DetectPods::Link(format!("{name}{suffix}"))),
        _ => bail!("detectLocal.{field}: this detectLocalMode needs a link name of 1 to 15 bytes"),
    };
    let links = &configuration.detect_local;
    match configuration.detect_local_mode {
        None if flags.pod_network && configuration.cluster_cidr.0.is_empty() => Ok(DetectPods::NodeRanges),
        None | Some(DetectLocalMode::ClusterCidr) => Ok(DetectPods::ClusterRanges),
        Some(DetectLocalMode::NodeCidr) => Ok(DetectPods::NodeRanges),
        Some(DetectLocalMode::BridgeInterface) => link("bridgeInterface", &links.bridge_interface, ""),
        Some(DetectLocalMode::InterfaceNamePrefix) => link("interfaceNamePrefix", &links.interface_name_prefix, "*"),
    }
}
