//! `nodeweir explain`: where connections go, and why.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, anyhow, ensure};
use nodeweir_model::{Family, Protocol};
use serde::{Deserialize, Serialize};

use super::client::{ClientFlags, Inquiry, aligned, stale_notice};
use crate::declaration::Running;
use crate::declaration::explanation::{
    ClientPath, Endpoint, FastPathReport, FrontendReport, Outcome, PolicyVerdict, Question, Target,
};
use crate::options::{parse_ip, parse_name};
use crate::runtime::health::{Health, Staleness};
use crate::sources::local_pods::LocalPods;

#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  nodeweir explain default/web
  nodeweir explain default/web --from default/client
  nodeweir explain 10.96.0.10:53 --from 10.244.1.7 --output json
  nodeweir explain api.example.com:443 --from default/client")]
pub struct Arguments {
    /// A Service as NS/NAME, any ADDRESS:PORT, or a DOMAIN[:PORT] from a policy's domainNames
    target: String,
    /// The client, which adds the policies' verdict
    #[arg(long, value_name = "NS/POD|ADDRESS")]
    from: Option<String>,
    #[command(flatten)]
    client: ClientFlags,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Explanation {
    stale: Option<Staleness>,
    frontends: Vec<FrontendReport>,
}

pub fn run(Arguments { target, from, client }: Arguments) -> Result<()> {
    target.parse::<Target>().map_err(anyhow::Error::msg)?;
    client.output.print(&nodeweir_cni::agent::ask(&client.state_dir, &Inquiry::Explain { target, from })?, text)
}

pub async fn answer(
    features: &[&dyn Running],
    local_pods: Option<&LocalPods>,
    health: &Health,
    target: &str,
    from: Option<&str>,
) -> Result<Explanation> {
    let ask_features = async {
        let mut question = Question { target: target.parse().map_err(anyhow::Error::msg)?, from: Vec::new() };
        if let Some(client) = from {
            question.from = addresses_of(client, features, local_pods).await?;
        }
        let mut frontends = None;
        if let Target::Address(address) = question.target {
            let (family, client) = (Family::of(address.ip()), question.client(Family::of(address.ip())));
            ensure!(from.is_none() || client.is_some(), "the client has no {family} address");
            frontends = Some([Protocol::Tcp, Protocol::Udp].map(|protocol| direct(address, protocol, client)).into());
        }
        for feature in features {
            frontends = feature.explain(&question, frontends).await?;
        }
        let lacks = if matches!(question.target, Target::Service(_)) {
            "with --services=false"
        } else {
            "without --network-policy"
        };
        frontends.with_context(|| format!("this agent runs {lacks}"))
    };
    match (ask_features.await, health.staleness()) {
        // With stale data, the object that was not found may have been created since.
        (Err(error), Some(stale)) => Err(anyhow!("{error:#}; {stale}")),
        (frontends, stale) => Ok(Explanation { stale, frontends: frontends? }),
    }
}

async fn addresses_of(client: &str, features: &[&dyn Running], local_pods: Option<&LocalPods>) -> Result<Vec<IpAddr>> {
    if let Ok(ip) = parse_ip(client) {
        return Ok(vec![ip]);
    }
    let name = parse_name(client).map_err(|_| anyhow!("--from: {client:?} is neither NAMESPACE/POD nor an address"))?;
    let mut found = Vec::new();
    for feature in features {
        found.extend(feature.addresses_of(&name).await);
    }
    if let Some(local_pods) = local_pods.filter(|_| found.is_empty()) {
        let snapshot = local_pods.refresh().await?;
        let named = snapshot.live_pods().filter(|(_, pod)| pod.holder.as_ref().is_some_and(|it| it.pod == name));
        found.extend(named.flat_map(|(_, pod)| &pod.addresses));
    }
    ensure!(!found.is_empty(), "--from: this agent knows no pod {client}; give its address instead");
    Ok(found)
}

/// The answer for an address, unless a feature has a better one.
fn direct(address: SocketAddr, protocol: Protocol, client: Option<IpAddr>) -> FrontendReport {
    let clients = client.iter().map(IpAddr::to_string).collect();
    let endpoints = vec![Endpoint::new(address, true, "no Service has this address and port")];
    let path = ClientPath { clients, outcome: Outcome::Forwarded, reason: None, masqueraded: false, endpoints };
    FrontendReport::plain("Direct", address, protocol, vec![path])
}

fn text(explanation: &Explanation) -> String {
    stale_notice(explanation.stale.as_ref())
        + &explanation.frontends.iter().map(frontend_text).collect::<Vec<_>>().join("\n")
}

fn frontend_text(frontend: &FrontendReport) -> String {
    let FrontendReport { address, protocol, kind, .. } = frontend;
    let at = if address.ip().is_unspecified() {
        let name = frontend.domain_name.as_ref().map(|name| format!("{name}, ")).unwrap_or_default();
        format!("{name}{} port {}", Family::of(address.ip()), address.port())
    } else {
        address.to_string()
    };
    let mut text = format!("{kind} {at}/{protocol}");
    text.extend(frontend.service.iter().map(|service| format!(" of Service {service}")));
    text.extend(frontend.affinity_seconds.map(|seconds| format!(", clients stick for {seconds} s")));
    text.extend(frontend.in_kernel.map(|held| if held { ", in the kernel" } else { ", NOT IN THE KERNEL as planned" }));
    text += "\n";
    text.extend(
        frontend.refusal.iter().map(|cause| format!("  Refused, as {cause}. These are its last good rules.\n")),
    );
    for path in &frontend.paths {
        let outcome = match (path.outcome, path.masqueraded) {
            _ if frontend.domain_name.is_some() && path.endpoints.is_empty() => "no address is learnt now",
            _ if frontend.domain_name.is_some() => "these addresses are learnt",
            (Outcome::Forwarded, _) if frontend.service.is_none() => "routed",
            (Outcome::Forwarded, true) => "forwarded, masqueraded",
            (Outcome::Forwarded, false) => "forwarded with the client's address",
            (Outcome::Rejected, _) => "rejected",
            (Outcome::Dropped, _) => "dropped",
        };
        let clients = if path.clients.is_empty() { "anywhere".into() } else { path.clients.join(", ") };
        text += &format!(
            "  From {clients}: {outcome}{}\n",
            path.reason
                .as_ref()
                .map(|it| format!("{} {it}", if frontend.domain_name.is_some() { ";" } else { ", as" }))
                .unwrap_or_default()
        );
        let rows = path.endpoints.iter().flat_map(|endpoint| {
            let verdicts =
                endpoint.policy.iter().flat_map(|PolicyVerdict { direction, allowed, reason, audit, .. }| {
                    let word = allowed.map_or("", |allowed| if allowed { " allowed" } else { " DENIED" });
                    let audit = audit.iter().map(move |why| {
                        [String::new(), format!("{direction} in audit"), format!("would be denied: {why}")]
                    });
                    [[String::new(), format!("{direction}{word}"), reason.clone()]].into_iter().chain(audit)
                });
            let choice = if endpoint.chosen { "chosen" } else { "passed over" };
            [[endpoint.address.to_string(), choice.into(), endpoint.reason.clone()]].into_iter().chain(verdicts)
        });
        text += &aligned(4, rows);
    }
    text.extend(frontend.fast_path.iter().map(|FastPathReport { flows, never }| match never {
        Some(reason) => format!("  Flows in the fast path: none, as {reason}\n"),
        None => format!("  Flows in the fast path: {flows}\n"),
    }));
    text
}
