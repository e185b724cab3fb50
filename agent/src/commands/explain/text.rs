//! An explanation, for people.

use nodeweir_model::Family;

use super::answer::Explanation;
use crate::commands::client::{aligned, stale_notice};
use crate::declaration::explanation::{ClientPath, ConnectionVerdict, Endpoint, FrontendReport, Outcome};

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

pub fn verdict_line(verdict: ConnectionVerdict) -> String {
    let detail = if verdict == ConnectionVerdict::Mixed { ", as only some of the ways are open" } else { "" };
    format!("Verdict: {verdict}{detail}")
}

fn heading(frontend: &FrontendReport) -> String {
    let FrontendReport { address, protocol, kind, text, .. } = frontend;
    let at = if address.ip().is_unspecified() {
        let name = text.name.as_ref().map(|name| format!("{name}, ")).unwrap_or_default();
        format!("{name}{} port {}", Family::of(address.ip()), address.port())
    } else {
        address.to_string()
    };
    format!("{kind} {at}/{protocol}{}", text.heading)
}

/// All but its verdict.
pub fn frontend(frontend: &FrontendReport) -> String {
    let indented = |lines: &[String]| aligned(2, lines.iter().map(|line| [line.clone()]));
    let mut text = aligned(0, [[heading(frontend)]]);
    text += &indented(&frontend.text.lines_before_paths);
    text.extend(frontend.paths.iter().map(|it| path(frontend, it)));
    text += &indented(&frontend.notes);
    text += &indented(&frontend.text.last_lines);
    text
}

fn path(frontend: &FrontendReport, path: &ClientPath) -> String {
    let clients = if path.clients.is_empty() { "anywhere".into() } else { path.clients.join(", ") };
    let outcome = path.text.clone().unwrap_or_else(|| outcome(frontend, path));
    format!("  From {clients}: {outcome}\n") + &aligned(4, path.endpoints.iter().flat_map(|it| endpoint(path, it)))
}

fn outcome(frontend: &FrontendReport, path: &ClientPath) -> String {
    let outcome = match path.outcome {
        Outcome::Forwarded if frontend.is_translated() && path.masqueraded => "forwarded, masqueraded",
        Outcome::Forwarded if frontend.is_translated() => "forwarded with the client's address",
        Outcome::Forwarded if path.masqueraded => "routed, masqueraded",
        Outcome::Forwarded => "routed",
        Outcome::Rejected => "rejected",
        Outcome::Dropped => "dropped",
    };
    path.reason.as_ref().map_or(outcome.into(), |reason| format!("{outcome}, as {reason}"))
}

fn endpoint(path: &ClientPath, endpoint: &Endpoint) -> Vec<[String; 3]> {
    let choice = if endpoint.chosen { "chosen" } else { "passed over" };
    let mut rows = vec![[endpoint.address.to_string(), choice.into(), endpoint.reason.clone()]];
    let mut add = |label: String, text: String| rows.push([String::new(), label, text]);
    for (label, reason) in &endpoint.text.rows {
        add(label.clone(), reason.clone());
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
