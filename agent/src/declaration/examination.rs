//! Collects the findings of `doctor`. A check reads, and changes nothing.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::sources::api::{Object, Query, ResourceKind};

#[derive(Default)]
pub struct Examination {
    pub findings: Vec<Finding>,
    /// What the enabled features need permission to list.
    pub lists: Vec<Listed>,
    /// Kinds that people may take to be in force, although they are not.
    pub ignored: Vec<Ignored>,
    /// The checks that matter only in a cluster that serves a kind.
    conditions: Vec<(&'static str, ResourceKind)>,
}

#[derive(PartialEq, Eq)]
pub struct Listed {
    pub kind: ResourceKind,
    /// A cluster may lack the kind.
    pub is_optional: bool,
}

/// A check that warns if the cluster has an object of one of the `kinds`.
pub struct Ignored {
    pub check: &'static str,
    pub kinds: Vec<ResourceKind>,
    pub fix: &'static str,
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Grade {
    Ok,
    Warning,
    Fault,
}

impl Grade {
    pub fn label(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Warning => "warning",
            Self::Fault => "FAULT",
        }
    }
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

    /// As [`check`](Self::check), but it finds no fault in a cluster that lacks `K`. Also call `must_list` for `K`.
    pub fn check_if_served<K: Object>(&mut self, name: &'static str, check: impl FnOnce() -> Result<Assessment>) {
        self.conditions.push((name, ResourceKind::of::<K>()));
        self.check(name, check);
    }

    pub fn must_list<K: Object, T>(&mut self, query: Query<K, T>) {
        let listed = Listed { kind: ResourceKind::of::<K>(), is_optional: query.is_optional };
        if !self.lists.contains(&listed) {
            self.lists.push(listed);
        }
    }

    /// Passes the checks that do not matter while the cluster lacks `kind`.
    pub fn waive_checks_for(&mut self, kind: &ResourceKind) {
        let needs_kind = |check: &str| self.conditions.iter().any(|(name, needed)| *name == check && needed == kind);
        for Finding { assessment, .. } in self.findings.iter_mut().filter(|it| needs_kind(&it.check)) {
            let detail = format!("not needed until the cluster has {kind}: {}", assessment.detail);
            *assessment = Assessment { result: Grade::Ok, detail, fix: None };
        }
    }
}
