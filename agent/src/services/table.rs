//! Keeps one family's table, and its UDP flows, in line with the plan.

use std::collections::HashSet;

use nodeweir_kernel::Error;
use nodeweir_kernel::services::ServiceTable;
use nodeweir_model::flows::Allowed;
use nodeweir_model::services::Route;
use nodeweir_model::{Family, Frontend, Protocol, Refusal};

use super::facts::Facts;
use crate::agent::Agent;
use crate::flows::Flows;
use crate::observe::SyncKind;

pub struct Table {
    pub family: Family,
    /// `None` while the kernel's state is unknown, so that the next sync is a full one.
    kernel: Option<ServiceTable>,
    /// UDP frontends whose flows need a review after the next commit that succeeds.
    unreviewed: HashSet<Frontend>,
}

impl Table {
    pub fn new(family: Family) -> Self {
        Self { family, kernel: None, unreviewed: HashSet::new() }
    }

    pub fn distrust(&mut self) {
        self.kernel = None;
    }

    /// Says what kind of sync it took, if any.
    pub fn sync(
        &mut self,
        agent: &Agent,
        facts: &Facts,
        changes: &[(Frontend, Option<Route>)],
        flows: &Flows,
    ) -> Result<Option<SyncKind>, Error> {
        let family = self.family;
        let (settings, ranges) = (facts.settings(&agent.options, family), facts.service_ranges(family));
        let changes = || changes.iter().filter(|(frontend, _)| frontend.family() == family);
        let routes = || facts.planner.routes().filter(|(frontend, _)| frontend.family() == family);
        self.suspend(flows, changes().map(|(frontend, _)| *frontend));

        let kind = match self.kernel.take().filter(|table| *table.settings() == settings) {
            Some(mut table) => {
                table.update(ranges, changes().map(|(frontend, route)| (*frontend, route.as_ref())))?;
                self.kernel = Some(table);
                changes().next().map(|_| SyncKind::Partial)
            }
            None => {
                // The kernel's frontends include those of Services deleted while no agent ran.
                let installed = ServiceTable::installed(&agent.nftables, family)?;
                self.suspend(flows, routes().map(|(frontend, _)| frontend).chain(installed));
                self.kernel = Some(ServiceTable::load(agent.nftables.clone(), family, settings, ranges, routes())?);
                Some(SyncKind::Full)
            }
        };

        let allowed = |frontend| match self.kernel.as_ref().and_then(|table| table.route(frontend)) {
            Some(route) => (frontend, Allowed::Endpoints(route.plan.selection.serving.clone())),
            None => (frontend, Allowed::Untranslated),
        };
        flows.review(
            std::mem::take(&mut self.unreviewed).into_iter().map(allowed),
            &facts.planner.node().node_port_addresses,
        );
        Ok(kind)
    }

    fn suspend(&mut self, flows: &Flows, frontends: impl Iterator<Item = Frontend>) {
        self.unreviewed.extend(frontends.filter(|frontend| frontend.protocol() == Protocol::Udp));
        flows.suspend(self.unreviewed.iter().copied());
    }

    pub fn take_refusals(&mut self) -> Vec<Refusal> {
        self.kernel.as_mut().map(ServiceTable::take_refusals).unwrap_or_default()
    }

    pub fn holds(&self, frontend: Frontend, route: &Route) -> bool {
        self.kernel.as_ref().is_some_and(|table| table.holds(frontend, route).unwrap_or(false))
    }

    pub fn sweep(&mut self) -> Result<(), Error> {
        self.kernel.as_mut().map_or(Ok(()), ServiceTable::sweep).inspect_err(|_| self.distrust())
    }
}
