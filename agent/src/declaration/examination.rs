//! Collects the findings of `doctor`. A check reads, and changes nothing.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::sources::api::{Object, Query};

#[derive(Default)]
pub struct Examination {
    pub findings: Vec<Finding>,
    /// The API paths that the enabled features need permission to list.
    pub api_paths: Vec<String>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Finding {
    pub check: String,
    #[serde(flatten)]
    pub assessment: Assessment,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Assessment {
    pub result: Grade,
    pub detail: String,
    pub fix: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Grade {
    Ok,
    Warning,
    Fault,
}

pub fn ok(detail: impl Into<String>) -> Result<Assessment> {
    Ok(Assessment { result: Grade::Ok, detail: detail.into(), fix: None })
}

pub fn warning(detail: String, fix: &str) -> Result<Assessment> {
    Ok(Assessment { result: Grade::Warning, detail, fix: Some(fix.into()) })
}

pub fn fault(detail: String, fix: &str) -> Result<Assessment> {
    Ok(Assessment { result: Grade::Fault, detail, fix: Some(fix.into()) })
}

impl Examination {
    /// Runs a check once, even if several features ask for it. An error counts as a fault, and should name the fix.
    pub fn check(&mut self, name: &str, check: impl FnOnce() -> Result<Assessment>) {
        if self.findings.iter().all(|finding| finding.check != name) {
            let failed = |error| Assessment { result: Grade::Fault, detail: format!("{error:#}"), fix: None };
            self.findings.push(Finding { check: name.into(), assessment: check().unwrap_or_else(failed) });
        }
    }

    pub fn must_list<K: Object, T>(&mut self, _: Query<K, T>) {
        let path = K::url_path(&(), None);
        if !self.api_paths.contains(&path) {
            self.api_paths.push(path);
        }
    }
}
