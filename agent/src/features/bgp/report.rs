//! The sessions and what they announce, for `status`, `explain` and the metrics.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use ipnet::IpNet;
use nodeweir_model::Family;
use nodeweir_model::bgp::{Carriage, Peer, Phase, Preference, Routes};
use nodeweir_model::services::Name;
use serde::Serialize;

use super::assignment::{Condition, SharedCondition};
use crate::declaration::Row;
use crate::declaration::explanation::FrontendReport;
use crate::runtime::metrics::Sample;
use crate::runtime::threads::lock;
use crate::sources::facts::{BgpRoute, BgpRoutes};

#[derive(Clone, Default)]
pub struct Board(Arc<Mutex<Arc<Overview>>>);

#[derive(Default)]
pub struct Overview {
    /// The BGPPeers that select this node, by their names.
    pub peers: BTreeMap<String, PeerView>,
    pub cluster_has_peers: bool,
    pub routes: Arc<BgpRoutes>,
    /// Those that some BGPPeer asks for.
    pub pod_ranges: Vec<IpNet>,
}

pub struct PeerView {
    pub session: Option<(SharedCondition, Peer)>,
    /// Why there is no session, or why it has older settings.
    pub problem: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SessionRow {
    peer: String,
    router: Option<String>,
    state: &'static str,
    seconds_in_state: Option<u64>,
    /// `None` if it is not asked for.
    bfd: Option<&'static str>,
    prefixes: usize,
    problem: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RouteRow {
    prefix: IpNet,
    /// None for a pod range.
    services: Vec<String>,
    preference: Option<Preference>,
    announced_to: Vec<String>,
    /// Why this node does not announce it.
    withheld: Option<&'static str>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct FrontendDetails {
    bgp_route: RouteRow,
}

impl Board {
    pub fn set(&self, overview: Overview) {
        *lock(&self.0) = overview.into();
    }

    pub fn read(&self) -> Arc<Overview> {
        lock(&self.0).clone()
    }
}

impl PeerView {
    pub fn condition(&self) -> Option<Condition> {
        self.session.as_ref().map(|(condition, _)| lock(condition).clone())
    }

    /// `None` unless the session is established, and carries the family.
    fn announced(&self, family: Family) -> Option<Arc<Routes>> {
        match self.condition()?.phase? {
            Phase::Established { carriage, announced, .. } if matches!(carriage[family], Carriage::Through(_)) => {
                Some(announced)
            }
            _ => None,
        }
    }

    fn count(&self, family: Family) -> usize {
        self.announced(family).map_or(0, |routes| routes.keys().filter(|prefix| family.has(prefix.addr())).count())
    }

    fn uses_bfd(&self) -> bool {
        self.session.as_ref().is_some_and(|(_, peer)| peer.uses_bfd)
    }

    fn row(&self, name: &str) -> SessionRow {
        let condition = self.condition();
        let is_bfd_up = condition.as_ref().is_some_and(|condition| condition.is_bfd_up);
        let failure = condition.as_ref().and_then(|it| it.failure.as_ref().map(ToString::to_string));
        SessionRow {
            peer: name.into(),
            router: self.session.as_ref().map(|(_, peer)| peer.router.to_string()),
            state: match &condition {
                None => "idle",
                Some(condition) if condition.is_established() => "established",
                Some(_) => "connecting",
            },
            seconds_in_state: condition.as_ref().map(|condition| condition.since.elapsed().as_secs()),
            bfd: self.uses_bfd().then_some(if is_bfd_up { "up" } else { "down" }),
            prefixes: Family::ALL.into_iter().map(|family| self.count(family)).sum(),
            problem: self.problem.clone().or(failure).or(condition.and_then(|condition| condition.bfd_problem)),
        }
    }
}

impl Overview {
    pub fn session_rows(&self) -> Vec<SessionRow> {
        self.peers.iter().map(|(name, view)| view.row(name)).collect()
    }

    pub fn route_rows(&self) -> Vec<RouteRow> {
        let pod_ranges = self.pod_ranges.iter().map(|&prefix| RouteRow {
            prefix,
            services: Vec::new(),
            preference: Some(Preference::Usual),
            announced_to: self.recipients(prefix),
            withheld: None,
        });
        pod_ranges.chain(self.routes.iter().map(|(&address, route)| self.route_row(address.into(), route))).collect()
    }

    pub fn explain(&self, frontend: &mut FrontendReport) {
        let address = frontend.address.ip();
        let Some(route) = self.routes.get(&address) else { return };
        let row = self.route_row(address.into(), route);
        let recipients = row.announced_to.join(", ");
        let announces = format!("This node announces {address} to BGPPeer {recipients}");
        let withholds = format!("This node does not announce {address} over BGP");
        frontend.text.lines_before_paths.push(match (row.withheld, row.preference) {
            (Some(cause), _) => format!("{withholds}, as {cause}."),
            _ if self.peers.is_empty() => format!("{withholds}, as no BGPPeer selects it."),
            _ if recipients.is_empty() => format!("{withholds}, as no session that carries its family is established."),
            (None, Some(Preference::Usual) | None) => format!("{announces}."),
            (None, Some(Preference::Fallback)) => format!("{announces}, behind the nodes that are no control planes."),
            (None, Some(Preference::LastResort)) => format!("{announces}, as a last resort."),
        });
        frontend.details.add(&FrontendDetails { bgp_route: row });
    }

    pub fn samples(&self) -> Vec<Sample> {
        let mut all = Vec::new();
        for (name, view) in &self.peers {
            let condition = view.condition();
            let is = |test: fn(&Condition) -> bool| condition.as_ref().is_some_and(test).into();
            let losses = condition.as_ref().map_or(0, |condition| condition.losses);
            let mut samples = vec![
                Sample::gauge("bgp_session_up", "1 while the session is established", is(Condition::is_established)),
                Sample::counter("bgp_session_losses", "Times that the established session has failed", losses),
            ];
            samples.extend(Family::ALL.map(|family| {
                Sample::gauge("bgp_announced_prefixes", "What the session announces", view.count(family) as u64)
                    .by("ip_family", family.name())
            }));
            if view.uses_bfd() {
                samples.push(Sample::gauge("bgp_bfd_up", "1 while the session's BFD is up", is(|it| it.is_bfd_up)));
            }
            all.extend(samples.into_iter().map(|sample| sample.by("peer", name)));
        }
        all
    }

    fn route_row(&self, prefix: IpNet, route: &BgpRoute) -> RouteRow {
        RouteRow {
            prefix,
            services: route.services.iter().map(Name::to_string).collect(),
            preference: route.attributes.as_ref().ok().map(|attributes| attributes.preference),
            announced_to: self.recipients(prefix),
            withheld: route.attributes.as_ref().err().copied(),
        }
    }

    fn recipients(&self, prefix: IpNet) -> Vec<String> {
        let has_it =
            |view: &PeerView| view.announced(Family::of(prefix.addr())).is_some_and(|it| it.contains_key(&prefix));
        self.peers.iter().filter(|(_, view)| has_it(view)).map(|(name, _)| name.clone()).collect()
    }
}

impl Row for SessionRow {
    const HEADINGS: &[&str] = &["BGP PEER", "ROUTER", "STATE", "FOR", "BFD", "PREFIXES", "PROBLEM"];

    fn cells(&self) -> Vec<String> {
        let or_dash = |text: Option<String>| text.unwrap_or("-".into());
        vec![
            self.peer.clone(),
            or_dash(self.router.clone()),
            self.state.into(),
            or_dash(self.seconds_in_state.map(|seconds| format!("{seconds} s"))),
            self.bfd.unwrap_or("-").into(),
            self.prefixes.to_string(),
            or_dash(self.problem.clone()),
        ]
    }
}

impl Row for RouteRow {
    const HEADINGS: &[&str] = &["BGP ROUTE", "FOR", "ANNOUNCED TO"];

    fn cells(&self) -> Vec<String> {
        let users = if self.services.is_empty() { "this node's pods".into() } else { self.services.join(", ") };
        let recipients = self.announced_to.join(", ");
        let recipients = match (self.withheld, self.preference) {
            (Some(cause), _) => format!("none, as {cause}"),
            _ if recipients.is_empty() => "none".into(),
            (None, Some(Preference::Usual) | None) => recipients,
            (None, Some(Preference::Fallback)) => format!("{recipients} (as a fallback)"),
            (None, Some(Preference::LastResort)) => format!("{recipients} (as a last resort)"),
        };
        vec![self.prefix.to_string(), users, recipients]
    }
}
