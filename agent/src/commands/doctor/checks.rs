//! Each check reads, and changes nothing.

use std::collections::BTreeSet;
use std::os::unix::net::UnixStream;

use anyhow::Result;
use nodeweir_kernel::conntrack::Conntrack;
use nodeweir_kernel::services::ServiceTable;
use nodeweir_kernel::{Nftables, bpf, rivals};
use nodeweir_link::{Netlink, sysctl};
use nodeweir_model::{Family, POD_LINK_PREFIX};

use super::{Finding, Grade};
use crate::api::Api;
use crate::commands::status;
use crate::options::Options;
use crate::pod_network::install;

struct Verdict(Grade, String, Option<&'static str>);

fn ok(detail: impl Into<String>) -> Result<Verdict> {
    Ok(Verdict(Grade::Ok, detail.into(), None))
}

fn warning(detail: String, fix: &'static str) -> Result<Verdict> {
    Ok(Verdict(Grade::Warning, detail, Some(fix)))
}

fn fault(detail: String, fix: &'static str) -> Result<Verdict> {
    Ok(Verdict(Grade::Fault, detail, Some(fix)))
}

/// A check that cannot run is a fault, and its error says what to do.
fn finding(check: &str, verdict: Result<Verdict>) -> Finding {
    let Verdict(result, detail, fix) =
        verdict.unwrap_or_else(|error| Verdict(Grade::Fault, format!("{error:#}"), None));
    Finding { check: check.into(), result, detail, fix: fix.map(Into::into) }
}

pub fn node(options: &Options) -> Vec<Finding> {
    type Check = fn(&Options) -> Result<Verdict>;
    let flags = &options.flags;
    let (pods, dns) = (flags.pod_network.enabled, flags.dns.is_on());
    let (forwards, filters) = (flags.services || pods, flags.services || pods || dns || flags.network_policy);
    let checks: [(&str, bool, Check); 12] = [
        ("nftables", filters, nftables),
        ("table-lock", flags.wants_table_locks(), table_lock),
        ("leases", pods, leases),
        ("ebpf", dns || flags.dra.enabled, ebpf),
        ("forwarding", forwards, forwarding),
        ("rp-filter", forwards, reverse_path),
        ("firewall", forwards, firewall),
        ("rival-proxy", flags.services, rival_proxy),
        ("rival-cni", pods, rival_cni),
        ("conntrack", filters, conntrack),
        ("mtu", pods, mtu),
        ("nri", flags.dra.enabled, nri),
    ];
    checks.into_iter().filter(|it| it.1).map(|(name, _, check)| finding(name, check(options))).collect()
}

fn nftables(_: &Options) -> Result<Verdict> {
    let nftables = Nftables::open()?;
    sysctl::families().try_for_each(|family| ServiceTable::is_supported(&nftables, family))?;
    Conntrack::open()?.delete_udp(Family::V4, Some(0), 0, |_| false)?;
    ok("the kernel takes our rules, and lists its connections")
}

fn table_lock(_: &Options) -> Result<Verdict> {
    if Nftables::open()?.lock_tables() {
        return ok("no other program can flush the tables that protect pods while the agent runs");
    }
    warning(
        "the kernel cannot lock a table, so after `nft flush ruleset` pods are open until the repair".into(),
        "use Linux 6.9 or later, or remove `flush ruleset` from the firewall's configuration",
    )
}

fn leases(options: &Options) -> Result<Verdict> {
    let state_dir = &options.flags.state_dir;
    if !state_dir.join("leases.db").exists() {
        return ok("no pod has had an address yet");
    }
    match status::leases(state_dir) {
        Ok(leases) => ok(format!("{} addresses are leased", leases.len())),
        Err(error) => fault(
            format!("{error:#}; no pod can start"),
            "make the state directory writable, and end any process that `lslocks` shows on it",
        ),
    }
}

fn ebpf(_: &Options) -> Result<Verdict> {
    match bpf::is_supported() {
        Ok(true) => ok("the kernel loads classifiers"),
        Ok(false) => fault(
            "the kernel has no eBPF classifiers".into(),
            "use a kernel with CONFIG_BPF_SYSCALL and CONFIG_NET_CLS_BPF",
        ),
        Err(error) => fault(error.to_string(), "run privileged, on a kernel that is not locked down"),
    }
}

fn forwarding(options: &Options) -> Result<Verdict> {
    let ranges =
        install::installed(&options.flags).map_or_else(|| options.configuration.cluster_cidr.0.clone(), |it| it.ranges);
    let names = [(Family::V4, "net/ipv4/ip_forward"), (Family::V6, "net/ipv6/conf/all/forwarding")];
    for (family, name) in names {
        let in_use = !family.ranges(&ranges).is_empty() || ranges.is_empty() && family == Family::V4;
        if in_use && sysctl::get(name)? == 0 {
            let fix = "set it to 1, and remove the line under /etc/sysctl.d that turns it off";
            return fault(format!("{} is 0, so pods reach nothing", name.replace('/', ".")), fix);
        }
    }
    ok("on")
}

fn reverse_path(_: &Options) -> Result<Verdict> {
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

fn firewall(_: &Options) -> Result<Verdict> {
    match &rivals::forward_firewalls(&Nftables::open()?)?[..] {
        [] => ok("nothing drops forwarded traffic by default"),
        chains => fault(
            format!("{} drops forwarded traffic unless a rule accepts it", chains.join(" and ")),
            "make it accept by default, as with `iptables -P FORWARD ACCEPT`, or accept the pod ranges there in both directions",
        ),
    }
}

fn rival_proxy(_: &Options) -> Result<Verdict> {
    let nftables = Nftables::open()?;
    match &sysctl::families()
        .map(|family| rivals::kube_proxy(&nftables, family, false))
        .collect::<Result<Vec<_>, _>>()?
        .concat()[..]
    {
        [] => ok("no rules of kube-proxy"),
        places => fault(
            format!("kube-proxy has rules in {}", places.join(", ")),
            "stop kube-proxy and then start the agent, which removes them; or give the agent --services=false",
        ),
    }
}

fn rival_cni(options: &Options) -> Result<Verdict> {
    let folder = &options.flags.pod_network.cni_conf_dir;
    let names =
        std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.file_name().display().to_string());
    let rival = names
        .filter(|name| name != install::CONFLIST && [".conf", ".conflist", ".json"].iter().any(|it| name.ends_with(it)))
        .min();
    let fix = "uninstall that plugin and delete its file";
    match rival {
        None => ok(format!("no other configuration in {}", folder.display())),
        Some(name) if *name < *install::CONFLIST => {
            fault(format!("the runtime uses {name}, which sorts before ours"), fix)
        }
        Some(name) => warning(format!("{name} is unused, but its agent may still write routes"), fix),
    }
}

fn conntrack(_: &Options) -> Result<Verdict> {
    let (count, most) =
        (sysctl::get("net/netfilter/nf_conntrack_count")?, sysctl::get("net/netfilter/nf_conntrack_max")?);
    let detail = format!("{count} of {most} entries");
    if most > 0 && 10 * count >= 9 * most {
        fault(detail, "raise --conntrack-max-per-core or net.netfilter.nf_conntrack_max")
    } else {
        ok(detail)
    }
}

fn mtu(options: &Options) -> Result<Verdict> {
    let mut netlink = Netlink::open()?;
    let (links, routes) = (netlink.links()?, netlink.routes()?);
    let ways_out = routes
        .iter()
        .filter(|it| it.protocol == crate::pod_network::ROUTE_PROTOCOL || it.destination.prefix_len() == 0);
    let ways_out: BTreeSet<_> = ways_out.filter_map(|route| route.target.link()).collect();
    let Some(narrowest) = links.iter().filter(|link| ways_out.contains(&link.index)).min_by_key(|link| link.mtu) else {
        return ok("the node has no way out to compare with");
    };
    let (name, most) = (&narrowest.name, narrowest.mtu);
    let configured = options.flags.pod_network.pod_mtu.or(install::installed(&options.flags).map(|it| it.mtu));
    if let Some(mtu) = configured.filter(|&mtu| mtu > most) {
        return fault(format!("pods get {mtu}, but {name} carries {most}"), "lower --pod-mtu, or leave it out");
    }
    match links.iter().filter(|link| link.name.starts_with(POD_LINK_PREFIX) && link.mtu > most).count() {
        0 => ok(format!("pods fit in the {most} of {name}")),
        count => warning(
            format!("{count} older pods exceed the {most} of {name}, and rely on path MTU discovery"),
            "make those pods anew",
        ),
    }
}

fn nri(options: &Options) -> Result<Verdict> {
    let path = &options.flags.dra.nri_socket;
    match UnixStream::connect(path) {
        Ok(_) => ok("the runtime listens"),
        Err(error) => fault(
            format!("nothing answers at {}: {error}", path.display()),
            r#"in containerd 1.7, set disable = false under [plugins."io.containerd.nri.v1.nri"], and restart it"#,
        ),
    }
}

pub async fn api(options: &Options, api: Result<&Api, &anyhow::Error>) -> Finding {
    let flags = &options.flags;
    let needs = [
        (true, "/api/v1/nodes"),
        (flags.services || flags.dns.is_on(), "/api/v1/services"),
        (flags.services || flags.dns.is_on() && flags.network_policy, "/apis/discovery.k8s.io/v1/endpointslices"),
        (flags.network_policy, "/api/v1/pods"),
        (flags.network_policy, "/api/v1/namespaces"),
        (flags.network_policy, "/apis/networking.k8s.io/v1/networkpolicies"),
        (flags.dra.enabled, "/apis/resource.k8s.io/v1/resourceslices"),
    ];
    let fix = "check --master or --kubeconfig, and the RBAC in deploy/nodeweir.yaml";
    let verdict = async {
        let api = match api {
            Ok(api) => api,
            Err(error) => return fault(format!("{error:#}"), fix),
        };
        for (_, path) in needs.into_iter().filter(|it| it.0) {
            if let Err(error) = api.can_list(path).await {
                return fault(format!("cannot list {path}: {}", error.root_cause()), fix);
            }
        }
        ok("all that the features read can be listed")
    };
    finding("api", verdict.await)
}
