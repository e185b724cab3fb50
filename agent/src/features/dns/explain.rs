//! Adds the way through the node's cache to an explanation of the cluster DNS.

use std::net::IpAddr;

use nodeweir_kernel::bpf::DnsProgram;
use nodeweir_model::{Family, Protocol};

use crate::declaration::Seat;
use crate::declaration::explanation::{ClientPath, FrontendReport, Question};

pub fn add(frontend: &mut FrontendReport, question: &Question, caches: &[IpAddr], program: &DnsProgram) {
    let address = frontend.address;
    let family = Family::of(frontend.address.ip());
    let is_query = address.port() == 53 && frontend.protocol != Protocol::Sctp.name() && program.steers(address.ip());
    let Some(&cache) = caches.iter().find(|&&cache| family.has(cache)) else { return };
    if !is_query || question.seat.is_some_and(|seat| seat != Seat::Pod) {
        return;
    }
    if !program.cache_answers(family) {
        return frontend.notes.push(format!("The DNS cache at {cache} does not answer, so pods' queries pass it by."));
    }
    let others = frontend.paths.iter_mut().flat_map(|path| &mut path.clients);
    others.filter(|clients| *clients == "pods").for_each(|clients| *clients = "other pods".into());
    let clients = question.client(family).map_or("pods on this node".into(), |client| client.to_string());
    let reason = "the node's DNS cache, for as long as it answers";
    frontend.paths.insert(0, ClientPath::detour(clients, (cache, 53).into(), reason));
    frontend.is_claimed = true;
}
