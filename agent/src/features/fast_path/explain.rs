//! Adds to an explanation how many of its flows the cache holds.

use nodeweir_kernel::bpf::CachedFlow;
use nodeweir_model::{Family, Protocol};

use crate::declaration::explanation::{FastPathReport, FrontendReport, Question};

pub fn add(frontend: &mut FrontendReport, question: &Question, flows: &[CachedFlow]) {
    let (Ok(protocol), address) = (frontend.protocol.parse::<Protocol>(), frontend.address) else { return };
    if frontend.domain_name.is_some() {
        return;
    }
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
    frontend.fast_path = Some(FastPathReport { flows, never: never.map(Into::into) });
}
