//! Programs the hostPorts that the plugin has stored.

use std::collections::HashSet;

use anyhow::{Result, anyhow};
use nodeweir_cni::store::HostPort;
use nodeweir_kernel::host_ports::{HostPortTable, Mappings};
use nodeweir_link::{Netlink, packet_path, sysctl};
use nodeweir_model::Family;
use nodeweir_model::flows::Allowed;

use crate::runtime::resync::Resync;
use crate::runtime::stale_flows::StaleFlows;
use crate::runtime::{Due, Inputs, ManagedTable, Progress, Reconciler, Runtime, TableSpec, Worker};
use crate::sources::Sources;
use crate::sources::local_pods::{LocalPods, Reading, Snapshot};

pub const TABLE: TableSpec = TableSpec::named(nodeweir_kernel::host_ports::TABLE);

pub struct HostPorts {
    local_pods: LocalPods,
    reading: Reading,
    netlink: Netlink,
    table: ManagedTable<HostPortTable>,
    flows: StaleFlows,
    /// What was last written, by this run or an earlier one.
    mappings: Mappings,
    has_inherited: bool,
    is_removed: bool,
    /// The links that were found without `route_localnet` since the last resync.
    plain_links: HashSet<u32>,
    resync: Resync,
}

pub fn start(local_pods: LocalPods, runtime: &Runtime, sources: &Sources) -> Result<Worker<HostPorts>> {
    let (worker, pending) = runtime.worker("host-ports");
    sources.follow_local_pods(&worker, |this: &mut HostPorts, reading| {
        this.reading = reading;
        Due::NOW
    });
    pending.start(HostPorts {
        local_pods,
        reading: Ok(Default::default()),
        netlink: Netlink::open()?,
        table: runtime.table(TABLE, &worker, |this| &mut this.table),
        flows: runtime.stale_flows("host-ports-conntrack")?,
        mappings: Mappings::new(),
        has_inherited: false,
        is_removed: false,
        plain_links: HashSet::new(),
        resync: Resync::every(runtime.sync_period),
    })?;
    Ok(worker)
}

impl HostPorts {
    fn is_loopback_exposed(&mut self, snapshot: &Snapshot) -> bool {
        if self.resync.is_due() {
            self.plain_links.clear();
            self.resync.note_done();
        }
        for (link, pod) in &snapshot.pods {
            let Some(index) = pod.link_index else { continue };
            // The plugin exposes a link only while its pod has hostPorts, but a rebuilt database does not show those.
            if pod.is_rebuilt || !self.plain_links.contains(&index) {
                if has_had_host_ports(link) {
                    return true;
                }
                self.plain_links.insert(index);
            }
        }
        has_had_host_ports("all")
    }
}

impl Reconciler for HostPorts {
    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        let snapshot = self.reading.clone().map_err(|problem| anyhow!(problem))?;
        if !self.has_inherited {
            for family in packet_path::families() {
                self.mappings.extend(HostPortTable::installed(&self.table.nftables, family)?);
            }
            self.has_inherited = true;
        }
        let lost = lost_with_the_database(&snapshot, &self.mappings, has_had_host_ports);
        let wanted: Mappings = lost.iter().chain(&snapshot.host_ports).map(|port| (port.frontend, port.pod)).collect();
        if !lost.is_empty() {
            self.local_pods.restore_host_ports(lost);
        }
        // The table costs every packet some time. Without hostPorts, it is needed only to guard the node's loopback.
        let is_needed = !wanted.is_empty() || self.is_loopback_exposed(&snapshot);
        let is_written = packet_path::families().all(|family| self.table.get(family).is_some());
        if wanted == self.mappings && if is_needed { is_written } else { self.is_removed } {
            return Ok(Progress::DONE);
        }

        let mut addresses = self.netlink.ips()?;
        addresses.retain(|&ip| ip != Family::V6.localhost());
        self.flows.suspend(self.mappings.keys().chain(wanted.keys()).copied());
        self.mappings = wanted;
        self.is_removed = false;
        // A failed write forgets that family's table, so the next sync retries although the mappings are unchanged.
        for family in packet_path::families() {
            let own =
                || self.mappings.iter().filter(|it| it.0.family() == family).map(|(&at, &pod)| (at, pod)).collect();
            if is_needed {
                let load = |nftables| HostPortTable::load(nftables, family, own());
                self.table.write(family, load, |table| table.update(own()))?;
            } else {
                self.table.remove(family)?;
            }
            let allowed =
                |at| self.mappings.get(&at).map_or(Allowed::Untranslated, |&pod| Allowed::Endpoints([pod].into()));
            self.flows.review(family, allowed, &addresses);
        }
        self.is_removed = !is_needed;
        Ok(Progress::DONE)
    }
}

/// Recovers the hostPorts that a rebuilt database lacks, from the mappings that were last written to nftables.
fn lost_with_the_database(
    snapshot: &Snapshot,
    written: &Mappings,
    has_had_host_ports: fn(&str) -> bool,
) -> Vec<HostPort> {
    let mut lost = Vec::new();
    for (link, pod) in snapshot.live_pods().filter(|(link, pod)| pod.is_rebuilt && has_had_host_ports(link)) {
        let own = written.iter().filter(|(_, target)| pod.addresses.contains(&target.ip()));
        let unstored = own.filter(|(frontend, _)| snapshot.host_ports.iter().all(|port| port.frontend != **frontend));
        lost.extend(unstored.map(|(&frontend, &pod)| HostPort { link: link.into(), frontend, pod }));
    }
    lost
}

/// The plugin sets `route_localnet` only for a pod with hostPorts. Checking it keeps a pod from inheriting the
/// hostPorts of the previous pod with its address.
fn has_had_host_ports(link: &str) -> bool {
    sysctl::get(&format!("net/ipv4/conf/{link}/route_localnet")).is_ok_and(|value| value == 1)
}

#[test]
fn only_rebuilt_live_pods_get_their_ports_back_and_only_free_ones() {
    use nodeweir_model::{Frontend, Protocol};

    use crate::sources::local_pods::LocalPod;

    let port = |link: &str, port, host| {
        let frontend = Frontend::bound_to(([0; 4], port).into(), Protocol::Tcp);
        HostPort { link: link.into(), frontend, pod: ([10, 0, 0, host], 80).into() }
    };
    let pod = |(host, (link, link_index, is_rebuilt)): (u8, (&str, _, _))| {
        (link.into(), LocalPod { link_index, addresses: vec![[10, 0, 0, host].into()], holder: None, is_rebuilt })
    };
    let pods = [("rebuilt", Some(1), true), ("gone", None, true), ("new", Some(3), false), ("portless", Some(4), true)];
    let snapshot =
        Snapshot { pods: (1..).zip(pods).map(pod).collect(), host_ports: vec![port("new", 85, 3)], freed: Vec::new() };
    let written = [(81, 1), (82, 2), (83, 3), (84, 4), (85, 1)].map(|(number, host)| port("", number, host));
    let written = written.map(|it| (it.frontend, it.pod)).into();
    assert_eq!(lost_with_the_database(&snapshot, &written, |link| link != "portless"), [port("rebuilt", 81, 1)]);
}
