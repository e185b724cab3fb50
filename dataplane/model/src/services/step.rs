//! What happens to a new connection to a frontend.
//!
//! Most steps do not name their Service, so all frontends that behave alike share one chain.

use std::net::SocketAddr;
use std::sync::Arc;

use super::{FrontendKind, Policy, PortPlan, Scheduler, ServiceRoute, SourceRanges};
use crate::{Digest, Frontend, Protocol};

/// Which connections to a ClusterIP are masqueraded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Masquerade {
    #[default]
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

/// How a scheduler chooses one of a port's slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Draw {
    Random,
    /// The counter is part of the rule, so each list of endpoints needs a chain of its own.
    Turn(Digest),
    SourceHash,
    TupleHash(Scope),
    /// For a client with affinity, while there is no room for its record.
    Overflow,
}

/// The lookups for ports that have a scheduler or affinity.
///
/// They have chains of their own, which all such ports share, since the kernel walks a whole map for each new chain
/// that uses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Lookup {
    /// Translates to the endpoint in the slot that was drawn.
    Translate,
    /// Finds out whether the client has an affinity record. It deletes one whose endpoint has left.
    Recall,
    /// Gives the client a record of the endpoint in the slot that was drawn.
    Remember,
    /// Translates to the endpoint in the client's record.
    Follow,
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
    Draw {
        draw: Draw,
        slots: u32,
    },
    Lookup(Lookup, Scope, Policy),
    /// Translate to the endpoint that a scheduler chooses.
    Schedule {
        draw: Arc<Step>,
        translate: Arc<Step>,
    },
    /// Translate to the endpoint that the client last used, or else to the one that a scheduler chooses.
    Sticky {
        seconds: u32,
        draw: Arc<Step>,
        overflow: Arc<Step>,
        /// In the order of [`Lookup`].
        lookups: [Arc<Step>; 4],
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
        ranges: SourceRanges,
        then: Arc<Step>,
    },
}

impl Step {
    pub fn new(frontend: Frontend, route: &ServiceRoute, masquerade: Masquerade) -> Self {
        let plan = &*route.plan;
        let pick = |policy| Self::pick(frontend, policy, plan);
        let step = match (route.kind, plan.external_policy) {
            _ if plan.endpoints(Policy::Cluster).is_empty() => Self::Reject,
            (FrontendKind::ClusterIp, _) => match (pick(plan.internal_policy), masquerade) {
                (step @ Self::Drop, _) | (step, Masquerade::Never) => step,
                (step, _) => Self::Masquerade { spare_pods: masquerade == Masquerade::OffCluster, then: step.into() },
            },
            (_, Policy::Cluster) => Self::Masquerade { spare_pods: false, then: pick(Policy::Cluster).into() },
            (_, Policy::Local) => {
                Self::Split { inside: pick(Policy::Cluster).into(), outside: pick(Policy::Local).into() }
            }
        };
        match &plan.source_ranges {
            Some(ranges) if route.kind == FrontendKind::LoadBalancer => {
                Self::Allow { ranges: ranges.clone(), then: step.into() }
            }
            _ => step,
        }
    }

    fn pick(frontend: Frontend, policy: Policy, plan: &PortPlan) -> Self {
        let endpoints = plan.endpoints(policy);
        let scope = Scope::of(frontend);
        let id = || Digest::of(&(&plan.service, plan.protocol, plan.port, policy));
        if endpoints.is_empty() {
            Self::Drop
        } else if plan.is_scheduled() {
            let draw = match plan.scheduler {
                Scheduler::Random => Draw::Random,
                Scheduler::RoundRobin => Draw::Turn(id()),
                Scheduler::SourceHash => Draw::SourceHash,
                Scheduler::Maglev => Draw::TupleHash(scope),
            };
            let slots = plan.scheduler.slots(endpoints.len()) as u32;
            let step = |draw| Arc::new(Self::Draw { draw, slots });
            let lookup = |lookup| Arc::new(Self::Lookup(lookup, scope, policy));
            let all = [Lookup::Translate, Lookup::Recall, Lookup::Remember, Lookup::Follow];
            match plan.affinity_seconds {
                None => Self::Schedule { draw: step(draw), translate: lookup(Lookup::Translate) },
                Some(seconds) => {
                    Self::Sticky { seconds, draw: step(draw), overflow: step(Draw::Overflow), lookups: all.map(lookup) }
                }
            }
        } else if plan.shares_endpoints {
            let list = SharedList { id: id(), protocol: plan.protocol, policy };
            Self::PickShared { list, count: endpoints.len() as u32 }
        } else {
            Self::Pick(List::of(frontend, policy, endpoints))
        }
    }

    /// This step and every step that it leads to, dependencies first.
    pub fn closure(self: &Arc<Self>) -> Vec<&Arc<Self>> {
        let mut steps = match &**self {
            Self::Masquerade { then, .. } | Self::Allow { then, .. } => then.closure(),
            Self::Split { inside, outside } => [inside.closure(), outside.closure()].concat(),
            Self::Schedule { draw, translate } => vec![draw, translate],
            Self::Sticky { draw, overflow, lookups, .. } => lookups.iter().chain([draw, overflow]).collect(),
            Self::Drop | Self::Reject | Self::Pick(_) | Self::PickShared { .. } => Vec::new(),
            Self::Draw { .. } | Self::Lookup(..) => Vec::new(),
        };
        steps.push(self);
        steps
    }
}
