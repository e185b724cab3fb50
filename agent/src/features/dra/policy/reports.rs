//! What operators see of the NICs' policies: flows, verdicts, counts and refusals.

use std::collections::BTreeSet;
use std::net::IpAddr;

use k8s_openapi::jiff::Timestamp;
use nodeweir_model::drops::{Cause, Effect, FlowEvent};
use nodeweir_model::policy::{Decision, Direction, Mode, NicId, NicPlanner};
use nodeweir_model::services::Name;
use tracing::debug;

use super::enforcer::Enforcer;
use crate::declaration::{Flow, FlowsInPods};
use crate::runtime::Runtime;
use crate::sources::api::{Events, Refusals, RefusedKind};

/// The most records that one reading takes from a NIC.
const FLOWS_IN_A_TURN: usize = 100;

pub fn refusals(runtime: &Runtime, events: Events) -> Refusals {
    let kind = RefusedKind {
        api_version: "k8s.cni.cncf.io/v1beta1",
        name: "MultiNetworkPolicy",
        part: None,
        action: "ProgramPolicy",
        effect: "isolates its pods' NICs and allows nothing, unless it is only audited",
        metric: ("nodeweir_claim_policy_refusals", "Times that a limit refused a MultiNetworkPolicy"),
    };
    Refusals::new(kind, runtime, events)
}

pub struct NicReport {
    pub id: NicId,
    pub isolated: BTreeSet<Direction>,
    /// Packets, for each [`Direction`].
    pub dropped: [u64; 2],
}

pub fn of_nics(Enforcer { planner, nics, .. }: &Enforcer) -> Vec<NicReport> {
    let report = |id: &NicId| {
        let tables = nics.get(id).and_then(Option::as_ref).map(|nic| &nic.tables);
        NicReport {
            id: id.clone(),
            isolated: Direction::ALL.into_iter().filter(|&direction| planner.isolates(id, direction)).collect(),
            dropped: Direction::ALL.map(|direction| tables.and_then(|it| it.drops(direction).ok()).unwrap_or(0)),
        }
    };
    planner.local_nics().map(|nic| report(&nic.id)).collect()
}

pub fn take_flows(Enforcer { planner, nics, claims, .. }: &mut Enforcer) -> FlowsInPods {
    let mut taken = FlowsInPods::default();
    for attachment in claims.iter().flat_map(|claim| &claim.attachments) {
        let Some(Some(nic)) = nics.get_mut(&attachment.id) else { continue };
        let events = nic.tables.read_log(FLOWS_IN_A_TURN).inspect_err(|error| debug!("{error}")).unwrap_or_default();
        // The count grows only after a packet has been logged, so an idle NIC needs no reading.
        if !events.is_empty() || nic.unlogged > 0 {
            let unlogged = nic.tables.unlogged().unwrap_or(nic.unlogged);
            taken.lost += unlogged.checked_sub(nic.unlogged).unwrap_or(unlogged);
            nic.unlogged = unlogged;
        }
        let flows = events.into_iter().filter_map(|event| Verdicts(planner).describe(&attachment.id, event));
        taken.flows.extend(flows.map(|flow| Flow { interface: Some(attachment.name.clone()), ..flow }));
    }
    taken
}

/// The last plan, for questions.
#[derive(Clone, Copy)]
pub struct Verdicts<'a>(pub(super) &'a NicPlanner);

impl Verdicts<'_> {
    /// `None` if no policy has a say.
    pub fn judge(self, nic: &NicId, direction: Direction, mode: Mode, flow: FlowEvent) -> Option<Decision> {
        self.0.judge(nic, direction, mode, flow)
    }

    /// The pod of any node whose claim shows the address.
    pub fn holder_of(self, ip: IpAddr) -> Option<Name> {
        self.0.holder_of(ip).cloned()
    }

    fn describe(self, id: &NicId, event: FlowEvent) -> Option<Flow> {
        let Some(Cause { direction: Some(direction), effect, .. }) = event.cause else { return None };
        let (_, nic, _) = self.0.find(id)?;
        let own = Some(nic.holder.pod.clone());
        // What the pod translates is its own affair, so the flow is the one on the wire.
        let on_wire = if direction == Direction::Ingress { event.addressed_to } else { event.server };
        let event = FlowEvent { addressed_to: on_wire, server: on_wire, link: 0, ..event };
        let (client, server) = match direction {
            Direction::Ingress => (self.holder_of(event.client.ip()), own),
            Direction::Egress => (own, self.holder_of(on_wire.ip())),
        };
        let mut flow = Flow { client, server, ..Flow::new(Timestamp::now(), event) };
        let mode = if effect == Effect::Audited { Mode::Audit } else { Mode::Enforce };
        match self.judge(id, direction, mode, event).filter(|decision| !decision.allowed) {
            Some(Decision { reason, .. }) => {
                let lead = if mode == Mode::Audit { "would be denied: " } else { "" };
                flow.reason = Some(format!("{lead}{}", reason.on_nic()));
                flow.deciders = reason.policies();
            }
            None => flow.reason = Some(Flow::UNEXPLAINED_DENIAL.into()),
        }
        Some(flow)
    }
}
