//! `nodeweir doctor`: looks for what breaks real nodes.

use std::io::ErrorKind;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use nodeweir_cni::agent::Error::Unreachable;
use serde::{Deserialize, Serialize};

use super::brief::{self, Problem};
use super::client::{Inquiry, Output, aligned};
use crate::declaration::examination::{Assessment, Finding, Grade, Ignored, Listed, fault, ok, warning};
use crate::declaration::{Examination, Feature, RunningFeatures, agree_on_facts, checks};
use crate::options::{Flags, Options};
use crate::runtime::health::{FeatureState, FeatureStatus, Health};
use crate::runtime::{Firewall, remedy, threads};
use crate::sources::Facts;
use crate::sources::api::{Absence, Api, absence, code, queries};

const API_FIX: &str = "check that the API server runs, --master (the chart's apiServer.url) or --kubeconfig, and the \
                       RBAC in deploy/nodeweir.yaml";

#[derive(Debug, clap::Args)]
#[command(after_help = "A running agent's settings are used. With none, give the flags that it would have.

Examples:
  kubectl -n kube-system exec daemonset/nodeweir -- nodeweir doctor
  nodeweir doctor --pod-network --dra --kubeconfig /etc/kubernetes/admin.conf")]
pub struct Arguments {
    #[command(flatten)]
    output: Output,
    /// Print only the problems, for the kubectl plugin
    #[arg(long, hide = true)]
    brief: bool,
    /// Fail if no agent answers. The kubectl plugin gives no flags, so the checks would be those of another agent
    #[arg(long, hide = true)]
    running: bool,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Diagnosis {
    node: String,
    checks: Vec<Finding>,
}

pub fn run(Arguments { output, brief, running, flags }: Arguments, features: Arc<[Box<dyn Feature>]>) -> Result<()> {
    let diagnosis: Diagnosis = match nodeweir_cni::agent::ask(&flags.folders.state_dir, &Inquiry::Doctor) {
        // An agent that hangs is a fault.
        Err(Unreachable { cause, .. }) if cause.kind() != ErrorKind::WouldBlock && !running => {
            diagnose_without_agent(flags, features)?
        }
        answer => answer?,
    };
    output.print(&diagnosis, if brief { problems } else { text })?;
    let faults: Vec<_> =
        diagnosis.checks.iter().filter(|it| it.assessment.result == Grade::Fault).map(|it| &*it.check).collect();
    ensure!(faults.is_empty(), "found a fault in: {}", faults.join(", "));
    Ok(())
}

/// An agent, as it runs or as it would.
#[derive(Clone)]
pub struct Setup {
    pub options: Arc<Options>,
    pub features: Arc<[Box<dyn Feature>]>,
    pub facts: Facts,
    pub firewall: Firewall,
    pub running: RunningFeatures,
}

fn diagnose_without_agent(flags: Flags, features: Arc<[Box<dyn Feature>]>) -> Result<Diagnosis> {
    let configuration = flags.configuration()?.configuration;
    let options = Arc::new(Options::new(flags, configuration)?);
    let facts = agree_on_facts(&features, &options)?;
    let firewall = Firewall::default();
    for feature in features.iter().filter(|feature| feature.is_on(&options.flags)) {
        feature.open_firewall(&options, &firewall);
    }
    let node = options.node_name.clone();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let api = runtime.block_on(Api::connect(&options));
    let running = RunningFeatures::with_slots(0);
    let examination = runtime.block_on(examine(Setup { options, features, facts, firewall, running }, api))?;
    Ok(Diagnosis { node, checks: examination.findings })
}

/// Unlike a standalone `doctor`, a running agent can also report whether its API data is stale.
pub async fn answer(setup: Setup, api: Api, health: &Health) -> Result<Diagnosis> {
    let node = setup.options.node_name.clone();
    // A server that is known to hang would only delay the answer.
    let api = health.staleness().map_or(Ok(api), |stale| Err(anyhow!(stale.cause)));
    let mut examination = examine(setup, api).await?;
    examination.check("api-data", || match health.staleness() {
        Some(stale) => fault(stale.without_time(), API_FIX),
        None => ok("no watch of the API server is stale"),
    });
    for (name, status) in health.features() {
        examination.findings.extend(troubled_feature(name, &status, &examination.findings));
    }
    Ok(Diagnosis { node, checks: examination.findings })
}

/// `None` if the feature works, or if a check has reported its problem with a better fix.
fn troubled_feature(name: &str, status: &FeatureStatus, findings: &[Finding]) -> Option<Finding> {
    let is_waiting = status.state == FeatureState::Starting && status.last_error.is_none();
    let problem = status.own_problem().or(is_waiting.then_some("it is still starting"))?;
    let (result, what) =
        if status.failing { (Grade::Fault, "is on, but cannot run") } else { (Grade::Warning, "has a problem") };
    let is_reported = |Finding { check, assessment }: &Finding| {
        assessment.result >= result && (check == name || assessment.detail.contains(problem))
    };
    if findings.iter().any(is_reported) {
        return None;
    }
    let fix = Some(status.remedy.unwrap_or(remedy::UNKNOWN_CAUSE).into());
    let assessment = Assessment { result, detail: format!("{name} {what}: {problem}"), fix };
    Some(Finding { check: format!("feature-{name}"), assessment })
}

async fn examine(setup: Setup, api: Result<Api>) -> Result<Examination> {
    let Setup { options, features, facts, firewall, running } = setup;
    let examine_node = move || {
        let openings = firewall.wanted();
        let mut examination = Examination::default();
        examination.must_list(queries::nodes());
        for feature in features.iter() {
            if feature.is_on(&options.flags) {
                checks::declared(&feature.declaration(), &options, &facts, &openings, &mut examination);
                feature.examine(&options, &facts, &mut examination);
            } else {
                feature.examine_while_off(&facts, &mut examination);
            }
        }
        running.iter().for_each(|feature| feature.examine(&mut examination));
        Ok(examination)
    };
    let mut examination = threads::blocking(examine_node).await?;
    let access = api_access(api.as_ref(), &mut examination).await;
    let is_reachable = access.as_ref().is_ok_and(|it| it.result == Grade::Ok);
    examination.check("api", || access);
    if let Some(api) = api.ok().filter(|_| is_reachable) {
        for ignored in std::mem::take(&mut examination.ignored) {
            let assessment = ignored_objects(&api, &ignored).await;
            examination.check(ignored.check, || assessment);
        }
    }
    Ok(examination)
}

async fn api_access(api: Result<&Api, &anyhow::Error>, examination: &mut Examination) -> Result<Assessment> {
    let api = match api {
        Ok(api) => api,
        Err(error) => return fault(format!("{error:#}"), API_FIX),
    };
    let mut detail = String::from("all that the features read can be listed");
    for Listed { kind, is_optional } in std::mem::take(&mut examination.lists) {
        let outcome = api.has_any(&kind.path).await;
        if is_optional && kind.is_absent(api, code(&outcome)).await {
            if let Absence::Doubtful(cause) = absence(&kind, api).await {
                return fault(cause, "make the CustomResourceDefinition serve that version");
            }
            detail += &format!("; the cluster has no {kind}, so what needs it waits");
            examination.waive_checks_for(&kind);
        } else if let Err(error) = outcome {
            return fault(format!("cannot list {}: {}", kind.path, error.root_cause()), API_FIX);
        }
    }
    ok(detail)
}

async fn ignored_objects(api: &Api, Ignored { kinds, fix, .. }: &Ignored) -> Result<Assessment> {
    let mut found = Vec::new();
    for kind in kinds {
        match api.has_any(&kind.path).await {
            Ok(true) => found.push(kind.to_string()),
            Ok(false) => {}
            failed if kind.is_absent(api, code(&failed)).await => {}
            Err(error) => return warning(format!("cannot list {}: {}", kind.path, error.root_cause()), API_FIX),
        }
    }
    if found.is_empty() {
        return ok("the cluster has none");
    }
    warning(format!("the cluster has objects that nodeweir does not enforce: {}", found.join(", ")), fix)
}

fn text(diagnosis: &Diagnosis) -> String {
    let rows = diagnosis.checks.iter().flat_map(|Finding { check, assessment: Assessment { result, detail, fix } }| {
        [[result.label().into(), check.clone(), detail.clone()]]
            .into_iter()
            .chain(fix.iter().map(|fix| [String::new(), String::new(), format!("Fix: {fix}")]))
    });
    aligned(0, rows)
}

fn problems(diagnosis: &Diagnosis) -> String {
    let notable = diagnosis.checks.iter().filter(|it| it.assessment.result != Grade::Ok);
    brief::text(notable.map(|Finding { check, assessment }| Problem {
        grade: assessment.result,
        subject: check,
        detail: assessment.detail.clone(),
        fix: assessment.fix.as_deref(),
    }))
}
