//! Names the policies that have decided a flow. Pods share chains, so the kernel cannot tell whose rule it has met.

use std::time::Instant;

use nodeweir_model::Protocol;
use nodeweir_model::drops::{Cause, Effect, FlowEvent};
use nodeweir_model::policy::{Connection, Decision, Direction, Gate, Mode, Path, Planner};

use super::name_watch::NameWatch;
use crate::declaration::Flow;

pub fn describe(mut flows: Vec<Flow>, planner: &Planner, names: &NameWatch) -> Vec<Flow> {
    names.catch_up();
    for flow in &mut flows {
        let event = flow.event;
        if !event.cause.is_some_and(|cause| cause.is_forgery) {
            flow.domain_names = names.names_of(event.client.ip(), event.addressed_to.ip());
        }
        let (direction, mode) = match event.cause {
            Some(Cause { direction: Some(direction), effect: Effect::Audited, .. }) => (direction, Mode::Audit),
            Some(Cause { direction: Some(direction), .. }) => (direction, Mode::Enforce),
            Some(_) => continue,
            None => {
                describe_allowed(flow, planner);
                continue;
            }
        };
        let Some(Decision { reason, .. }) = judge(planner, event, direction, mode).filter(|it| !it.allowed) else {
            flow.reason = Some(Flow::UNEXPLAINED_DENIAL.into());
            continue;
        };
        flow.deciders = reason.policies();
        flow.rule = reason.rule().map(|rule| rule.id);
        flow.reason = Some(if mode == Mode::Audit { format!("would be denied: {reason}") } else { reason.to_string() });
    }
    flows
}

fn describe_allowed(flow: &mut Flow, planner: &Planner) {
    let mut reasons = Vec::new();
    for direction in [Direction::Egress, Direction::Ingress] {
        // A flow that a gate would deny has not met it, as one from the pod's own node has not.
        if let Some(decision) = judge(planner, flow.event, direction, Mode::Enforce).filter(|it| it.allowed) {
            reasons.push(format!("{}: {}", direction.name(), decision.reason));
            flow.deciders.extend(decision.reason.policies());
        }
    }
    flow.deciders.dedup();
    flow.reason = (!reasons.is_empty()).then(|| reasons.join("; "));
}

fn judge(planner: &Planner, event: FlowEvent, direction: Direction, mode: Mode) -> Option<Decision> {
    let FlowEvent { client, server, protocol, is_to_node, .. } = event;
    let now = Instant::now();
    let path = if is_to_node && direction == Direction::Egress { Path::ToNode } else { Gate::from(direction).path };
    match Protocol::from_number(protocol).filter(|_| server.port() != 0) {
        Some(protocol) => planner.judge(Gate { path, mode }, Connection { client: client.ip(), server, protocol }, now),
        None => planner.judge_portless(Gate { path, mode }, client.ip(), server.ip(), now),
    }
}
