//! The last good plan of a refused Service, in the form in which it outlives the agent.
//!
//! As in [`kept`](super::kept), its endpoints and source ranges are not served. They say how many may be, and which
//! to prefer.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use thin_vec::ThinVec;

use super::limits::SERVICE_LIMIT;
use super::route::ServicePlan;
use super::{Basis, Choice, FrontendKind, Name, Policy, PortPlan, Scheduler, Selection, ServiceRoute, SourceRanges};
use crate::{Family, Frontend, PerFamily, Protocol};

// These are stored as JSON, so a new field needs a default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Size {
    /// Tells the Service from a later one of its name.
    created: i64,
    cost: usize,
    source_ranges: Vec<IpNet>,
    ports: Vec<PortSize>,
}

/// One Service port in one family.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct PortSize {
    protocol: String,
    port: u16,
    /// A NodePort has the unspecified address.
    frontends: Vec<(FrontendKind, SocketAddr)>,
    endpoints: Arc<[SocketAddr]>,
    local_endpoints: Arc<[SocketAddr]>,
    affinity_seconds: Option<u32>,
    scheduler: String,
    shares_endpoints: bool,
}

impl Size {
    pub(super) fn of(whole: &ServicePlan) -> Self {
        let mut ports: BTreeMap<(Family, Protocol, u16), PortSize> = BTreeMap::new();
        let mut ranges: PerFamily<&[IpNet]> = PerFamily::default();
        for (frontend, ServiceRoute { kind, plan }) in &whole.routes {
            let family: Family = frontend.family();
            let port: &mut PortSize =
                ports.entry((family, plan.protocol, plan.port)).or_insert_with(|| PortSize::of(plan));
            port.frontends.push((*kind, frontend.socket_address()));
            ranges[family] = plan.source_ranges.as_ref().map_or(&[], SourceRanges::ranges);
        }
        Self {
            created: whole.routes.first().map_or(0, |(_, route)| route.plan.created),
            cost: whole.cost,
            source_ranges: ranges.iter().copied().flatten().copied().collect(),
            ports: ports.into_values().collect(),
        }
    }

    /// It must be trimmed and refilled before it serves anybody.
    pub(super) fn plan(&self, service: &Name) -> ServicePlan {
        let ranges: PerFamily<SourceRanges> =
            PerFamily::from_fn(|it| SourceRanges::new(it.ranges(&self.source_ranges)));
        let mut whole = ServicePlan { cost: self.cost.min(SERVICE_LIMIT), ..ServicePlan::default() };
        for port in &self.ports {
            let Some(plan) = port.plan(service, self.created, &ranges) else { continue };
            for &(kind, address) in &port.frontends {
                whole
                    .routes
                    .push((Frontend::bound_to(address, plan.protocol), ServiceRoute { kind, plan: plan.clone() }));
            }
        }
        whole
    }
}

impl PortSize {
    /// It has no frontends yet.
    fn of(plan: &PortPlan) -> Self {
        Self {
            protocol: plan.protocol.name().into(),
            port: plan.port,
            frontends: Vec::new(),
            endpoints: plan.selection.cluster.endpoints.clone(),
            local_endpoints: plan.selection.local.endpoints.clone(),
            affinity_seconds: plan.affinity_seconds,
            scheduler: plan.scheduler.name().into(),
            shares_endpoints: plan.shares_endpoints,
        }
    }

    /// `None` if what is stored makes no sense.
    fn plan(&self, service: &Name, created: i64, ranges: &PerFamily<SourceRanges>) -> Option<Arc<PortPlan>> {
        let family: Family = Family::of(self.frontends.first()?.1.ip());
        let selection = Selection {
            cluster: Choice { basis: Basis::Ready, endpoints: self.endpoints.clone() },
            local: Choice { basis: Basis::Ready, endpoints: self.local_endpoints.clone() },
            serving: Arc::default(),
            listed: Arc::default(),
            hairpin: ThinVec::new(),
        };
        Some(Arc::new(PortPlan {
            service: service.clone(),
            created,
            protocol: self.protocol.parse().ok()?,
            port: self.port,
            selection,
            internal_policy: Policy::Cluster,
            external_policy: Policy::Cluster,
            affinity_seconds: self.affinity_seconds,
            scheduler: Scheduler::ALL.into_iter().find(|it| it.name() == self.scheduler)?,
            source_ranges: Some(ranges[family].clone()),
            has_other_balancer: false,
            shares_endpoints: self.shares_endpoints,
        }))
    }
}
