//! `doctor`'s checks. A router drops a SYN with a wrong signature in silence, as a firewall does, so these probe it.

use std::io::ErrorKind;
use std::time::Duration;

use anyhow::Result;
use nodeweir_link::Pinger;
use nodeweir_model::Family;
use nodeweir_model::bgp::{Carriage, Ending, Notification, Peer, Phase, Router};
use nodeweir_model::pod_network::reachability::{Ping, Prober, Reply};

use super::assignment::Condition;
use super::failure::Failure;
use super::path::Path;
use super::report::{Overview, PeerView};
use crate::declaration::Examination;
use crate::declaration::examination::{Assessment, fault, ok, warning};

const PROBE_TIME: Duration = Duration::from_millis(1200);

pub fn examine(overview: &Overview, examination: &mut Examination) {
    examination.check("bgp", || coverage(overview));
    // All at once, since each may wait for its router.
    let assessments = std::thread::scope(|scope| {
        let threads = Vec::from_iter(overview.peers.values().map(|view| scope.spawn(|| assess(view))));
        Vec::from_iter(threads.into_iter().filter_map(|thread| thread.join().ok()))
    });
    for (name, assessment) in overview.peers.keys().zip(assessments) {
        examination.check(&format!("bgp-peer/{name}"), || assessment);
    }
}

/// Whether some session carries each family that this node has routes of.
fn coverage(overview: &Overview) -> Result<Assessment> {
    let wanted = overview.routes.iter().filter(|(_, route)| route.attributes.is_ok()).map(|(&address, _)| address);
    let wanted = Vec::from_iter(wanted.chain(overview.pod_ranges.iter().map(|range| range.addr())));
    if let Some(address) = wanted.first().filter(|_| !overview.cluster_has_peers && overview.peers.is_empty()) {
        let detail = format!("the AddressPool of {address} asks for BGP, and the cluster has no BGPPeer");
        return warning(detail, "write a BGPPeer for your router");
    }
    for family in Family::ALL.into_iter().filter(|family| wanted.iter().any(|&address| family.has(address))) {
        let carriage = |view: &PeerView| match view.condition()?.phase? {
            Phase::Established { carriage, .. } => Some(carriage[family]),
            Phase::Greeting | Phase::Ended(_) => None,
        };
        let all = Vec::from_iter(overview.peers.values().filter_map(carriage));
        if all.iter().any(|carriage| matches!(carriage, Carriage::Through(_))) {
            continue;
        } else if all.contains(&Carriage::NoNextHop) {
            let detail = format!("{family} routes are not announced, as no session's link has an {family} address");
            let fix = "give the link one, or on an IPv6 session turn on the router's extended next hops";
            return warning(detail, fix);
        } else if !all.is_empty() {
            let detail = format!("{family} routes are not announced, as no router offers that family");
            return warning(detail, "turn the family on for this neighbour at the router");
        }
    }
    ok(format!("BGPPeers that select this node: {}", overview.peers.len()))
}

fn assess(view: &PeerView) -> Result<Assessment> {
    let session = view.session.as_ref().map(|(_, peer)| peer).zip(view.condition());
    let fix = "correct the BGPPeer or its Secret";
    let (peer, condition) = match (session, &view.problem) {
        (Some(session), None) => session,
        (Some(_), Some(problem)) => return warning(format!("it keeps its last good settings: {problem}"), fix),
        (None, problem) => return fault(format!("it has no session: {}", problem.as_deref().unwrap_or("-")), fix),
    };
    let router = &peer.router;
    match (&condition.phase, &condition.failure) {
        (Some(Phase::Established { is_graceful: false, .. }), _) => warning(
            format!("router {router} lacks graceful restart, so it drops this node's routes at each agent's restart"),
            "turn on graceful restart, or its helper mode, at the router",
        ),
        (Some(Phase::Established { .. }), _) if peer.uses_bfd && !condition.is_bfd_up => warning(
            condition.bfd_problem.unwrap_or(format!("the session with {router} is established, but its BFD is down")),
            "turn on BFD for this neighbour at the router, and let UDP ports 3784 and 4784 pass",
        ),
        (Some(Phase::Established { .. }), _) => ok(format!("the session with {router} is established")),
        (_, Some(failure)) => judge(failure, peer, &condition),
        (_, None) => warning(format!("the agent is still trying to reach {router}"), "ask again in some seconds"),
    }
}

fn judge(failure: &Failure, peer: &Peer, condition: &Condition) -> Result<Assessment> {
    let Peer { router, own_asn, router_asn, port, .. } = peer;
    let blocked = format!("start BGP on the router, and let TCP port {port} pass");
    let (detail, fix) = match (failure, condition.path) {
        (Failure::Silent, Some(path)) => return judge_silence(peer, path, &blocked),
        (Failure::Ended(Ending::OtherAsn(asn)), _) => {
            (format!("the router's AS number is {asn}, and not {router_asn}"), "correct peerASN")
        }
        (Failure::Ended(Ending::ByRouter(cause)), _) if cause.is(&Notification::BAD_PEER_AS) => (
            format!("the router expects another AS number than {own_asn}"),
            "correct myASN, or the neighbour's AS number at the router",
        ),
        (Failure::Ended(Ending::ByRouter(cause)), _) if cause.is(&Notification::TOO_MANY_PREFIXES) => {
            (failure.to_string(), "raise the router's limit of prefixes for this neighbour")
        }
        (Failure::TurnedAway, Some(path)) => (
            format!("{failure}, so it may not expect {}", path.own.ip()),
            "make that address a neighbour of the router",
        ),
        (Failure::Refused | Failure::Unreachable, _) => (failure.to_string(), blocked.as_str()),
        (Failure::TooFar, _) => (failure.to_string(), "correct peerAddress, or set ebgpMultiHop"),
        (Failure::NoAdvertisement, _) => (failure.to_string(), "turn on IPv6 router advertisements at the router"),
        (Failure::OnNode(_), _) => (failure.to_string(), "check the BGPPeer against the node's links and routes"),
        _ => (failure.to_string(), "look at the router's log"),
    };
    fault(format!("no session with {router}: {detail}"), fix)
}

fn judge_silence(peer: &Peer, path: Path, blocked: &str) -> Result<Assessment> {
    let unsigned = || {
        let socket = path.tcp_socket(&Peer { password: None, ..peer.clone() }).ok()?;
        Some(socket.connect_timeout(&path.router.into(), PROBE_TIME).map_err(|error| error.kind()))
    };
    let port = peer.port;
    let (detail, fix) = match peer.password.as_ref().and_then(|_| unsigned()) {
        Some(Ok(())) => (
            "the router takes connections without a password, and none with one".into(),
            "set the password at the router too, or remove passwordSecret",
        ),
        Some(Err(ErrorKind::ConnectionRefused)) => (Failure::Refused.to_string(), blocked),
        _ if !is_alive(peer, path)? => {
            ("the router answers neither BGP nor a ping".into(), "check peerAddress, and the way to the router")
        }
        _ if peer.password.is_some() => (
            format!("the router is up, but silent: the password is wrong, or else a firewall drops port {port}"),
            "compare the Secret with the router's password, and then look for a firewall",
        ),
        _ => (
            format!("the router is up, but silent: a firewall drops port {port}, or else the router wants a password"),
            "let the port pass, or set passwordSecret",
        ),
    };
    fault(format!("no session with {}: {detail}", peer.router), fix)
}

fn is_alive(peer: &Peer, path: Path) -> Result<bool> {
    // The router of an unnumbered link has just advertised itself.
    let Router::Address(destination) = peer.router else { return Ok(true) };
    let ping = Ping { source: Some(path.own.ip()), destination, size: 100 };
    Ok(Pinger::default().exchange(&[ping])?.get(&ping) == Some(&Reply::Echo))
}
