//! `nodeweir explain`: where connections go, and why.

mod answer;
mod subject;
mod text;
mod trace;
mod verdicts;

use anyhow::Result;

pub use self::answer::Explainer;
use self::answer::Explanation;
use self::trace::Relay;
use super::client::{ClientFlags, Inquiry, Query};

#[derive(Debug, clap::Args)]
#[command(after_help = "This node answers for its own part. `kubectl nodeweir explain` asks every node on the way.

Examples:
  nodeweir explain default/web
  nodeweir explain default/web --from default/client
  nodeweir explain pod/default/web-0:8080 --from default/client
  nodeweir explain 10.96.0.10:53 --protocol UDP --from 10.244.1.7 --output json
  nodeweir explain api.example.com:443 --from default/client")]
pub struct Arguments {
    #[command(flatten)]
    query: Query,
    /// Take one step of a trace across nodes, which the kubectl plugin carries on standard input and output
    #[arg(long, hide = true)]
    relay: Option<Relay>,
    #[command(flatten)]
    client: ClientFlags,
}

pub fn run(Arguments { query, relay, client }: Arguments) -> Result<()> {
    answer::parse(&query)?;
    match relay {
        Some(relay) => trace::run(query, relay, &client),
        None => {
            let explanation: Explanation = nodeweir_cni::agent::ask(&client.state_dir, &Inquiry::Explain(query))?;
            client.output.print_without_text(explanation, text::of, Explanation::remove_text)
        }
    }
}
