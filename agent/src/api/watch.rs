//! Follows one kind of object for ever.

use std::fmt::Debug;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use kube::Resource;
use kube::api::WatchParams;
use serde::de::DeserializeOwned;
use tracing::{debug, info, warn};

use super::Api;
use super::convert::Problems;
use super::cursor::{Cursor, Event};
use super::roster::{Roster, Update};
use crate::worker::{Backoff, Complaint};

/// The server ends a watch a little sooner.
const PATIENCE: Duration = Duration::from_mins(5);

impl Api {
    pub(super) fn watch<K, T>(
        &self,
        selectors: WatchParams,
        convert: impl Fn(K, &mut Problems) -> Option<T> + Send + Sync + 'static,
        mut deliver: impl FnMut(Update<T>) + Send + 'static,
    ) where
        K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
    {
        let (kind, server, unreachable) = (K::kind(&()), self.server.clone(), self.unreachable.clone());
        let mut cursor = Cursor::new(self.client.clone(), selectors);
        let mut forward = move |update| match update {
            Update::Set(name, object) => {
                let mut problems = Problems::default();
                let converted = object.and_then(|object| convert(object, &mut problems));
                if !problems.0.is_empty() {
                    let problems = &problems.0[..problems.0.len().min(5)];
                    warn!(kind = %K::kind(&()), %name, ?problems, "skipping what is malformed");
                }
                deliver(Update::Set(name, converted));
            }
            Update::Listed => deliver(Update::Listed),
        };
        tokio::spawn(async move {
            let (mut roster, mut complaint) = (Roster::default(), Complaint::default());
            let mut backoff = Backoff::up_to(Duration::from_secs(3));
            loop {
                let started = Instant::now();
                let advance = cursor.advance(|event: Event<K>| {
                    let listing = matches!(event, Event::ListBegins | Event::InList(_));
                    roster.note(event, &mut forward);
                    // A list that always breaks halfway is no reason to retry sooner.
                    if listing {
                        return;
                    }
                    backoff.reset();
                    if complaint.clear() | unreachable.swap(false, Relaxed) {
                        info!(%kind, "the API server answers again");
                    }
                });
                let error = match tokio::time::timeout(PATIENCE, advance).await {
                    Ok(Err(error)) => error,
                    _ if started.elapsed() > Duration::from_secs(1) => continue,
                    _ => kube::Error::ReadEvents(std::io::ErrorKind::UnexpectedEof.into()),
                };
                match explain(&error) {
                    Some(Trouble::Unreachable(cause)) if !unreachable.swap(true, Relaxed) => warn!(
                        server,
                        "cannot reach the API server: {cause}; check its address, or set it with --master or \
                         --kubeconfig; will retry"
                    ),
                    Some(Trouble::Refused(problem)) if complaint.is_new(&problem) => {
                        warn!(%kind, server, "{problem}; will retry")
                    }
                    _ => debug!(%kind, %error, "restarting a watch"),
                }
                // Jitter, so that a cluster's nodes do not return all at once.
                tokio::time::sleep(backoff.fail().mul_f64(0.5 + fastrand::f64())).await;
            }
        });
    }
}

enum Trouble {
    Unreachable(String),
    Refused(String),
}

/// What an operator should hear, if anything.
fn explain(error: &kube::Error) -> Option<Trouble> {
    let kube::Error::Api(status) = error else {
        let cause = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source()).last()?;
        // A watch that breaks is started again, and that shows whether the server is gone.
        return (!matches!(error, kube::Error::ReadEvents(_))).then(|| Trouble::Unreachable(cause.to_string()));
    };
    match status.code {
        // Our position is too old, so we list again. Older clusters lack some kinds.
        404 | 410 => None,
        401 | 403 => Some(format!(
            "the API server refuses us: {}; check the credentials and the RBAC in deploy/nodeweir.yaml",
            status.message
        )),
        code => Some(format!("the API server answers {code}: {}", status.message)),
    }
    .map(Trouble::Refused)
}
