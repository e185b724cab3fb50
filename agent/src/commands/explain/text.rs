//! An explanation, for people.

use nodeweir_model::Family;
use nodeweir_model::services::Scheduler;

use super::answer::Explanation;
use crate::commands::client::{aligned, stale_notice};
use crate::declaration::explanation::{
    ClientPath, Endpoint, FastPathReport, FrontendReport, Outcome, PolicyVerdict, Protection, Verdict,
};

pub fn of(explanation: &Explanation) -> String {
    let client_node = explanation.client_node.iter().map(|node| {
        [format!(
            "The client is on {node}, which decides its egress, its endpoint and its source address. \
             This is what happens to a packet that arrives here unchanged."
        )]
    });
    let frontend = |it: &FrontendReport| frontend(it) + &aligned(2, it.verdict.map(|verdict| [verdict_line(verdict)]));
    stale_notice(explanation.stale.as_ref())
        + &aligned(0, client_node)
        + &explanation.frontends.iter().map(frontend).collect::<Vec<_>>().join("\n")
}

pub fn verdict_line(verdict: Verdict) -> String {
    let detail = if verdict == Verdict::Mixed { ", as only some of the ways are open" } else { "" };
    format!("Verdict: {verdict}{detail}")
}

pub fn title(frontend: &FrontendReport) -> String {
    let FrontendReport { address, protocol, kind, .. } = frontend;
    let at = if address.ip().is_unspecified() {
        let name = frontend.domain_name.as_ref().map(|name| format!("{name}, ")).unwrap_or_default();
        format!("{name}{} port {}", Family::of(address.ip()), address.port())
    } else {
        address.to_string()
    };
    let service = frontend.service.as_ref().map(|service| format!(" of Service {service}")).unwrap_or_default();
    format!("{kind} {at}/{protocol}{service}")
}

/// All but its verdict.
pub fn frontend(frontend: &FrontendReport) -> String {
    let mut text = title(frontend);
    let scheduler = frontend.scheduler.iter().filter(|&name| name != Scheduler::Random.name());
    text.extend(scheduler.map(|name| format!(", scheduler {name}")));
    text.extend(frontend.affinity_seconds.map(|seconds| format!(", clients stick for {seconds} s")));
    text.extend(frontend.in_kernel.map(|held| if held { ", in the kernel" } else { ", NOT IN THE KERNEL as planned" }));
    text += "\n";
    text.extend(
        frontend.refusal.iter().map(|cause| format!("  Refused, as {cause}. These are its last good rules.\n")),
    );
    text.extend(frontend.paths.iter().map(|it| path(frontend, it)));
    text += &aligned(2, frontend.notes.iter().map(|note| [note.clone()]));
    text.extend(frontend.fast_path.iter().map(|FastPathReport { flows, never }| match never {
        Some(reason) => format!("  Flows in the fast path: none, as {reason}\n"),
        None => format!("  Flows in the fast path: {flows}\n"),
    }));
    text
}

fn path(frontend: &FrontendReport, path: &ClientPath) -> String {
    let is_name = frontend.domain_name.is_some();
    let outcome = match (path.outcome, path.masqueraded) {
        _ if is_name && path.endpoints.is_empty() => "no address is learnt now",
        _ if is_name => "these addresses are learnt",
        (Outcome::Forwarded, true) if !frontend.is_translated() => "routed, masqueraded",
        (Outcome::Forwarded, false) if !frontend.is_translated() => "routed",
        (Outcome::Forwarded, true) => "forwarded, masqueraded",
        (Outcome::Forwarded, false) => "forwarded with the client's address",
        (Outcome::Rejected, _) => "rejected",
        (Outcome::Dropped, _) => "dropped",
    };
    let clients = if path.clients.is_empty() { "anywhere".into() } else { path.clients.join(", ") };
    let reason = path.reason.as_ref().map(|it| format!("{} {it}", if is_name { ";" } else { ", as" }));
    format!("  From {clients}: {outcome}{}\n", reason.unwrap_or_default())
        + &aligned(4, path.endpoints.iter().flat_map(|it| endpoint(path, it)))
}

fn endpoint(path: &ClientPath, endpoint: &Endpoint) -> Vec<[String; 3]> {
    let choice = if endpoint.chosen { "chosen" } else { "passed over" };
    let mut rows = vec![[endpoint.address.to_string(), choice.into(), endpoint.reason.clone()]];
    let mut add = |label: String, text: String| rows.push([String::new(), label, text]);
    for PolicyVerdict { direction, allowed, reason, audit, .. } in &endpoint.policy {
        let word = allowed.map_or("", |allowed| if allowed { " allowed" } else { " DENIED" });
        add(format!("{direction}{word}"), reason.clone());
        audit.iter().for_each(|why| add(format!("{direction} in audit"), format!("would be denied: {why}")));
    }
    if let Some(Protection { state, reason }) = &endpoint.encryption {
        add("on the wire".into(), reason.as_ref().map_or(state.to_string(), |reason| format!("{state}: {reason}")));
    }
    match (&endpoint.next, endpoint.source) {
        (Some(node), Some(source)) => {
            add("next".into(), format!("{node} decides the rest: explain {} --from {source}", endpoint.address));
        }
        (None, Some(source)) if !path.clients.contains(&source.to_string()) => add("source".into(), source.to_string()),
        _ => {}
    }
    rows
}
