//! `nodeweir flows`: what the node has dropped, refused and allowed.

use std::io::{self, BufRead};
use std::sync::Arc;

use anyhow::{Error, Result, bail};
use serde::{Deserialize, Serialize};

use super::client::{ClientFlags, Inquiry};
use crate::flows::{Filter, Follower, Journal, Line};
use crate::options::parse_name;
use crate::sources::{AddressResolver, Existence};

#[derive(Debug, clap::Args)]
#[command(after_help = "Drops and refusals are always recorded. Allowed flows are recorded while someone follows them.

Examples:
  nodeweir flows --verdict dropped,refused
  nodeweir flows --pod-namespace shop --since 10m
  nodeweir flows --follow --pod default/web --output json")]
pub struct Arguments {
    /// Go on printing flows as they come
    #[arg(short, long)]
    follow: bool,
    #[command(flatten)]
    filter: Filter,
    /// Only to point those who write kubectl's flag to ours
    #[arg(short, long, hide = true)]
    namespace: Option<String>,
    /// End when standard input does. Without a terminal, that is the only sign that `kubectl exec` has gone.
    #[arg(long, hide = true)]
    until_input_ends: bool,
    #[command(flatten)]
    client: ClientFlags,
}

/// If the request was to follow, each later line of the connection is a [`Line`].
#[derive(Debug, Deserialize, Serialize)]
pub struct Recent {
    lines: Vec<Line>,
    /// Why flows may be missing.
    warnings: Vec<String>,
}

pub fn run(Arguments { follow, filter, namespace, until_input_ends, client }: Arguments) -> Result<()> {
    if let Some(namespace) = namespace {
        bail!("for the flows of a namespace's pods, use --pod-namespace {namespace}");
    }
    if until_input_ends {
        std::thread::spawn(|| {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            std::process::exit(0);
        });
    }
    let needs_following = !follow && filter.takes_only_allowed();
    let (Recent { lines, warnings }, later) =
        nodeweir_cni::agent::ask_streaming(&client.state_dir, &Inquiry::Flows { filter, follow })?;
    for warning in warnings {
        eprintln!("WARNING: {warning}");
    }
    if needs_following && lines.is_empty() {
        eprintln!(
            "Allowed flows are recorded only with --follow, or while the agent has --flow-log (the chart's flowLog)."
        );
    }
    let later = later.lines().map(|line| anyhow::Ok(serde_json::from_str(&line?)?));
    for line in lines.into_iter().map(Ok).chain(later) {
        if !client.output.print_line(&line?)? {
            return Ok(());
        }
    }
    if follow {
        bail!("the agent has exited");
    }
    Ok(())
}

pub async fn answer(
    journal: &Arc<Journal>,
    resolver: &AddressResolver,
    filter: Filter,
    follow: bool,
) -> Result<(Recent, Option<Follower>)> {
    let mut warnings = Vec::from_iter(journal.status().problem);
    warnings.extend(journal.late_start(&filter).map(|time| format!("the agent's records begin at {time:.0}")));
    let pod = filter.pod.as_deref().map(parse_name).transpose().map_err(Error::msg)?;
    let (lines, follower) = match follow {
        true => journal.follow(filter).map(|(lines, follower)| (lines, Some(follower)))?,
        false => (journal.recent(&filter), None),
    };
    // Silence would read as "no drops". The kubectl plugin knows these words, since it says the same for all nodes.
    if let Some(pod) = pod.filter(|_| !lines.iter().any(|line| matches!(line, Line::Flow(_)))) {
        let unknown = format!("this agent knows no pod {pod}");
        match resolver.existence_of(&pod).await {
            Existence::Present => {}
            Existence::Absent if !follow => bail!("{unknown}: there is none, or it has no address of its own"),
            Existence::Absent | Existence::Unknown => warnings.push(unknown),
        }
    }
    Ok((Recent { lines, warnings }, follower))
}
