//! A feature's part of `status`: a list, as JSON and as a table.

use anyhow::Result;
use serde::{Deserialize, Serialize};

pub trait Row: Serialize {
    const HEADINGS: &[&str];

    fn cells(&self) -> Vec<String>;
}

#[derive(Default)]
pub struct Section {
    pub json: Vec<serde_json::Value>,
    pub table: TextTable,
}

/// The first row has the headings.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct TextTable(pub Vec<Vec<String>>);

impl Section {
    pub fn of<R: Row>(rows: &[R]) -> Result<Self> {
        let json = rows.iter().map(serde_json::to_value).collect::<Result<_, _>>()?;
        Ok(Self { json, table: TextTable::new(R::HEADINGS, rows.iter().map(R::cells)) })
    }
}

impl TextTable {
    /// With no rows it has no headings either.
    pub fn new(headings: &[&str], rows: impl Iterator<Item = impl Into<Vec<String>>>) -> Self {
        let mut rows = rows.map(Into::into).peekable();
        let headings = rows.peek().map(|_| headings.iter().map(ToString::to_string).collect());
        Self(headings.into_iter().chain(rows).collect())
    }
}
