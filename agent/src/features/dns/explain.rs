//! Adds the way through the node's cache to an explanation of the cluster DNS.

use std::net::IpAddr;

use nodeweir_kernel::bpf::DnsProgram;
use nodeweir_model::{Family, Protocol};

use crate::declaration::explanation::{AddressLocation, FrontendReport, Question};

pub fn add(frontend: &mut FrontendReport, question: &Question, caches: &[IpAddr], program: &DnsProgram) {
    let address = frontend.address;
    let family = Family::of(frontend.address.ip());
    let is_query = address.port() == 53 && frontend.protocol != Protocol::Sctp.name() && program.steers(address.ip());
    let Some(&cache) = caches.iter().find(|&&cache| family.has(cache)) else { return };
    if !is_query || question.client_location.is_some_and(|location| location != AddressLocation::Pod) {
        return;
    }
    if !program.cache_answers(family) {
        return frontend.notes.push(format!("The DNS cache at {cache} does not answer, so pods' queries pass it by."));
    }
    frontend.is_claimed = true;
    if let Some(note) = frontend.unmarked {
        return frontend.notes.push(note.into());
    }
    let clients = question.client(family).map_or("pods on this node".into(), |client| client.to_string());
    frontend.add_detour(clients, (cache, 53).into(), "the node's DNS cache, for as long as it answers");
}
