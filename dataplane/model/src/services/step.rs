//! What happens to a new connection to a frontend.
//!
//! Most steps do not name their Service, so all frontends that behave alike share one chain.

use std::net::SocketAddr;
use std::sync::Arc;

use ipnet::IpNet;
use sha2::{Digest as _, Sha256};

use super::{Kind, Policy, PortPlan, ServiceRoute};
use crate::{Digest, Frontend, Protocol};

/// Which connections to a ClusterIP are masqueraded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Masquerade {
    Never,
    OffCluster,
    Always,
}

/// Frontends of the two scopes have keys of different shapes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Scope {
    Address,
    NodePort,
}

impl Scope {
    pub const ALL: [Self; 2] = [Self::Address, Self::NodePort];

    pub fn of(frontend: Frontend) -> Self {
        match frontend {
            Frontend::Address { .. } => Self::Address,
            Frontend::NodePort { .. } => Self::NodePort,
        }
    }
}

/// A map from a frontend and an index to an endpoint, for all frontends that have `count` endpoints.
///
/// The kernel walks a whole map for each new chain that uses it, so each count has its own map as well as its own
/// chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct List {
    pub scope: Scope,
    pub policy: Policy,
    pub count: u32,
}

impl List {
    pub fn of(frontend: Frontend, policy: Policy, endpoints: &[SocketAddr]) -> Self {
        Self { scope: Scope::of(frontend), policy, count: endpoints.len() as u32 }
    }
}

/// A map from an index to an endpoint, which all the frontends of one large Service port use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SharedList {
    pub id: Digest,
    pub protocol: Protocol,
    pub policy: Policy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum EndpointMap {
    Common(List),
    Shared(SharedList),
}

/// Names one endpoint of one Service port in the kernel's affinity records.
///
/// The records outlive the agent, so every version must derive the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AffinityId(pub [u32; 2]);

impl AffinityId {
    fn new(plan: &PortPlan, endpoint: SocketAddr) -> Self {
        let hash = Sha256::digest(format!("{} {}/{} {endpoint}", plan.service, plan.port, plan.protocol));
        Self([0, 4].map(|at| u32::from_be_bytes([hash[at], hash[at + 1], hash[at + 2], hash[at + 3]])))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Step {
    Drop,
    Reject,
    /// Translate to one of the frontend's entries in the list, at random.
    Pick(List),
    PickShared {
        list: SharedList,
        count: u32,
    },
    /// Translate to the endpoint that the client last used, or else to one at random.
    Sticky {
        protocol: Protocol,
        seconds: u32,
        endpoints: Box<[(AffinityId, SocketAddr)]>,
    },
    Masquerade {
        spare_pods: bool,
        then: Arc<Step>,
    },
    /// Pods and the node take `inside`, and the node's traffic is masqueraded. Other clients take `outside`.
    Split {
        inside: Arc<Step>,
        outside: Arc<Step>,
    },
    /// Drop clients that are in none of the ranges.
    Allow {
        ranges: Arc<[IpNet]>,
        then: Arc<Step>,
    },
}

impl Step {
    pub fn new(frontend: Frontend, route: &ServiceRoute, masquerade: Masquerade) -> Self {
        let plan = &*route.plan;
        let pick = |policy| Self::pick(frontend, policy, plan);
        let step = match (route.kind, plan.external_policy) {
            _ if plan.endpoints(Policy::Cluster).is_empty() => Self::Reject,
            (Kind::ClusterIp, _) => match (pick(plan.internal_policy), masquerade) {
                (step @ Self::Drop, _) | (step, Masquerade::Never) => step,
                (step, _) => Self::Masquerade { spare_pods: masquerade == Masquerade::OffCluster, then: step.into() },
            },
            (_, Policy::Cluster) => Self::Masquerade { spare_pods: false, then: pick(Policy::Cluster).into() },
            (_, Policy::Local) => {
                Self::Split { inside: pick(Policy::Cluster).into(), outside: pick(Policy::Local).into() }
            }
        };
        if route.kind == Kind::LoadBalancer && !plan.source_ranges.is_empty() {
            Self::Allow { ranges: plan.source_ranges.clone(), then: step.into() }
        } else {
            step
        }
    }

    fn pick(frontend: Frontend, policy: Policy, plan: &PortPlan) -> Self {
        match (plan.endpoints(policy), plan.affinity_seconds) {
            ([], _) => Self::Drop,
            (endpoints, None) if plan.shares_endpoints => {
                let id = Digest::of(&(&plan.service, plan.protocol, plan.port, policy));
                Self::PickShared {
                    list: SharedList { id, protocol: plan.protocol, policy },
                    count: endpoints.len() as u32,
                }
            }
            (endpoints, None) => Self::Pick(List::of(frontend, policy, endpoints)),
            (endpoints, Some(seconds)) => Self::Sticky {
                protocol: plan.protocol,
                seconds,
                endpoints: endpoints.iter().map(|&endpoint| (AffinityId::new(plan, endpoint), endpoint)).collect(),
            },
        }
    }

    /// This step and every step that it leads to, dependencies first.
    pub fn closure(self: &Arc<Self>) -> Vec<&Arc<Self>> {
        let mut steps = match &**self {
            Self::Masquerade { then, .. } | Self::Allow { then, .. } => then.closure(),
            Self::Split { inside, outside } => [inside.closure(), outside.closure()].concat(),
            Self::Drop | Self::Reject | Self::Pick(_) | Self::PickShared { .. } | Self::Sticky { .. } => Vec::new(),
        };
        steps.push(self);
        steps
    }
}
