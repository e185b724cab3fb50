//! `nodeweir status`: what the agent is doing.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::Result;
use k8s_openapi::jiff::Timestamp;
use nodeweir_model::Refusal;
use serde::{Deserialize, Serialize};

use super::brief::{self, Problem};
use super::client::{ClientFlags, Inquiry, aligned, stale_notice};
use crate::declaration::examination::Grade;
use crate::declaration::{Section, TextTable};
use crate::runtime::health::{FeatureState, FeatureStatus, Health, SourceStatus, Staleness};
use crate::sources::local_pods::LocalPods;

#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  kubectl -n kube-system exec daemonset/nodeweir -- nodeweir status
  nodeweir status --output json | jq .leases")]
pub struct Arguments {
    /// Print only the problems, for the kubectl plugin
    #[arg(long, hide = true)]
    brief: bool,
    #[command(flatten)]
    client: ClientFlags,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    version: String,
    node: String,
    stale: Option<Staleness>,
    features: BTreeMap<String, FeatureStatus>,
    sources: BTreeMap<String, SourceStatus>,
    refused: Vec<Refused>,
    leases: Vec<LeaseStatus>,
    /// Why `leases` is empty, if the store cannot be read.
    leases_error: Option<String>,
    /// The features' own sections, by their keys.
    #[serde(flatten)]
    sections: BTreeMap<String, serde_json::Value>,
    /// The same sections as text tables. `--output json` leaves them out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    tables: Vec<TextTable>,
}

#[derive(Debug, Deserialize, Serialize)]
struct Refused {
    kind: String,
    name: String,
    cause: String,
}

#[derive(Debug, Deserialize, Serialize)]
struct LeaseStatus {
    address: IpAddr,
    pod: Option<String>,
    link: String,
}

pub fn run(Arguments { brief, client }: Arguments) -> Result<()> {
    let mut status: Status = nodeweir_cni::agent::ask(&client.state_dir, &Inquiry::Status)?;
    let tables = std::mem::take(&mut status.tables);
    client.output.print(&status, |status| if brief { problems(status) } else { text(status, tables) })
}

pub async fn answer(
    node: &str,
    health: &Health,
    local_pods: Option<&LocalPods>,
    sections: Vec<(&str, Section)>,
) -> Status {
    let leases = leases(local_pods).await;
    let refused =
        |(kind, Refusal { object, cause }): (&str, _)| Refused { kind: kind.into(), name: object.to_string(), cause };
    let (sections, tables) = sections.into_iter().map(|(key, it)| ((key.into(), it.json.into()), it.table)).unzip();
    Status {
        version: env!("CARGO_PKG_VERSION").into(),
        node: node.into(),
        stale: health.staleness(),
        features: health.features().into_iter().map(|(name, status)| (name.into(), status)).collect(),
        sources: health.sources().into_iter().map(|(name, status)| (name.into(), status)).collect(),
        refused: health.refused().into_iter().map(refused).collect(),
        leases_error: leases.as_ref().err().map(|error| format!("{error:#}")),
        leases: leases.unwrap_or_default(),
        sections,
        tables,
    }
}

async fn leases(local_pods: Option<&LocalPods>) -> Result<Vec<LeaseStatus>> {
    let Some(local_pods) = local_pods else { return Ok(Vec::new()) };
    let mut leases = Vec::new();
    for (link, pod) in &local_pods.refresh().await?.pods {
        let name = pod.holder.as_ref().map(|holder| holder.pod.to_string());
        leases.extend(pod.addresses.iter().map(|&address| LeaseStatus {
            address,
            pod: name.clone(),
            link: link.clone(),
        }));
    }
    leases.sort_by_key(|lease| lease.address);
    Ok(leases)
}

fn problems(status: &Status) -> String {
    let problem = |grade, subject, detail| Problem { grade, subject, detail, fix: None };
    let mut problems = Vec::new();
    if let Some(stale) = &status.stale {
        problems.push(problem(Grade::Fault, "api-data", stale.without_time()));
    }
    for (name, feature) in &status.features {
        let grade = if feature.failing { Grade::Fault } else { Grade::Warning };
        if let Some(cause) = feature.own_problem() {
            problems.push(problem(grade, name, format!("{:?}: {cause}", feature.state)));
        } else if feature.state == FeatureState::Starting && status.stale.is_none() {
            problems.push(problem(Grade::Warning, name, "Starting".into()));
        }
    }
    for Refused { kind, name, cause } in &status.refused {
        problems.push(problem(Grade::Warning, kind, format!("{name} is refused: {cause}")));
    }
    problems.extend(status.leases_error.clone().map(|error| problem(Grade::Fault, "leases", error)));
    brief::text(problems)
}

fn text(status: &Status, of_features: Vec<TextTable>) -> String {
    let ago = |time: Timestamp| format!("{} s ago", Timestamp::now().duration_since(time).as_secs());
    let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".into());
    let feature = |(name, it): (&String, &FeatureStatus)| {
        let error =
            it.last_error.as_ref().zip(it.last_error_time).map(|(error, time)| format!("{}: {error}", ago(time)));
        [name.clone(), format!("{:?}", it.state), or_dash(it.last_sync.map(ago)), or_dash(error)]
    };
    let source = |(name, it): (&String, &SourceStatus)| {
        [name.clone(), format!("{:?}", it.state), ago(it.since), or_dash(it.cause.clone())]
    };
    let refused = |it: &Refused| [it.kind.clone(), it.name.clone(), it.cause.clone()];
    let lease = |it: &LeaseStatus| [it.address.to_string(), or_dash(it.pod.clone()), it.link.clone()];
    let tables = [
        TextTable::new(&["FEATURE", "STATE", "LAST SYNC", "LAST ERROR"], status.features.iter().map(feature)),
        TextTable::new(&["SOURCE", "STATE", "SINCE", "CAUSE"], status.sources.iter().map(source)),
        TextTable::new(&["REFUSED", "NAME", "CAUSE"], status.refused.iter().map(refused)),
        TextTable::new(&["THE LEASES CANNOT BE READ"], status.leases_error.iter().map(|error| [error.clone()])),
        TextTable::new(&["LEASE", "POD", "LINK"], status.leases.iter().map(lease)),
    ];
    let tables = tables.into_iter().chain(of_features).filter(|table| !table.0.is_empty());
    let heading =
        format!("nodeweir {} on Node {}\n{}", status.version, status.node, stale_notice(status.stale.as_ref()));
    tables.fold(heading, |text, table| text + "\n" + &aligned(0, table.0))
}
