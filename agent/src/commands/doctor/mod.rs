//! `nodeweir doctor`: looks for what breaks real nodes.

mod checks;

use anyhow::{Result, ensure};
use nodeweir_cni::agent::{self, Error::Unreachable};
use serde::{Deserialize, Serialize};

use super::{Output, Question, aligned};
use crate::api::Api;
use crate::options::{Flags, Options};
use crate::worker;

#[derive(Debug, clap::Args)]
#[command(after_help = "A running agent's settings are used. With none, give the flags that it would have.

Examples:
  kubectl -n kube-system exec daemonset/nodeweir -- nodeweir doctor
  nodeweir doctor --pod-network --dra --kubeconfig /etc/kubernetes/admin.conf")]
pub struct Arguments {
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Diagnosis {
    checks: Vec<Finding>,
}

#[derive(Debug, Deserialize, Serialize)]
struct Finding {
    check: String,
    result: Grade,
    detail: String,
    fix: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
enum Grade {
    Ok,
    Warning,
    Fault,
}

pub fn run(Arguments { output, flags }: Arguments) -> Result<()> {
    let diagnosis: Diagnosis = match agent::ask(&flags.state_dir, &Question::Doctor) {
        Err(Unreachable { .. }) => {
            let options = Options::new(flags.clone(), flags.configuration()?.configuration)?;
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime
                .block_on(async { examine(options.clone(), Api::connect(&options).await.as_ref()).await })
                .map_err(anyhow::Error::msg)?
        }
        answer => answer?,
    };
    output.print(&diagnosis, text)?;
    let faults: Vec<_> = diagnosis.checks.iter().filter(|it| it.result == Grade::Fault).map(|it| &*it.check).collect();
    ensure!(faults.is_empty(), "found a fault in: {}", faults.join(", "));
    Ok(())
}

pub async fn examine(options: Options, api: Result<&Api, &anyhow::Error>) -> Result<Diagnosis, String> {
    let access = checks::api(&options, api).await;
    let mut checks = worker::blocking(move || Ok(checks::node(&options))).await?;
    checks.push(access);
    Ok(Diagnosis { checks })
}

fn text(diagnosis: &Diagnosis) -> String {
    let rows = diagnosis.checks.iter().flat_map(|Finding { check, result, detail, fix }| {
        let grade = if *result == Grade::Fault { "FAULT".into() } else { format!("{result:?}").to_lowercase() };
        [[grade, check.clone(), detail.clone()]]
            .into_iter()
            .chain(fix.iter().map(|fix| [String::new(), String::new(), format!("Fix: {fix}")]))
    });
    aligned(0, rows)
}
