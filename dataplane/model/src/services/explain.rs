//! The planner's decisions, with their reasons, for people.

use std::net::{IpAddr, SocketAddr};

use super::{Basis, Choice, Endpoint, FrontendKind, Locality, Policy, ServiceRoute, Step};

/// What the rules can tell about a client.
#[derive(Clone, Copy, Debug)]
pub struct Client {
    /// `None` stands for a client that every source range allows.
    pub ip: Option<IpAddr>,
    pub is_pod: bool,
    /// It is one of this node's own pods, and the rules spare those where they masquerade other pods.
    pub is_spared: bool,
    pub is_node: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disposition {
    /// To the endpoints that this policy selects.
    Forwarded {
        policy: Policy,
        masqueraded: bool,
    },
    NoEndpoints,
    NoLocalEndpoints,
    NotInSourceRanges,
}

impl Step {
    /// Works out what happens to the client's connection, by following the same steps as the kernel's chains.
    pub fn disposition(&self, route: &ServiceRoute, client: Client) -> Disposition {
        let policy =
            if route.kind == FrontendKind::ClusterIp { route.plan.internal_policy } else { route.plan.external_policy };
        let masqueraded = false;
        self.follow(client, policy, masqueraded)
    }

    fn follow(&self, client: Client, policy: Policy, masqueraded: bool) -> Disposition {
        match self {
            Self::Drop => Disposition::NoLocalEndpoints,
            Self::Reject => Disposition::NoEndpoints,
            Self::Pick(_)
            | Self::PickShared { .. }
            | Self::Draw { .. }
            | Self::Lookup(..)
            | Self::Schedule { .. }
            | Self::Sticky { .. } => Disposition::Forwarded { policy, masqueraded },
            Self::Masquerade { spare_pods: true, then } => then.follow(client, policy, !client.is_pod),
            Self::Masquerade { spare_pods: false, then } => then.follow(client, policy, !client.is_spared),
            Self::Split { inside, .. } if client.is_pod || client.is_node => {
                inside.follow(client, Policy::Cluster, !client.is_pod)
            }
            Self::Split { outside, .. } => outside.follow(client, policy, masqueraded),
            Self::Allow { ranges, then } if client.ip.is_none_or(|ip| ranges.admits(ip)) => {
                then.follow(client, policy, masqueraded)
            }
            Self::Allow { .. } => Disposition::NotInSourceRanges,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EndpointChoice {
    pub endpoint: SocketAddr,
    pub chosen: bool,
    pub reason: &'static str,
}

impl Choice {
    pub(super) fn choice(&self, policy: Policy, address: SocketAddr, endpoint: &Endpoint) -> EndpointChoice {
        let chosen = self.endpoints.binary_search(&address).is_ok();
        let reason = match (chosen, self.basis) {
            (true, Basis::NodeHint) => "hinted for this node",
            (true, Basis::ZoneHint) => "hinted for this zone",
            (true, Basis::Ready) => "ready",
            (true, Basis::Terminating) => "terminating, but it still serves and none is ready",
            _ if policy == Policy::Local && endpoint.runs != Locality::Here => {
                "on another node, and the traffic policy is Local"
            }
            _ if !endpoint.ready && endpoint.terminating => "terminating",
            _ if !endpoint.ready => "not ready",
            (false, Basis::NodeHint) => "hinted for another node",
            (false, Basis::ZoneHint) => "hinted for another zone",
            (false, _) => "the Service is refused, and has no room for it",
        };
        EndpointChoice { endpoint: address, chosen, reason }
    }
}
