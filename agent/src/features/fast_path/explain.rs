//! Adds to an explanation how many of its flows the cache holds.

use nodeweir_kernel::bpf::CachedFlow;
use nodeweir_model::{Family, Protocol};
use serde::Serialize;

use crate::declaration::explanation::{FrontendReport, Question};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct FrontendDetails {
    fast_path: CachedFlows,
}

#[derive(Serialize)]
struct CachedFlows {
    /// The flows to the frontend that the cache holds now, from the client if the question names one.
    flows: usize,
    /// Why the cache never holds any.
    never: Option<&'static str>,
}

pub fn add(frontend: &mut FrontendReport, question: &Question, flows: &[CachedFlow]) {
    let Some(protocol) = frontend.protocol() else { return };
    if frontend.text.name.is_some() {
        return;
    }
    let address = frontend.address;
    let family = Family::of(address.ip());
    let is_asked_about = |flow: &&CachedFlow| {
        flow.protocol == protocol.number()
            && flow.destination.port() == address.port()
            // A NodePort is on any of the node's addresses.
            && (flow.destination.ip() == address.ip() || address.ip().is_unspecified() && family.has(flow.source.ip()))
            && question.client(family).is_none_or(|client| client == flow.source.ip())
    };
    let never = match protocol {
        Protocol::Sctp => Some("it carries only TCP and UDP"),
        _ if address.port() == 53 => Some("it leaves DNS alone"),
        _ => None,
    };
    let flows = flows.iter().filter(is_asked_about).count();
    frontend.text.last_lines.push(match never {
        Some(reason) => format!("Flows in the fast path: none, as {reason}"),
        None => format!("Flows in the fast path: {flows}"),
    });
    frontend.details.add(&FrontendDetails { fast_path: CachedFlows { flows, never } });
}
