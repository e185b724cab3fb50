//! Sums up what the steps have done to a client's connection, and finds what other nodes must decide.

use std::net::{IpAddr, SocketAddr, UdpSocket};

use nodeweir_model::Family;

use crate::declaration::explanation::{
    AddressLocation, ConnectionVerdict, Endpoint, Ends, FrontendReport, Journey, OtherNode, Outcome, Stage, Step,
};

pub fn last_step(own_node: String) -> Step {
    Step::new(Stage::Link, move |Journey { question, frontends, ends, .. }| {
        let summary = Summary { own_node: &own_node, ends };
        for frontend in frontends {
            if let Some(client) = question.client(Family::of(frontend.address.ip())) {
                summary.add_to_frontend(frontend, client);
            }
        }
        Ok(())
    })
}

/// The node that has the address, unless that is this one or unknown.
pub fn other_node(ends: &Ends, own_node: &str, ip: IpAddr) -> Option<OtherNode> {
    match ends.nodes.get(&ip) {
        Some(node) => (node != own_node).then(|| OtherNode::Name(node.clone())),
        None if ends.is_here(ip) => None,
        None => ends.pods.get(&ip).map(|pod| OtherNode::OfPod(pod.to_string())),
    }
}

/// The address that masquerading picks, which is the one that the node's own packets get. Nothing is sent.
fn source_towards(server: IpAddr) -> Option<IpAddr> {
    let socket = UdpSocket::bind((Family::of(server).unspecified(), 0)).ok()?;
    socket.connect(SocketAddr::new(server, 9)).and_then(|()| socket.local_addr()).ok().map(|own| own.ip())
}

struct Summary<'a> {
    own_node: &'a str,
    ends: &'a Ends,
}

impl Summary<'_> {
    fn add_to_frontend(&self, frontend: &mut FrontendReport, client: IpAddr) {
        let is_translated = frontend.is_translated();
        let doubt = self.doubt(frontend);
        let Some(path) = frontend.paths.first_mut() else { return };
        let is_node = |ip| self.ends.location(ip) == Some(AddressLocation::Node);
        let masquerades_all = path.masqueraded;
        for endpoint in path.chosen_mut() {
            let server = endpoint.address.ip();
            // A packet for the node itself never gets to the hook that masquerades.
            let ends_at_node = is_node(server) && !is_node(client);
            // Such a client goes straight to the node that has the address.
            let passes_by = !self.ends.is_here(client) && !is_translated;
            let is_hairpin = is_translated && client == server;
            let is_masqueraded =
                !ends_at_node && !passes_by && (masquerades_all || is_hairpin || endpoint.is_masqueraded);
            let usual_source = || if is_masqueraded { source_towards(server) } else { Some(client) };
            endpoint.source = endpoint.fixed_source.or_else(usual_source);
            let verdict = if doubt.is_some() { ConnectionVerdict::Undecided } else { self.decide(endpoint) };
            endpoint.verdict = Some(verdict);
        }
        if let [only] = &path.endpoints[..]
            && !is_translated
        {
            path.masqueraded = only.source.is_some_and(|source| source != client);
            if only.verdict == Some(ConnectionVerdict::Refused) {
                path.outcome = Outcome::Rejected;
            }
        }
        frontend.verdict =
            Some(match path.verdict(|endpoint| endpoint.verdict.unwrap_or(ConnectionVerdict::Undecided)) {
                // No node before this one can change what an untranslated packet meets here.
                ConnectionVerdict::Dropped if !is_translated => ConnectionVerdict::Dropped,
                _ if other_node(self.ends, self.own_node, client).is_some() => ConnectionVerdict::Undecided,
                verdict => verdict,
            });
        if let Some(doubt) = doubt {
            frontend.notes.push(doubt.into());
        }
    }

    /// Why something that we cannot see may translate the packet.
    fn doubt(&self, frontend: &FrontendReport) -> Option<&'static str> {
        if frontend.is_claimed || frontend.is_translated() {
            return None;
        }
        let ip = frontend.chosen().next()?.address.ip();
        let is_own = self.ends.nodes.get(&ip).is_some_and(|node| node == self.own_node);
        if is_own && self.ends.location(ip) == Some(AddressLocation::Elsewhere) {
            return Some("This is the node's address in front of NAT. Ask about its private address instead.");
        }
        frontend.doubt
    }

    /// Also gives the endpoint the reason, or the node that decides.
    fn decide(&self, endpoint: &mut Endpoint) -> ConnectionVerdict {
        let server = endpoint.address.ip();
        if endpoint.is_dropped {
            return ConnectionVerdict::Dropped;
        }
        if self.ends.location(server) == Some(AddressLocation::Unroutable) {
            endpoint.reason = "no pod here has this address, and no route leads to it".into();
            return ConnectionVerdict::Refused;
        }
        endpoint.next = other_node(self.ends, self.own_node, server);
        if endpoint.next.is_some() { ConnectionVerdict::Undecided } else { ConnectionVerdict::Allowed }
    }
}
