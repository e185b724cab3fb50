//! The driver's checks for `doctor`.

use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::Result;
use nodeweir_cni::chained;
use nodeweir_model::policy::Direction;
use nodeweir_model::services::Name;

use super::chained_plugin;
use super::policy::NicReport;
use super::snapshot::Observed;
use crate::declaration::examination::{Assessment, fault, ok, warning};
use crate::options::Flags;
use crate::sources::Facts;
use crate::sources::facts::ClusterDenials;

pub fn nri_listens(path: &Path) -> Result<Assessment> {
    match UnixStream::connect(path) {
        Ok(_) => ok("the runtime listens"),
        Err(error) => fault(
            format!("nothing answers at {}: {error}", path.display()),
            r#"in containerd 1.7, set disable = false under [plugins."io.containerd.nri.v1.nri"], and restart it"#,
        ),
    }
}

/// Whether the agent installs the plugin for another CNI's list.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ChainedPlugin {
    Installed,
    NotInstalled,
}

/// What keeps a pod from starting without its NICs while no agent runs.
pub fn gate(flags: &Flags, facts: &Facts, plugin: ChainedPlugin) -> Result<Assessment> {
    if facts.pod_network.is_published() {
        return ok("our pod network starts no sandbox without its NICs");
    }
    let fix = format!(
        "set --dra-cni-plugin (the chart's dra.cniPlugin), and add {} to the end of your CNI's list of plugins",
        chained::NAME
    );
    if plugin == ChainedPlugin::Installed {
        return match chained_plugin::listed_in(&flags.folders) {
            Some(list) => ok(format!("{} starts no sandbox without its NICs", list.display())),
            None => warning(format!("no list of CNI plugins names {}", chained::NAME), &fix),
        };
    }
    if flags.folders.cdi_dir.is_some() {
        return ok("containers that list their claim wait for it, if the runtime has CDI on");
    }
    warning(
        "while no agent runs, a pod can start without its NICs".into(),
        &format!("set --cdi-dir (the chart's dra.cdiDir), or {fix}"),
    )
}

/// A cluster policy judges only a pod's primary interface, so a NIC without a policy of its own is a way round it.
pub fn coverage(claims: &[Observed], reports: &[NicReport], denials: &ClusterDenials) -> Result<Assessment> {
    const SHOWN: usize = 5;
    let mut open = Vec::new();
    for claim in claims {
        let pod = Name::new(&claim.namespace, &claim.pod_name);
        for attachment in &claim.attachments {
            let report = reports.iter().find(|report| report.id == attachment.id);
            let is_open = |direction: &Direction| {
                denials.contains(&(pod.clone(), *direction))
                    && (attachment.rdma.is_some() || report.is_none_or(|it| !it.isolated.contains(direction)))
            };
            let ways: Vec<&str> = Direction::ALL.into_iter().filter(is_open).map(Direction::name).collect();
            if !ways.is_empty() {
                let class = attachment.class.as_deref().unwrap_or("unknown");
                let rdma = if attachment.rdma.is_some() { " by RDMA" } else { "" };
                open.push(format!("{} of pod {pod} (class {class}; {}{rdma})", attachment.name, ways.join(" and ")));
            }
        }
    }
    if open.is_empty() {
        return ok("no pod under a cluster policy has a NIC that no policy covers");
    }
    let more = if open.len() > SHOWN { format!(" and {} more", open.len() - SHOWN) } else { String::new() };
    open.truncate(SHOWN);
    warning(
        format!("a cluster policy does not judge, and no MultiNetworkPolicy covers: {}{more}", open.join(", ")),
        "write a MultiNetworkPolicy for the class in the pod's namespace, and give the class rdma: false",
    )
}
