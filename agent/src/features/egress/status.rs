//! Writes the objects' statuses. A gateway writes at once. Any other node first leaves the rest some time to.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use kube::api::{Patch, PatchParams};
use nodeweir_model::egress::{EgressAddress, Finding, Liveness, Status};
use nodeweir_model::{Family, PerFamily};
use serde_json::json;
use tokio::runtime::Handle;

use super::api;
use super::cluster::Cluster;
use super::stance::OwnNode;
use super::talks::Talks;
use crate::runtime::{Due, Inputs, Pace, Progress, Reconciler, Runtime, Worker};
use crate::sources::api::{Api, call, code, objects};

/// How long a node waits for the gateway, and how much longer for each Node, up to a limit.
const DEFERENCE: Duration = Duration::from_secs(3);
const SPREAD: Duration = Duration::from_millis(20);
const WIDEST_SPREAD: Duration = Duration::from_secs(10);
/// A node reports a gateway's death for only this long. It may be the one that is cut off.
const MOURNING: Duration = Duration::from_secs(15);
/// It bounds the writes while two nodes disagree.
const PAUSE: Duration = Duration::from_millis(500);

#[derive(Clone, PartialEq)]
struct Amendment {
    object: EgressAddress,
    status: Status,
    /// The longest that this node waits before it writes.
    spread: Option<Duration>,
}

/// The keeper's side.
pub struct Findings {
    scribe: Worker<Scribe>,
    /// Since when each address's gateway has been dead.
    deaths: BTreeMap<IpAddr, Instant>,
    told: Vec<Amendment>,
}

impl Findings {
    pub fn start(api: &Api, runtime: &Runtime) -> Result<Self> {
        let (scribe, pending) = runtime.worker("egress-status");
        let objects = kube::Api::all(api.client.clone());
        pending.start(Scribe {
            objects,
            tasks: Handle::current(),
            waiting: BTreeMap::new(),
            rested: Instant::now(),
        })?;
        Ok(Self { scribe, deaths: BTreeMap::new(), told: Vec::new() })
    }

    pub fn forget(&mut self) {
        self.tell(Vec::new());
    }

    pub fn update(&mut self, own: &OwnNode, cluster: &Cluster, talks: &Talks) {
        self.deaths.retain(|address, _| talks.liaisons.contains_key(address));
        let mut amendments = Vec::new();
        for object in cluster.ranking.objects() {
            let mut finding = |family: Family| self.finding(object.usable_address(family)?, own, cluster, talks);
            let findings = PerFamily::from_fn(|family| finding(family).unwrap_or(Finding::Nothing));
            let status = Status::amended(object, &own.name, &findings, |node| cluster.end_of(node).is_some());
            if status != object.status {
                let is_gateway = findings.iter().any(|finding| matches!(finding, Finding::Gateway { .. }));
                let spread = (!is_gateway).then(|| WIDEST_SPREAD.min(SPREAD * cluster.ends.len() as u32));
                amendments.push(Amendment { object: object.clone(), status, spread });
            }
        }
        self.tell(amendments);
    }

    fn finding(&mut self, address: IpAddr, own: &OwnNode, cluster: &Cluster, talks: &Talks) -> Option<Finding> {
        let liaison = talks.liaisons.get(&address)?;
        if let Some((gateway, Liveness::Dead)) = liaison.known_gateway() {
            let is_recent = self.deaths.entry(address).or_insert_with(Instant::now).elapsed() < MOURNING;
            return cluster.name_of(gateway).filter(|_| is_recent).map(|node| Finding::Dead(node.into()));
        }
        self.deaths.remove(&address);
        let conflicts = liaison.conflicts(talks.now());
        talks.holds(address).then(|| Finding::Gateway { is_fixed: own.has(address), conflicts })
    }

    fn tell(&mut self, amendments: Vec<Amendment>) {
        if amendments != self.told {
            self.told.clone_from(&amendments);
            self.scribe.tell(|scribe| scribe.set(amendments));
        }
    }
}

struct Scribe {
    objects: kube::Api<objects::EgressAddress>,
    tasks: Handle,
    /// By the objects' names, each with its time.
    waiting: BTreeMap<String, (Instant, Amendment)>,
    rested: Instant,
}

impl Scribe {
    fn set(&mut self, amendments: Vec<Amendment>) -> Due {
        let timed = |new: Amendment| {
            let earlier = self.waiting.get(&new.object.name).filter(|(_, old)| *old == new).map(|&(time, _)| time);
            let delay = new.spread.map_or(Duration::ZERO, |spread| DEFERENCE + spread.mul_f64(fastrand::f64()));
            (new.object.name.clone(), (earlier.unwrap_or((Instant::now() + delay).max(self.rested)), new))
        };
        self.waiting = amendments.into_iter().map(timed).collect();
        Due::NOW
    }

    /// If the object has changed meanwhile, the watch brings it, and the keeper looks again.
    fn write(&self, Amendment { object, status, .. }: &Amendment) -> Result<()> {
        let metadata = json!({"resourceVersion": object.version.to_string()});
        let patch = Patch::Merge(json!({"metadata": metadata, "status": api::write_status(object, status)}));
        let outcome =
            self.tasks.block_on(call(self.objects.patch_status(&object.name, &PatchParams::default(), &patch)));
        if matches!(code(&outcome), Some(404 | 409)) {
            return Ok(());
        }
        outcome.map(drop).with_context(|| format!("cannot write the status of EgressAddress {}", object.name))
    }
}

impl Reconciler for Scribe {
    const CALLS_API_SERVER: bool = true;

    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        let mut outcomes = Vec::new();
        let due = Vec::from_iter(self.waiting.extract_if(.., |_, (time, _)| *time <= Instant::now()));
        for (name, (_, amendment)) in due {
            let outcome = self.write(&amendment);
            self.rested = Instant::now() + PAUSE;
            if outcome.is_err() {
                self.waiting
                    .insert(name, (Instant::now() + DEFERENCE + WIDEST_SPREAD.mul_f64(fastrand::f64()), amendment));
            }
            outcomes.push(outcome);
        }
        Ok(Progress::of(outcomes))
    }

    fn pace(&self) -> Pace {
        self.waiting.values().map(|&(time, _)| time).min().map_or(Pace::Usual, Pace::NoLaterThan)
    }
}
