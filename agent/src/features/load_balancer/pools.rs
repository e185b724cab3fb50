//! The cluster's pools, and what `status` and `doctor` say of them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::Result;
use nodeweir_model::Family;
use nodeweir_model::load_balancer::{Condition, Pool};
use nodeweir_model::services::Name;
use serde::Serialize;

use crate::declaration::Row;
use crate::declaration::examination::{Assessment, ok, warning};
use crate::runtime::threads::lock;

pub const START_CONTROLLER: &str = "set the chart's controller.enabled, or apply deploy/controller.yaml";

#[derive(Clone, Default)]
pub struct KnownPools(Arc<Mutex<BTreeMap<Name, Pool>>>);

#[derive(Serialize)]
pub struct PoolRow {
    name: String,
    /// `None` until a controller has judged the pool.
    ready: Option<bool>,
    used: i64,
    free: i64,
}

impl KnownPools {
    pub fn lock(&self) -> MutexGuard<'_, BTreeMap<Name, Pool>> {
        lock(&self.0)
    }

    pub fn set(&self, name: Name, pool: Option<Pool>) {
        match pool {
            Some(pool) => self.lock().insert(name, pool),
            None => self.lock().remove(&name),
        };
    }

    pub fn rows(&self) -> Vec<PoolRow> {
        let row = |(name, pool): (&Name, &Pool)| PoolRow {
            name: name.to_string(),
            ready: pool.condition.as_ref().map(|condition| condition.is_met),
            used: pool.usage[Family::V4].used.saturating_add(pool.usage[Family::V6].used),
            free: pool.usage[Family::V4].free.saturating_add(pool.usage[Family::V6].free),
        };
        self.lock().iter().map(row).collect()
    }

    pub fn assess(&self) -> Result<Assessment> {
        let pools = self.lock();
        for (name, pool) in pools.iter() {
            match &pool.condition {
                None => return warning(format!("no controller has looked at AddressPool {name}"), START_CONTROLLER),
                Some(Condition { is_met: false, message }) => {
                    let detail = format!("AddressPool {name} gives out no addresses: {message}");
                    return warning(detail, "correct it with `kubectl edit addresspool`");
                }
                Some(_) => {}
            }
        }
        ok(if pools.is_empty() { "the cluster has none" } else { "all are ready" })
    }
}

impl Row for PoolRow {
    const HEADINGS: &[&str] = &["ADDRESS POOL", "READY", "USED", "FREE"];

    fn cells(&self) -> Vec<String> {
        let ready = self.ready.map_or("unknown", |ready| if ready { "yes" } else { "no" });
        vec![self.name.clone(), ready.into(), self.used.to_string(), self.free.to_string()]
    }
}
