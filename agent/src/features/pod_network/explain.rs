//! Explains hostPorts, as the kernel holds them.

use anyhow::Result;
use nodeweir_kernel::Nftables;
use nodeweir_kernel::host_ports::HostPortTable;
use nodeweir_model::{Family, Frontend};

use crate::declaration::explanation::{ClientPath, Endpoint, FrontendReport, Question, Target};
use crate::sources::local_pods::Snapshot;

pub fn add(frontends: &mut [FrontendReport], question: &Question, nftables: &Nftables, pods: &Snapshot) -> Result<()> {
    let Target::Address(address) = question.target else { return Ok(()) };
    let family = Family::of(address.ip());
    let is_loopback = address.ip().is_loopback();
    // IPv6 cannot route a packet from ::1 to a pod.
    if !question.is_to_node || is_loopback && family == Family::V6 {
        return Ok(());
    }
    let mappings = HostPortTable::installed(nftables, family)?;
    for frontend in frontends {
        let Ok(protocol) = frontend.protocol.parse() else { continue };
        let at = Frontend::bound_to(address, protocol);
        let Some(&server) = mappings.get(&at).or(mappings.get(&at.on_node())) else { continue };
        let owner = pods.named_pods().find(|(_, pod)| pod.addresses.contains(&server.ip()));
        let reason =
            owner.map_or("its pod has this hostPort".into(), |(name, _)| format!("pod {name} has this hostPort"));
        let clients = if is_loopback { vec!["this node".into()] } else { question.clients(family) };
        let path = ClientPath::forwarded(clients, vec![Endpoint::new(server, true, reason)]);
        let paths = vec![ClientPath { masqueraded: is_loopback, ..path }];
        *frontend =
            FrontendReport { in_kernel: Some(true), ..FrontendReport::claimed("HostPort", address, protocol, paths) };
    }
    Ok(())
}
