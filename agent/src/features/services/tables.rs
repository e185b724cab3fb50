//! Keeps each family's table, and its conntrack entries, in line with the plan.

use std::net::{IpAddr, SocketAddr};

use nodeweir_kernel::services::ServiceTable;
use nodeweir_kernel::{Error, Nftables};
use nodeweir_model::flows::Allowed;
use nodeweir_model::services::{Policy, ServiceRoute};
use nodeweir_model::{Family, Frontend};

use super::metrics::SyncKind;
use super::view::ClusterView;
use crate::runtime::stale_flows::StaleFlows;
use crate::runtime::{ManagedTable, TableSpec};

pub const TABLE: TableSpec = TableSpec::named(nodeweir_kernel::services::TABLE);

pub struct Tables {
    pub managed: ManagedTable<ServiceTable>,
    pub flows: StaleFlows,
}

impl Tables {
    /// Returns the kind of sync that it took, or `None` if nothing had changed.
    pub fn sync(
        &mut self,
        family: Family,
        view: &ClusterView,
        changes: &[(Frontend, Option<ServiceRoute>)],
    ) -> Result<Option<SyncKind>, Error> {
        let settings = view.settings(family);
        let ranges = view.service_ranges(family);
        let changes = || changes.iter().filter(|(frontend, _)| frontend.family() == family);
        let routes = || view.planner.routes().filter(|(frontend, _)| frontend.family() == family);
        let installed = |frontend| self.managed.get(family)?.route(frontend);
        let mut tcp = Vec::new();
        let mut others = Vec::new();
        for (frontend, new) in changes() {
            let both = installed(*frontend).zip(new.as_ref());
            match both.and_then(|(old, new)| new.plan.departed_since(&old.plan)) {
                Some(departed) => tcp.push((*frontend, departed)),
                None => others.push(*frontend),
            }
        }
        self.flows.suspend_tcp(tcp);
        self.flows.suspend(others.into_iter());

        // Many rules depend on the settings, so reload the whole table when they change.
        if self.managed.get(family).is_some_and(|table| *table.settings() != settings) {
            self.managed.forget(family);
        }
        let mut kind = changes().next().map(|_| SyncKind::Partial);
        let load = |nftables: Nftables| {
            kind = Some(SyncKind::Full);
            // The kernel's frontends include those of Services that were deleted while no agent ran.
            let installed = ServiceTable::installed(&nftables, family)?;
            self.flows.suspend(routes().map(|(frontend, _)| frontend).chain(installed));
            ServiceTable::load(nftables, family, settings, ranges.clone(), routes())
        };
        let update =
            |table: &mut ServiceTable| table.update(ranges.clone(), changes().map(|(at, route)| (*at, route.as_ref())));
        self.managed.write(family, load, update)?;
        if matches!(kind, Some(SyncKind::Full)) {
            self.flows.note_load(family);
        }

        let allowed = |frontend| match self.managed.get(family).and_then(|table| table.route(frontend)) {
            Some(route) => route.plan.allowed_flows(),
            None => Allowed::Untranslated,
        };
        self.flows.review(family, allowed, &view.planner.node().node_port_addresses);
        Ok(kind)
    }

    /// The endpoint that the client sticks to now.
    pub fn remembered(&self, frontend: Frontend, policy: Policy, client: IpAddr) -> Option<SocketAddr> {
        self.managed.get(frontend.family())?.remembered(frontend, policy, client).ok()?
    }

    /// Whether the kernel has this route for the frontend.
    pub fn holds(&self, frontend: Frontend, route: &ServiceRoute) -> bool {
        self.managed.get(frontend.family()).is_some_and(|table| table.holds(frontend, route).unwrap_or(false))
    }
}
