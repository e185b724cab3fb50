//! Explains hostPorts, as the kernel holds them, and masquerading.

use std::sync::Arc;

use nodeweir_kernel::Nftables;
use nodeweir_kernel::host_ports::HostPortTable;
use nodeweir_link::packet_path::{dnat, snat};
use nodeweir_model::pod_network::Plan;
use nodeweir_model::{Family, Frontend};
use serde::Serialize;

use crate::declaration::explanation::{ClientPath, Endpoint, FrontendReport, Journey, Stage, Step, Target};
use crate::sources::local_pods::LocalPods;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct FrontendDetails {
    in_kernel: bool,
}

pub fn host_ports(nftables: Nftables, local_pods: LocalPods) -> Step {
    Step::new(Stage::Prerouting(dnat::HOST_PORTS), move |Journey { question, frontends, .. }| {
        let Target::Address(address) = question.target else { return Ok(()) };
        let family = Family::of(address.ip());
        let is_loopback = address.ip().is_loopback();
        // IPv6 cannot route a packet from ::1 to a pod.
        if !question.is_to_node || is_loopback && family == Family::V6 {
            return Ok(());
        }
        let mappings = HostPortTable::installed(&nftables, family)?;
        let pods = local_pods.latest_blocking()?;
        for frontend in frontends {
            let Some(protocol) = frontend.protocol() else { continue };
            let at = Frontend::bound_to(address, protocol);
            let Some(&server) = mappings.get(&at).or(mappings.get(&at.on_node())) else { continue };
            let reason = match pods.named_pods().find(|(_, pod)| pod.addresses.contains(&server.ip())) {
                Some((name, _)) => format!("pod {name} has this hostPort"),
                None => "its pod has this hostPort".into(),
            };
            let clients = if is_loopback { vec!["this node".into()] } else { question.clients(family) };
            let path = ClientPath::forwarded(clients, vec![Endpoint::chosen(server, reason)]);
            let paths = vec![ClientPath { masqueraded: is_loopback, ..path }];
            let mut report = FrontendReport::claimed("HostPort", address, protocol, paths);
            report.details.add(&FrontendDetails { in_kernel: true });
            report.text.heading += ", in the kernel";
            frontend.translate(report);
        }
        Ok(())
    })
}

pub fn masquerading(plan: Option<Arc<Plan>>) -> Step {
    Step::new(Stage::Postrouting(snat::POD_NETWORK), move |Journey { question, frontends, .. }| {
        let Some(plan) = plan else { return Ok(()) };
        for frontend in frontends {
            let family = Family::of(frontend.address.ip());
            let Some(client) = question.client(family) else { continue };
            let Some(table) = &plan.table_inputs[family] else { continue };
            for endpoint in frontend.chosen_mut() {
                endpoint.is_masqueraded |= table.masquerades(client, endpoint.address.ip());
            }
        }
        Ok(())
    })
}
