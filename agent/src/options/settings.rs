//! From flags and a KubeProxyConfiguration to the settings that the features use.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;
use nodeweir_link::packet_path::{MASQUERADE_MARK_BIT, WIREGUARD_MARK};
use nodeweir_model::Family;
use nodeweir_model::pod_network::Encryption;
use nodeweir_model::services::Scheduler;

use super::configuration::{Configuration, DetectLocalMode, Mode};
use super::flags::Flags;
use super::node_ports::{Entry, NodePortAddresses};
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
    /// Policies must see the node's own pods as who they are, whichever address of a Service they dial.
    pub spares_own_pods: bool,
    pub masquerade_mark: u32,
    pub min_sync_period: Duration,
    /// For Services that name none.
    pub scheduler: Scheduler,
}

impl Options {
    pub fn new(flags: Flags, configuration: Configuration) -> Result<Self> {
        let node_name =
            flags.hostname_override.clone().filter(|name| !name.is_empty()).or(configuration.hostname_override.clone());
        let node_name = match node_name {
            Some(name) => name,
            None => nix::unistd::gethostname().context("cannot read the host name")?.to_string_lossy().into_owned(),
        };
        let node_name = node_name.trim().to_lowercase();
        let plain = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
        ensure!(
            !node_name.is_empty() && node_name.chars().all(plain),
            "hostnameOverride: {node_name:?} is not a node name"
        );

        let ipv6 = configuration.bind_address.is_some_and(|ip| ip.is_ipv6());
        let (any, localhost) = match ipv6 {
            true => (Ipv6Addr::UNSPECIFIED.into(), Ipv6Addr::LOCALHOST.into()),
            false => (Ipv4Addr::UNSPECIFIED.into(), Ipv4Addr::LOCALHOST.into()),
        };
        let listen = |address: Option<BindAddress>, ip, port| match address {
            Some(BindAddress::Off) => None,
            Some(BindAddress::At { ip: given, port: given_port }) => {
                Some(SocketAddr::new(given.unwrap_or(ip), given_port.unwrap_or(port)))
            }
            None => Some(SocketAddr::new(ip, port)),
        };

        let (name, section) = configuration.section();
        let bit = section.masquerade_bit.unwrap_or(MASQUERADE_MARK_BIT);
        ensure!(bit < 32, "{name}.masqueradeBit: {bit} is not between 0 and 31");
        let (name, periods) = if configuration.mode == Mode::Ipvs {
            ("ipvs", configuration.ipvs.periods())
        } else {
            (name, section.periods())
        };
        let [sync_period, min_sync_period] = periods;
        let sync_period = if sync_period.is_zero() { Duration::from_secs(30) } else { sync_period };
        ensure!(min_sync_period <= sync_period, "{name}.minSyncPeriod: it is longer than syncPeriod");
        let ranges = &configuration.cluster_cidr.0;
        ensure!(
            Family::ALL.iter().all(|family| family.ranges(ranges).len() < 2),
            "clusterCIDR: give at most one range of each family"
        );

        ensure!(flags.pod_network || !flags.fast_path, "--fast-path: it needs --pod-network");
        if let Encryption::WireGuard { port } = flags.encryption() {
            ensure!(flags.pod_network, "--encryption: it needs --pod-network");
            ensure!(port != flags.vxlan_port, "--wireguard-port: {port} is the port of VXLAN");
            ensure!(
                ![1 << bit, flags.dns.mark()].contains(&WIREGUARD_MARK),
                "--encryption: it needs bit {} of the packet mark; choose another masquerade or DNS bit",
                WIREGUARD_MARK.ilog2()
            );
        }

        let caches = &flags.dns.caches;
        let usable = |ip: &IpAddr| {
            !ip.is_loopback()
                && !ip.is_unspecified()
                && !ip.is_multicast()
                && !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
        };
        ensure!(
            caches.iter().all(usable)
                && Family::ALL.iter().all(|family| caches.iter().filter(|&&ip| family.has(ip)).count() < 2),
            "--node-local-dns: give at most one address of each family, such as 169.254.20.10 and fd00::a9fe:140a"
        );
        ensure!(caches.is_empty() || flags.dns.dns_mark_bit != bit, "--dns-mark-bit: {bit} is the masquerade bit");

        // Without Services, kube-proxy may be running too, and needs its ports.
        let [health_port, metrics_port] = if flags.services { [10256, 10249] } else { [10276, 10269] };
        let proxy = ProxyOptions {
            node_address: configuration.bind_address.filter(|ip| !ip.is_unspecified() && !ip.is_loopback()),
            health_address: listen(configuration.healthz_bind_address, any, health_port),
            cluster_ranges: ranges.clone(),
            detect_pods: detect_pods(&configuration, flags.pod_network)?,
            node_port_addresses: node_port_addresses(&configuration),
            masquerade_all: section.masquerade_all,
            spares_own_pods: flags.pod_network && flags.network_policy && !section.masquerade_all,
            masquerade_mark: 1 << bit,
            min_sync_period,
            scheduler: configuration.scheduler().unwrap_or_default(),
        };
        let metrics_address = listen(configuration.metrics_bind_address, localhost, metrics_port);
        let opens_firewall = flags.open_firewall.unwrap_or(configuration.mode != Mode::Nftables);
        Ok(Self { flags, configuration, node_name, metrics_address, sync_period, opens_firewall, proxy })
    }
}

fn node_port_addresses(configuration: &Configuration) -> NodePortAddresses {
    let mut entries = configuration.node_port_addresses.clone();
    if entries.is_empty() {
        entries.push(if configuration.mode == Mode::Nftables { Entry::Primary } else { Entry::All });
    }
    let implies_localhost =
        configuration.mode == Mode::Iptables && configuration.iptables.localhost_node_ports != Some(false);
    NodePortAddresses { entries, implies_localhost }
}

fn detect_pods(configuration: &Configuration, pod_network: bool) -> Result<DetectPods> {
    let link = |field: &str, name: &Option<String>, suffix: &str| match name {
        Some(name) if (1..16).contains(&name.len()) => Ok(DetectPods::Link(format!("{name}{suffix}"))),
        _ => bail!("detectLocal.{field}: this detectLocalMode needs a link name of 1 to 15 bytes"),
    };
    let links = &configuration.detect_local;
    match configuration.detect_local_mode {
        None if pod_network && configuration.cluster_cidr.0.is_empty() => Ok(DetectPods::NodeRanges),
        None | Some(DetectLocalMode::ClusterCidr) => Ok(DetectPods::ClusterRanges),
        Some(DetectLocalMode::NodeCidr) => Ok(DetectPods::NodeRanges),
        Some(DetectLocalMode::BridgeInterface) => link("bridgeInterface", &links.bridge_interface, ""),
        Some(DetectLocalMode::InterfaceNamePrefix) => link("interfaceNamePrefix", &links.interface_name_prefix, "*"),
    }
}
