//! Sums up what the features have said of a client's connection, and finds what other nodes must decide.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr, UdpSocket};

use anyhow::Result;
use nodeweir_model::Family;
use nodeweir_model::services::Name;

use crate::declaration::explanation::{
    Endpoint, FrontendReport, OtherNode, Outcome, Protection, ProtectionState, Question, Verdict,
};
use crate::declaration::{Seat, Witnesses};
use crate::options::Options;
use crate::runtime::threads;

/// Returns the client's node, if that is another.
pub async fn add(
    frontends: &mut [FrontendReport],
    question: &Question,
    options: &Options,
    witnesses: &Witnesses,
) -> Result<Option<OtherNode>> {
    let Some(&first) = question.from.first() else { return Ok(None) };
    // A single client takes a single path.
    frontends.iter_mut().for_each(|frontend| frontend.paths.truncate(1));
    let servers: BTreeSet<_> = frontends.iter().flat_map(FrontendReport::chosen).map(|it| it.address.ip()).collect();
    let ends: BTreeSet<_> = servers.iter().chain(&question.from).copied().collect();
    let pods = witnesses.pods_at(&ends).await;
    let nodes = witnesses.nodes_at(&ends);
    let (seats, sources) = threads::blocking(move || {
        Ok((Seat::of_each(&ends)?, servers.into_iter().filter_map(|ip| Some((ip, source_towards(ip)?))).collect()))
    })
    .await?;
    let judge = Judge { options, witnesses, seats, pods, nodes, sources };
    for frontend in frontends {
        question.client(Family::of(frontend.address.ip())).into_iter().for_each(|ip| judge.frontend(frontend, ip));
    }
    Ok(judge.other_node(first))
}

/// The address that masquerading picks, which is the one that the node's own packets get. Nothing is sent.
fn source_towards(server: IpAddr) -> Option<IpAddr> {
    let socket = UdpSocket::bind((Family::of(server).unspecified(), 0)).ok()?;
    socket.connect(SocketAddr::new(server, 9)).and_then(|()| socket.local_addr()).ok().map(|own| own.ip())
}

/// The maps know the client and the chosen endpoints.
struct Judge<'a> {
    options: &'a Options,
    witnesses: &'a Witnesses,
    seats: BTreeMap<IpAddr, Seat>,
    pods: BTreeMap<IpAddr, Name>,
    nodes: BTreeMap<IpAddr, String>,
    sources: BTreeMap<IpAddr, IpAddr>,
}

impl Judge<'_> {
    fn other_node(&self, ip: IpAddr) -> Option<OtherNode> {
        match self.nodes.get(&ip) {
            Some(node) => (*node != self.options.node_name).then(|| OtherNode::Name(node.clone())),
            None if self.seats[&ip].is_here() => None,
            None => self.pods.get(&ip).map(|pod| OtherNode::OfPod(pod.to_string())),
        }
    }

    fn frontend(&self, frontend: &mut FrontendReport, client: IpAddr) {
        let is_translated = frontend.is_translated();
        let doubt = self.doubt(frontend);
        let Some(path) = frontend.paths.first_mut() else { return };
        for endpoint in path.endpoints.iter_mut().filter(|endpoint| endpoint.chosen) {
            let server = endpoint.address.ip();
            let is_masqueraded = match (self.seats[&client], self.seats[&server]) {
                // A packet for the node itself never gets to the hook that masquerades.
                (seat, Seat::Node) if seat != Seat::Node => false,
                // Such a client goes straight to the node that has the address.
                (seat, _) if !seat.is_here() && !is_translated => false,
                _ if path.masqueraded || is_translated && client == server => true,
                _ => self.witnesses.features().any(|feature| feature.masquerades(client, server)),
            };
            endpoint.source = if is_masqueraded { self.sources.get(&server).copied() } else { Some(client) };
            endpoint.encryption = self.protection(client, server, is_translated);
            self.endpoint(endpoint, doubt.is_some());
        }
        if let [only] = &path.endpoints[..]
            && !is_translated
        {
            path.masqueraded = only.source.is_some_and(|source| source != client);
            if only.verdict == Some(Verdict::Refused) {
                path.outcome = Outcome::Rejected;
            }
        }
        frontend.verdict = Some(match path.verdict(|endpoint| endpoint.verdict.unwrap_or(Verdict::Undecided)) {
            // No node before this one can change what an untranslated packet meets here.
            Verdict::Dropped if !is_translated => Verdict::Dropped,
            _ if self.other_node(client).is_some() => Verdict::Undecided,
            verdict => verdict,
        });
        frontend.notes.extend(doubt.map(Into::into));
    }

    fn protection(&self, client: IpAddr, server: IpAddr, is_translated: bool) -> Option<Protection> {
        let node = self.nodes.get(&server)?;
        // A stranger's packet that nothing translates does not come by this node.
        (self.seats[&client].is_here() || is_translated).then_some(())?;
        let protection = self.witnesses.features().find_map(|feature| feature.protection(node, server))?;
        let is_to_host = self.witnesses.nodes.get(node)?.addresses.contains(&server);
        Some(match self.seats[&client] {
            Seat::Node if is_to_host => {
                Protection { state: ProtectionState::Clear, reason: Some("both ends are on the hosts' network".into()) }
            }
            _ => protection,
        })
    }

    /// Why something that we cannot see may translate the packet.
    fn doubt(&self, frontend: &FrontendReport) -> Option<&'static str> {
        if frontend.is_claimed || frontend.is_translated() {
            return None;
        }
        let ip = frontend.chosen().next()?.address.ip();
        match self.seats[&ip] {
            Seat::Elsewhere if self.nodes.get(&ip) == Some(&self.options.node_name) => {
                Some("This is the node's address in front of NAT. Ask about its private address instead.")
            }
            Seat::Node | Seat::Elsewhere if !self.options.flags.services && !self.pods.contains_key(&ip) => {
                Some("This agent runs with --services=false, so another proxy may translate the address.")
            }
            _ => None,
        }
    }

    fn endpoint(&self, endpoint: &mut Endpoint, is_in_doubt: bool) {
        let server = endpoint.address.ip();
        let is_denied = endpoint.policy.iter().any(|verdict| verdict.allowed == Some(false));
        endpoint.verdict = Some(match self.other_node(server) {
            _ if is_in_doubt => Verdict::Undecided,
            _ if endpoint.encryption.as_ref().is_some_and(|it| it.state == ProtectionState::Dropped) => {
                Verdict::Dropped
            }
            // Routing comes before the policies.
            _ if self.seats[&server] == Seat::Unroutable => {
                endpoint.reason = "no pod here has this address, and no route leads to it".into();
                endpoint.policy.clear();
                Verdict::Refused
            }
            _ if is_denied => Verdict::Dropped,
            None => Verdict::Allowed,
            next => {
                endpoint.next = next;
                Verdict::Undecided
            }
        });
    }
}
