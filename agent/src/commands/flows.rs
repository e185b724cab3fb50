//! `nodeweir flows`: what the node has dropped, refused and allowed.

use std::io::{self, BufRead};
use std::sync::Arc;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::client::{ClientFlags, Inquiry};
use crate::flows::{Filter, Follower, Journal, Line};

#[derive(Debug, clap::Args)]
#[command(after_help = "Drops and refusals are always recorded. Allowed flows are recorded while someone follows them.

Examples:
  nodeweir flows --verdict dropped,refused
  nodeweir flows --follow --pod default/web --output json")]
pub struct Arguments {
    /// Go on printing flows as they come
    #[arg(short, long)]
    follow: bool,
    #[command(flatten)]
    filter: Filter,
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
    problem: Option<String>,
}

pub fn run(Arguments { follow, filter, until_input_ends, client }: Arguments) -> Result<()> {
    if until_input_ends {
        std::thread::spawn(|| {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            std::process::exit(0);
        });
    }
    let needs_following = !follow && filter.takes_only_allowed();
    let (Recent { lines, problem }, later) =
        nodeweir_cni::agent::ask_streaming(&client.state_dir, &Inquiry::Flows { filter, follow })?;
    if let Some(problem) = problem {
        eprintln!("WARNING: {problem}");
    }
    if needs_following && lines.is_empty() {
        eprintln!("Allowed flows are recorded only with --follow, or while the agent has --flow-log.");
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

pub fn answer(journal: &Arc<Journal>, filter: Filter, follow: bool) -> Result<(Recent, Option<Follower>)> {
    let (lines, follower) = match follow {
        true => journal.follow(filter).map(|(lines, follower)| (lines, Some(follower)))?,
        false => (journal.recent(&filter), None),
    };
    Ok((Recent { lines, problem: journal.status().problem }, follower))
}
