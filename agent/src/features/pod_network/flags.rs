//! The pod network's flags.

use anyhow::{Result, ensure};
use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use ipnet::IpNet;
use nodeweir_link::packet_path::tunnel_mark;
use nodeweir_model::Family;
use nodeweir_model::pod_network::{Encryption, MasqueradePorts, NetworkSettings, Underlay};

use crate::options::{Options, Span, Switch, parse_range};
use crate::sources::Facts;

#[derive(clap::Args)]
#[command(next_help_heading = "Pod network")]
pub struct NetworkFlags {
    /// Install the CNI plugin, route between nodes and masquerade
    #[arg(long, switch = false)]
    pub pod_network: bool,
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
    /// The UDP port of the VXLAN tunnels
    #[arg(long, value_name = "PORT", default_value_t = 4789, value_parser = clap::value_parser!(u16).range(1..))]
    pub vxlan_port: u16,
    /// How often to ping a few other nodes for the metrics; 0 for never
    #[arg(long, value_name = "DURATION", default_value = "30s")]
    pub probe_period: Span,
    /// Encrypt pods' traffic between nodes; needs --pod-network
    #[arg(long, value_name = "MODE", default_value = "none")]
    encryption: EncryptionMode,
    /// The UDP port of WireGuard
    #[arg(long, value_name = "PORT", default_value_t = 51820, value_parser = clap::value_parser!(u16).range(1..))]
    wireguard_port: u16,
}

#[derive(Clone, Copy, ValueEnum)]
enum EncryptionMode {
    None,
    Wireguard,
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

impl NetworkFlags {
    pub fn settings(&self, options: &Options) -> NetworkSettings {
        NetworkSettings {
            node_name: options.node_name.clone(),
            underlay: self.underlay,
            tunnel_port: self.vxlan_port,
            pod_mtu: self.pod_mtu,
            cluster_ranges: options.proxy.cluster_ranges.clone(),
            guarded_ranges: Vec::new(),
            excluded: self.masquerade_exclude.clone(),
            masquerade_ports: self.masquerade_ports,
            masquerade_mark: options.proxy.masquerade_mark,
            encryption: match self.encryption {
                EncryptionMode::None => Encryption::None,
                EncryptionMode::Wireguard => Encryption::WireGuard { port: self.wireguard_port },
            },
        }
    }

    pub fn validate(&self, options: &Options, facts: &Facts) -> Result<()> {
        let dns_mark = facts.dns_cache.get().map_or(0, |cache| cache.mark);
        ensure!(
            !self.pod_network || (options.proxy.masquerade_mark | dns_mark) & tunnel_mark::FIELD == 0,
            "--pod-network: it needs bits 9 to 11 of the packet mark; choose another masquerade or DNS bit"
        );
        let Encryption::WireGuard { port } = self.settings(options).encryption else { return Ok(()) };
        ensure!(self.pod_network, "--encryption: it needs --pod-network");
        ensure!(port != self.vxlan_port, "--wireguard-port: {port} is the port of VXLAN");
        Ok(())
    }
}
