use std::time::Duration;

use anyhow::Result;
use clap::{Args, Command, FromArgMatches};
use nodeweir_model::arbitrary::seeded;
use proptest::prelude::*;

use super::configuration::Configuration;
use super::values::Span;
use super::*;

/// As `kubeadm init` writes it.
const KUBEADM: &str = include_str!("kubeadm.yaml");

impl Options {
    pub fn from_flags(line: &str) -> Result<Self> {
        let command = Flags::augment_args(Command::new("agent").no_binary_name(true));
        let flags = Flags::from_arg_matches(&command.try_get_matches_from(line.split_whitespace())?)?;
        let configuration = flags.configuration()?.configuration;
        Self::new(flags, configuration)
    }
}

fn from_file(text: &str) -> Result<Options> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, text)?;
    Options::from_flags(&format!("--masquerade-all --hostname-override=Node-1 --config={}", file.path().display()))
}

#[test]
fn kubeadms_zeros_mean_the_defaults() {
    assert_eq!(Configuration::parse(KUBEADM.as_bytes()).unwrap().unknown_fields, [""; 0]);
    let options = from_file(KUBEADM).unwrap();
    assert_eq!(options.node_name, "node-1");
    assert!(!options.proxy.masquerade_all);
    assert_eq!(options.proxy.masquerade_mark, 0x4000);
    assert_eq!(options.sync_period, Duration::from_secs(30));
    assert_eq!(options.proxy.health_address, "0.0.0.0:10256".parse().ok());
    assert_eq!(options.configuration.conntrack, Conntrack { max_per_core: 0, ..Conntrack::default() });
}

#[test]
fn a_file_reads_alike_however_it_was_saved() {
    let clean = Configuration::parse(KUBEADM.as_bytes()).unwrap().configuration;
    let json = serde_json::to_string_pretty(&serde_saphyr::from_str::<serde_json::Value>(KUBEADM).unwrap()).unwrap();
    let utf16 = [0xfeff].into_iter().chain(KUBEADM.encode_utf16()).flat_map(u16::to_le_bytes).collect();
    for bytes in [
        KUBEADM.replace('\n', "\r\n").into_bytes(),
        format!("\u{feff}{KUBEADM}").into(),
        format!("# ours\n---\n{}\n", KUBEADM.replace('\n', " # why\n")).into(),
        json.replace("  ", "\t").into(),
        serde_saphyr::to_string(&clean).unwrap().into(),
        utf16,
    ] {
        assert_eq!(Configuration::parse(&bytes).unwrap().configuration, clean);
    }
}

#[test]
fn a_wrong_value_names_its_field() {
    for (text, named) in [
        ("mode: userspace", "mode"),
        ("clusterCIDR: 10.0.0.0/33", "clusterCIDR"),
        ("clusterCIDR: 10.0.0.0/8,11.0.0.0/8", "clusterCIDR"),
        ("iptables: {syncPeriod: soon}", "iptables.syncPeriod"),
        ("iptables: {syncPeriod: 5m0}", "iptables.syncPeriod"),
        ("iptables: {syncPeriod: -5s}", "iptables.syncPeriod"),
        ("iptables: {syncPeriod: 9999999h}", "iptables.syncPeriod"),
        ("{mode: nftables, nftables: {masqueradeBit: 32}}", "nftables.masqueradeBit"),
        ("nodePortAddresses: [primary, everywhere]", "nodePortAddresses[1]"),
        ("conntrack: {min: -1}", "conntrack.min"),
        ("detectLocalMode: BridgeInterface", "detectLocal.bridgeInterface"),
        ("kind: KubeletConfiguration", "kind"),
        ("", "no KubeProxyConfiguration"),
        (&"#".repeat(2 << 20), "1 MiB"),
    ] {
        let error = format!("{:#}", from_file(text).unwrap_err());
        assert!(error.contains(named), "{error}");
    }
}

#[test]
fn flags_read_as_gos_do() {
    let line = "--services=false --log-dir /tmp --v 2 --healthz-port=0 --masquerade-all=false --masquerade-all";
    let options = Options::from_flags(line).unwrap();
    assert_eq!(options.proxy.health_address, None);
    assert_eq!(options.metrics_address, "127.0.0.1:10269".parse().ok());
    assert!(options.proxy.masquerade_all);
    assert_eq!(Options::from_flags("--bind-address=::").unwrap().metrics_address, "[::1]:10249".parse().ok());
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn durations_add_up(hours in 0..100_u64, minutes in 0..100_u64, milliseconds in 0..100_000_u64) {
        let Span(span) = format!("{hours}h{minutes}m{milliseconds}ms").parse().unwrap();
        let expected = Duration::from_millis(milliseconds + 60_000 * (minutes + 60 * hours));
        prop_assert!(span.abs_diff(expected) < Duration::from_micros(1));
    }

    #[test]
    fn a_damaged_file_is_an_error_or_a_configuration(edits in prop::collection::vec((0..KUBEADM.len(), any::<u8>()), 1..4)) {
        let mut bytes = KUBEADM.as_bytes().to_vec();
        for (at, byte) in edits {
            bytes[at] = byte;
        }
        if let Err(error) = Configuration::parse(&bytes) {
            prop_assert!(!error.to_string().is_empty());
        }
    }
}
