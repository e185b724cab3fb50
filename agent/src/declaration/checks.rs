//! The checks that several features need.

use std::collections::BTreeSet;

use anyhow::Result;
use ipnet::IpNet;
use nodeweir_kernel::conntrack::Conntrack;
use nodeweir_kernel::services::ServiceTable;
use nodeweir_kernel::{Nftables, bpf};
use nodeweir_link::{Netlink, packet_path, sysctl};
use nodeweir_model::Family;

use super::examination::{Assessment, Examination, fault, ok, warning};
use super::feature::Declaration;
use super::firewall;
use crate::options::Options;
use crate::runtime::firewall::ProbedOpening;
use crate::sources::Facts;

/// The checks that follow from a feature's tables, openings and pins. `openings` are those of all features.
pub fn declared(
    declaration: &Declaration,
    options: &Options,
    facts: &Facts,
    openings: &[ProbedOpening],
    examination: &mut Examination,
) {
    if !declaration.tables.is_empty() {
        examination.check("nftables", nftables);
        examination.check("conntrack", conntrack);
    }
    if declaration.drops.is_some() {
        examination.check("flows", flows);
    }
    if !declaration.openings.is_empty() {
        examination.check("firewall", || firewall::check(options, facts, openings));
    }
    if declaration.locks_tables(&options.flags) {
        examination.check("table-lock", table_lock);
    }
    if declaration.pins.is_some() {
        examination.check("ebpf", ebpf);
    }
}

/// The checks for a feature that needs the node to forward pods' packets.
pub fn forwards(pod_ranges: &[IpNet], examination: &mut Examination) {
    examination.check("forwarding", || forwarding(pod_ranges));
    examination.check("rp-filter", reverse_path);
}

fn nftables() -> Result<Assessment> {
    let nftables = Nftables::open()?;
    packet_path::families().try_for_each(|family| ServiceTable::is_supported(&nftables, family))?;
    Conntrack::open()?.delete_udp(Family::V4, Some(0), 0, nftables.announcer(), |_| false)?;
    ok("the kernel takes our rules, and lists its connections")
}

fn conntrack() -> Result<Assessment> {
    let count = sysctl::get("net/netfilter/nf_conntrack_count")?;
    let most = sysctl::get("net/netfilter/nf_conntrack_max")?;
    let detail = format!("{count} of {most} entries");
    if most > 0 && 10 * count >= 9 * most {
        fault(detail, "raise --conntrack-max-per-core (in the chart's extraArgs) or net.netfilter.nf_conntrack_max")
    } else {
        ok(detail)
    }
}

fn flows() -> Result<Assessment> {
    if !Nftables::open()?.can_log() {
        return warning(
            "the kernel cannot log packets, so `nodeweir flows` shows no drops".into(),
            "use a kernel with the modules nft_log, nft_limit and nfnetlink_log, and restart the agent",
        );
    }
    if sysctl::get("net/netfilter/nf_conntrack_events").unwrap_or(0) == 0 {
        return warning(
            "conntrack makes no events, so `nodeweir flows` shows no allowed flows".into(),
            "set net.netfilter.nf_conntrack_events to 2, or to 1 before Linux 5.19",
        );
    }
    ok("the kernel tells of drops and of new connections")
}

fn table_lock() -> Result<Assessment> {
    if Nftables::open()?.lock_tables() {
        return ok("no other program can flush the tables that protect pods while the agent runs");
    }
    warning(
        "the kernel cannot lock a table, so after `nft flush ruleset` pods lose packets until the repair".into(),
        "use Linux 6.9 or later, or remove `flush ruleset` from the firewall's configuration",
    )
}

fn ebpf() -> Result<Assessment> {
    match bpf::is_supported() {
        Ok(true) => ok("the kernel loads classifiers"),
        Ok(false) => fault(
            "the kernel has no eBPF classifiers".into(),
            "use a kernel with CONFIG_BPF_SYSCALL and CONFIG_NET_CLS_BPF",
        ),
        Err(error) => fault(error.to_string(), "run privileged, on a kernel that is not locked down"),
    }
}

fn forwarding(ranges: &[IpNet]) -> Result<Assessment> {
    let names = [(Family::V4, "net/ipv4/ip_forward"), (Family::V6, "net/ipv6/conf/all/forwarding")];
    for (family, name) in names {
        let in_use = !family.ranges(ranges).is_empty() || ranges.is_empty() && family == Family::V4;
        if in_use && sysctl::get(name)? == 0 {
            let fix = "set it to 1, and remove the line under /etc/sysctl.d that turns it off";
            return fault(format!("{} is 0, so pods reach nothing", name.replace('/', ".")), fix);
        }
    }
    ok("on")
}

fn reverse_path() -> Result<Assessment> {
    let mut netlink = Netlink::open()?;
    let defaults = netlink.routes()?.into_iter().filter(|route| route.destination == Family::V4.everything());
    let uplinks: BTreeSet<_> = defaults.filter_map(|route| route.target.link()).collect();
    for link in netlink.links()?.iter().filter(|link| uplinks.len() > 1 && uplinks.contains(&link.index)) {
        let mode = |name: &str| sysctl::get(&format!("net/ipv4/conf/{name}/rp_filter"));
        if mode("all")?.max(mode(&link.name)?) == 1 {
            let detail = format!(
                "strict on {}, and the node has {} default routes: some clients are dropped",
                link.name,
                uplinks.len()
            );
            return warning(detail, "set net.ipv4.conf.all.rp_filter to 2");
        }
    }
    ok("loose, or the node has one uplink")
}
