//! The leader's loop: plan, write, and plan again when anything has changed.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::{FutureExt, StreamExt, stream};
use nodeweir_model::load_balancer::{Assignment, Cluster, LeaseWrite, Plan, Release, plan};
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

use super::leadership::Leadership;
use super::objects;
use super::view::{self, View};
use super::writes::Writer;
use crate::runtime::Backoff;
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
    let mut reported = BTreeSet::new();
    loop {
        leadership.wait_for_lead().await;
        let mut failures = if view.is_current() { round.run().await } else { Vec::new() };
        failures.retain(Result::is_err);
        let longest = if failures.is_empty() { Duration::MAX } else { backoff.next_delay() };
        if failures.is_empty() {
            backoff.reset();
        }
        // The object has changed or gone, and its watch is about to say so.
        failures.retain(|failure| !matches!(code(failure), Some(404 | 409)));
        let problems =
            BTreeSet::from_iter(failures.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")));
        problems.difference(&reported).take(10).for_each(|problem| warn!("{problem}; will retry"));
        reported = problems;
        let _ = timeout(longest, view.changed.notified()).await;
        sleep(PAUSE).await;
    }
}

impl Round<'_> {
    /// One object's failure does not stop the others.
    async fn run(&self) -> Vec<Result<()>> {
        let mut cluster = self.view.cluster().clone();
        let Plan { pools, assignments, releases } = match self.plan(&mut cluster).await {
            Ok(plan) => plan,
            Err(error) => return vec![Err(error)],
        };
        debug!(assignments = assignments.len(), releases = releases.len(), "planned a round");
        let mut outcomes = Vec::new();
        for (name, report) in pools.iter().filter(|(name, report)| !report.is_status_of(&cluster.pools[name])) {
            outcomes.push(self.writer.report(name, &cluster.pools[name], report).await);
        }
        let assignments = assignments.iter().map(|assignment| self.assign(assignment).left_future());
        let releases = releases.iter().map(|release| self.release(release).right_future());
        outcomes.extend(
            stream::iter(assignments.chain(releases)).buffer_unordered(PARALLEL_WRITES).collect::<Vec<_>>().await,
        );
        outcomes
    }

    /// A watch that lags must not cost a Service its address.
    async fn plan(&self, cluster: &mut Cluster) -> Result<Plan> {
        let first = plan(cluster);
        if !first.assignments.iter().any(|assignment| assignment.takes_away) {
            return Ok(first);
        }
        cluster.pools = self.writer.current_pools().await?.into_iter().collect();
        cluster.namespaces = self.writer.current_namespaces().await?.into_iter().collect();
        Ok(plan(cluster))
    }

    async fn assign(&self, assignment: &Assignment) -> Result<()> {
        ensure!(self.leadership.leads(), "this controller has lost the lead");
        for write in &assignment.leases {
            self.write_lease(write).await?;
        }
        let written = objects::applicant(&self.writer.write_status(assignment).await?);
        let mut cluster = self.view.cluster();
        // The watch may have brought its deletion already.
        if cluster.services.contains_key(&assignment.service) {
            view::set_service(&mut cluster, assignment.service.clone(), written);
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
            view::set_lease(&mut cluster, write.address, written.clone().map(objects::lease));
        }
        ensure!(written.is_some() || write.holders.is_empty(), "the lease of {} has gone", write.address);
        self.view.changed.notify_one();
        Ok(())
    }
}
