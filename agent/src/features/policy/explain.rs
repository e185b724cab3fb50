//! Adds NetworkPolicy's verdicts to an explanation.

use nodeweir_model::Family;
use nodeweir_model::policy::{Connection, Decision, Direction, Planner, Reason};

use crate::declaration::explanation::{FrontendReport, PolicyVerdict, Question};

pub fn judge(frontend: &mut FrontendReport, question: &Question, planner: &Planner) {
    let client = question.client(Family::of(frontend.address.ip()));
    let (Some(client), Ok(protocol)) = (client, frontend.protocol.parse()) else { return };
    let is_own = |ip| std::net::UdpSocket::bind((ip, 0)).is_ok();
    for endpoint in frontend.paths.iter_mut().flat_map(|path| &mut path.endpoints).filter(|endpoint| endpoint.chosen) {
        for (direction, subject) in [(Direction::Egress, client), (Direction::Ingress, endpoint.address.ip())] {
            let mut rule = None;
            let (allowed, reason) =
                match planner.judge(direction, Connection { client, server: endpoint.address, protocol }) {
                    _ if !planner.is_local(subject) && planner.owner(subject).is_none() => continue,
                    _ if !planner.is_local(subject) => (None, "decided on that pod's node".into()),
                    _ if is_own(client) || is_own(endpoint.address.ip()) => {
                        (Some(true), "between a pod and its own node".into())
                    }
                    _ if client == endpoint.address.ip() => (Some(true), Reason::Itself.to_string()),
                    Some(Decision { allowed, reason }) => {
                        if let Reason::Rule(found) = &reason {
                            rule = Some(found.id.to_string());
                        }
                        (Some(allowed), reason.to_string())
                    }
                    None => (Some(true), "no policy isolates the pod".into()),
                };
            endpoint.policy.push(PolicyVerdict { direction: direction.name().into(), allowed, reason, rule });
        }
    }
}
