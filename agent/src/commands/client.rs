//! How a command asks the agent, and prints the answer.

use std::fmt::Display;
use std::io::Write;
use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};

use crate::flows::Filter;
use crate::runtime::health::Staleness;

/// What the commands ask the agent.
#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase", tag = "request")]
pub enum Inquiry {
    Status,
    Explain(Query),
    Doctor,
    Flows { filter: Filter, follow: bool },
}

/// The question of `explain`, as the operator writes it.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, Args)]
pub struct Query {
    /// A Service or else a pod as NS/NAME[:PORT], a pod as pod/NS/NAME[:PORT], any ADDRESS:PORT, or a DOMAIN[:PORT]
    pub target: String,
    /// The target pod's addresses, from the kubectl plugin, since an agent may not know other nodes' pods
    #[arg(long, hide = true, value_delimiter = ',')]
    #[serde(default, skip_serializing_if = "Vec::is_empty", rename = "podAddresses")]
    pub pod_addresses: Vec<IpAddr>,
    /// The client, which adds a verdict. Its PORT matters only to the scheduler maglev
    #[arg(long, value_name = "NS/POD|ADDRESS[:PORT]")]
    pub from: Option<String>,
    /// TCP, UDP or SCTP [default: those that the target has]
    #[arg(long)]
    pub protocol: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, Default, Args)]
pub struct Output {
    /// Text is for people, and may change; JSON is for scripts, and only grows
    #[arg(short, long, value_name = "FORMAT", default_value = "text", help_heading = None)]
    output: Format,
}

#[derive(Clone, Debug, Args)]
pub struct ClientFlags {
    /// Where the agent's socket is
    #[arg(long, value_name = "DIR", default_value = nodeweir_cni::DEFAULT_STATE_DIR)]
    pub state_dir: PathBuf,
    #[command(flatten)]
    pub output: Output,
}

impl Output {
    pub fn print<T: Serialize>(self, report: &T, text: impl FnOnce(&T) -> String) -> Result<()> {
        let text =
            if self.output == Format::Json { serde_json::to_string_pretty(report)? + "\n" } else { text(report) };
        print(&text).map(drop)
    }

    /// For a report that carries words for its text. `remove_text` takes those out of its JSON.
    pub fn print_without_text<T: Serialize>(
        self,
        mut report: T,
        text: impl FnOnce(&T) -> String,
        remove_text: impl FnOnce(&mut T),
    ) -> Result<()> {
        if self.output == Format::Json {
            remove_text(&mut report);
        }
        self.print(&report, text)
    }

    /// Returns whether anyone still reads.
    pub fn print_line(self, record: &(impl Serialize + Display)) -> Result<bool> {
        match self.output {
            Format::Json => print(&(serde_json::to_string(record)? + "\n")),
            Format::Text => print(&aligned(0, [[record.to_string()]])),
        }
    }
}

/// Returns whether anyone still reads.
pub fn print(text: &str) -> Result<bool> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        outcome => Ok(outcome.is_ok()),
    }
}

/// Pads the cells into columns. Control characters become spaces, so that no cell can move the cursor.
pub fn aligned(indent: usize, rows: impl IntoIterator<Item = impl IntoIterator<Item = String>>) -> String {
    let printable = |cell: String| cell.replace(char::is_control, " ");
    let rows: Vec<Vec<_>> = rows.into_iter().map(|row| row.into_iter().map(printable).collect()).collect();
    let width = |column| rows.iter().filter_map(|row| Some(row.get::<usize>(column)?.chars().count())).max();
    let widths: Vec<_> = (0..).map_while(width).map(|width| width.min(u16::MAX.into())).collect();
    let line = |row: &Vec<String>| {
        let cells: Vec<_> = row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}")).collect();
        format!("{:indent$}{}\n", "", cells.join("  ").trim_end())
    };
    rows.iter().map(line).collect()
}

/// The line that precedes a report whose data may be out of date.
pub fn stale_notice(stale: Option<&Staleness>) -> String {
    aligned(0, stale.map(|stale| [format!("WARNING: {stale}")]))
}
