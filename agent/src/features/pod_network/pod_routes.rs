//! Restores the route to a local pod if another program deletes or changes it. The CNI plugin creates the route.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use nodeweir_link::{Change, Netlink, Route, Target};
use nodeweir_model::Family;
use tracing::warn;

use crate::runtime::{Due, Inputs, Progress, Reconciler, Runtime};
use crate::sources::Sources;
use crate::sources::local_pods::Snapshot;

/// The delay batches events, since every pod's start triggers a sync and each sync lists all routes.
const DUE: Due = Due::Within(Duration::from_millis(250));

struct PodRoutes {
    netlink: Netlink,
    snapshot: Arc<Snapshot>,
}

pub fn start(runtime: &Runtime, sources: &Sources) -> Result<()> {
    let (worker, pending) = runtime.worker("pod-routes");
    sources.follow_local_pods(&worker, |this: &mut PodRoutes, reading| {
        // While the store cannot be read, keep repairing the routes of the pods in the last snapshot.
        this.snapshot = reading.unwrap_or(this.snapshot.clone());
        DUE
    });
    sources.on_link_change(move |change| match change {
        Change::Route(Route { destination, .. }) if destination.prefix_len() < destination.max_prefix_len() => {}
        Change::Address(_) => {}
        _ => worker.tell(|_| DUE),
    });
    pending.start(PodRoutes { netlink: Netlink::open()?, snapshot: Arc::default() })
}

impl Reconciler for PodRoutes {
    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        // Skip links whose ADD is in progress, since ADD fails if its route exists. ADD adds the gateway address after
        // the route, so we skip links without that address, and read addresses before routes.
        let gateways =
            self.netlink.addresses()?.into_iter().filter(|it| it.net.prefix_len() == it.net.max_prefix_len());
        let connected: HashSet<_> = gateways.map(|it| (it.link, Family::of(it.net.addr()))).collect();
        let present: HashSet<_> = self.netlink.routes()?.iter().map(|it| (it.destination, it.target.link())).collect();
        let mut problems = Vec::new();
        for pod in self.snapshot.pods.values() {
            let Some(link) = pod.link_index else { continue };
            for &address in pod.addresses.iter().filter(|&&ip| connected.contains(&(link, Family::of(ip)))) {
                if present.contains(&(address.into(), Some(link)))
                    || !self.netlink.link_at(link)?.is_some_and(|it| it.up)
                {
                    continue;
                }
                match self.netlink.replace_route(Route::new(address, Target::Link(link))) {
                    Ok(()) => warn!(%address, "another program removed the route to a pod; put it back"),
                    Err(error) if error.is_missing() => {}
                    Err(error) => problems.push(error.to_string()),
                }
            }
        }
        Ok(Progress::Done(problems))
    }
}
