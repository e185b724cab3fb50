//! The commands for operators. Each has a report, which prints as aligned text or as JSON.

pub mod cleanup;
pub mod doctor;
pub mod explain;
pub mod status;

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};

/// What the commands ask the agent.
#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase", tag = "request")]
pub enum Question {
    Status,
    Explain { target: String, from: Option<String> },
    Doctor,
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
pub struct Place {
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
        match std::io::stdout().write_all(text.as_bytes()) {
            Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(()),
        }
    }
}

/// Lines whose cells are padded into columns. No cell can move the cursor.
fn aligned<const N: usize>(indent: usize, rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(|cell| cell.replace(char::is_control, " "))).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells: Vec<_> =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:0$}", width.min(u16::MAX.into()))).collect();
        format!("{:indent$}{}\n", "", cells.join("  ").trim_end())
    };
    rows.iter().map(line).collect()
}
