//! The pod network's checks for `doctor`.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use nodeweir_cni::store::Store;
use nodeweir_link::Netlink;
use nodeweir_link::pod_network::ROUTE_PROTOCOL;
use nodeweir_model::POD_LINK_PREFIX;

use super::install;
use crate::declaration::examination::{Assessment, fault, ok, warning};
use crate::declaration::{Examination, checks};
use crate::options::Options;

pub fn all(options: &Options, pod_mtu: Option<u32>, examination: &mut Examination) {
    let folders = &options.flags.folders;
    let installed = install::installed(&folders.cni_conf_dir);
    checks::forwards(installed.as_ref().map_or(&options.proxy.cluster_ranges, |it| &it.ranges), examination);
    examination.check("leases", || leases(&folders.state_dir));
    examination.check("rival-cni", || other_cni(&folders.cni_conf_dir));
    examination.check("mtu", || mtu(pod_mtu.or(installed.map(|it| it.mtu))));
}

fn leases(state_dir: &Path) -> Result<Assessment> {
    if !state_dir.join("leases.db").exists() {
        return ok("no pod has had an address yet");
    }
    match Store::open_soon(state_dir, &mut Netlink::open()?).and_then(|mut store| store.leases()) {
        Ok(leases) => ok(format!("{} addresses are leased", leases.len())),
        Err(error) => fault(
            format!("{error:#}; no pod can start"),
            "make the state directory writable, and end any process that `lslocks` shows on it",
        ),
    }
}

fn other_cni(folder: &Path) -> Result<Assessment> {
    let names =
        std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.file_name().display().to_string());
    let other = names
        .filter(|name| name != install::CONFLIST && [".conf", ".conflist", ".json"].iter().any(|it| name.ends_with(it)))
        .min();
    let fix = "uninstall that plugin and delete its file";
    match other {
        None => ok(format!("no other configuration in {}", folder.display())),
        Some(name) if *name < *install::CONFLIST => {
            fault(format!("the runtime uses {name}, which sorts before ours"), fix)
        }
        Some(name) => warning(format!("{name} is unused, but its agent may still write routes"), fix),
    }
}

fn mtu(configured: Option<u32>) -> Result<Assessment> {
    let mut netlink = Netlink::open()?;
    let (links, routes) = (netlink.links()?, netlink.routes()?);
    let ways_out = routes.iter().filter(|it| it.protocol == ROUTE_PROTOCOL || it.destination.prefix_len() == 0);
    let ways_out: BTreeSet<_> = ways_out.filter_map(|route| route.target.link()).collect();
    let Some(narrowest) = links.iter().filter(|link| ways_out.contains(&link.index)).min_by_key(|link| link.mtu) else {
        return ok("the node has no way out to compare with");
    };
    let (name, most) = (&narrowest.name, narrowest.mtu);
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
