//! The leader's loop: plan, write, and plan again when anything has changed.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::{FutureExt, StreamExt, stream};
use nodeweir_model::load_balancer::{Assignment, Cluster, LeaseWrite, Plan, Release, plan};
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

use super::leadership::Leadership;
use super::objects;
use super::pacing::Pacing;
use super::view::{self, View};
use super::writes::Writer;
use crate::runtime::{Backoff, threads};
use crate::sources::api::{Api, code};

/// It batches a burst of changes, and lets the watches catch up with our writes.
const PAUSE: Duration = Duration::from_millis(50);
const PARALLEL_WRITES: usize = 8;

struct Round<'a> {
    writer: Writer<'a>,
    view: &'a View,
    leadership: &'a Leadership,
}

pub async fn keep_allocating(api: &Api, view: &View, leadership: &Leadership) -> Infallible {
    let round = Round { writer: Writer(api), view, leadership };
    let mut backoff = Backoff::of_api_server();
    let mut pacing = Pacing::default();
    let mut reported = BTreeSet::new();
    loop {
        leadership.wait_for_lead().await;
        let mut longest_wait = Duration::MAX;
        let mut failures = Vec::new();
        if view.is_current() {
            match round.plan().await {
                Ok((cluster, mut plan)) => {
                    longest_wait = hold_back(&mut plan.assignments, &mut pacing);
                    failures = round.carry_out(&cluster, &plan).await;
                }
                Err(error) => failures.push(Err(error)),
            }
        }
        failures.retain(Result::is_err);
        match failures.is_empty() {
            true => _ = backoff.reset(),
            false => longest_wait = longest_wait.min(backoff.next_delay()),
        }
        failures.retain(|failure| !is_overtaken(failure));
        let problems =
            BTreeSet::from_iter(failures.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")));
        problems.difference(&reported).take(10).for_each(|problem| warn!("{problem}; will retry"));
        reported = problems;
        let _ = timeout(longest_wait, view.changed.notified()).await;
        sleep(PAUSE).await;
    }
}

/// The object has changed or gone, and its watch is about to say so.
fn is_overtaken<T>(outcome: &Result<T>) -> bool {
    matches!(code(outcome), Some(404 | 409))
}

/// Drops the assignments that must wait, and returns how long the first of them must.
fn hold_back(assignments: &mut Vec<Assignment>, pacing: &mut Pacing) -> Duration {
    let now = Instant::now();
    let mut shortest = Duration::MAX;
    pacing.forget_calm(now);
    assignments.retain(|it| pacing.admit(&it.service, now).inspect_err(|&wait| shortest = shortest.min(wait)).is_ok());
    shortest
}

impl Round<'_> {
    /// Also returns what the plan rests on. A watch that lags must not cost a Service its address.
    async fn plan(&self) -> Result<(Cluster, Plan)> {
        let plan_for = |cluster: Cluster| {
            threads::blocking(move || {
                let plan = plan(&cluster);
                Ok((cluster, plan))
            })
        };
        let watched = self.view.cluster().clone();
        let (mut cluster, first) = plan_for(watched).await?;
        if !first.assignments.iter().any(|assignment| assignment.takes_away) {
            return Ok((cluster, first));
        }
        cluster.pools = self.writer.current_pools().await?.into_iter().collect();
        cluster.namespaces = self.writer.current_namespaces().await?.into_iter().collect();
        plan_for(cluster).await
    }

    /// One object's failure does not stop the others.
    async fn carry_out(&self, cluster: &Cluster, Plan { pools, assignments, releases }: &Plan) -> Vec<Result<()>> {
        debug!(assignments = assignments.len(), releases = releases.len(), "planned a round");
        let mut outcomes = Vec::new();
        for (name, report) in pools.iter().filter(|(name, report)| !report.is_status_of(&cluster.pools[name])) {
            outcomes.push(self.writer.report(name, &cluster.pools[name], report).await);
        }
        let assignments =
            assignments.iter().map(|it| self.assign(it, &cluster.services[&it.service].uid).left_future());
        let releases = releases.iter().map(|release| self.release(release).right_future());
        let writes = stream::iter(assignments.chain(releases)).buffer_unordered(PARALLEL_WRITES);
        outcomes.extend(writes.collect::<Vec<_>>().await);
        outcomes
    }

    async fn assign(&self, assignment: &Assignment, uid: &str) -> Result<()> {
        ensure!(self.leadership.leads(), "this controller has lost the lead");
        let outcome = self.write_assignment(assignment).await;
        let complaint = match &outcome {
            Ok(()) => assignment.condition.clone().filter(|it| !it.is_met).map(|it| it.message),
            Err(error) => (code(&outcome).is_some() && !is_overtaken(&outcome)).then(|| format!("{error:#}")),
        };
        match complaint {
            Some(message) => outcome.and(self.writer.warn(&assignment.service, uid, &message).await),
            None => outcome,
        }
    }

    async fn write_assignment(&self, assignment: &Assignment) -> Result<()> {
        for write in &assignment.leases {
            self.write_lease(write).await?;
        }
        let written = objects::applicant(&self.writer.write_status(assignment).await?);
        let services = &mut self.view.cluster().services;
        // The watch may have brought a later state already.
        if services.get(&assignment.service).is_some_and(|known| known.version == assignment.version) {
            view::set(services, assignment.service.clone(), written);
        }
        self.view.changed.notify_one();
        Ok(())
    }

    async fn release(&self, release: &Release) -> Result<()> {
        ensure!(self.leadership.leads(), "this controller has lost the lead");
        if self.writer.may_release(release).await? { self.write_lease(&release.write).await } else { Ok(()) }
    }

    async fn write_lease(&self, write: &LeaseWrite) -> Result<()> {
        let written = self.writer.write_lease(write).await;
        let mut cluster = self.view.cluster();
        let written = if code(&written) == Some(404) && write.replaces.is_some() { None } else { written? };
        // The watch may have brought a later state already.
        if cluster.leases.get(&write.address).map(|lease| lease.version) == write.replaces {
            view::set(&mut cluster.leases, write.address, written.clone().map(objects::lease));
        }
        ensure!(written.is_some() || write.holders.is_empty(), "the lease of {} has gone", write.address);
        self.view.changed.notify_one();
        Ok(())
    }
}
