//! Follows one kind of object for ever, keeping only the names.

use std::collections::HashSet;
use std::fmt::Debug;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use kube::Resource;
use kube::api::WatchParams;
use nodeweir_model::services::Name;
use serde::de::DeserializeOwned;
use tracing::{debug, info, warn};

use super::Api;
use super::convert::Problems;
use super::cursor::{Cursor, Event};
use crate::worker::{Backoff, Complaint};

/// The server ends a watch a little sooner.
const PATIENCE: Duration = Duration::from_mins(5);

#[derive(Clone, Debug)]
pub enum Update<T> {
    /// `None` if the object is gone, or is none of our business.
    Set(Name, Option<T>),
    /// Every object has been delivered at least once.
    Listed,
}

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
        tokio::spawn(async move {
            let (mut known, mut unconfirmed) = (HashSet::new(), HashSet::new());
            let (mut backoff, mut complaint) = (Backoff::up_to(Duration::from_secs(3)), Complaint::default());
            loop {
                let (started, mut listing) = (Instant::now(), false);
                let advance = cursor.advance(|event: Event<K>| {
                    match event {
                        Event::ListBegins => {
                            listing = true;
                            unconfirmed.extend(known.drain());
                        }
                        Event::Applied(object) => {
                            let name = name(&object);
                            let mut problems = Problems::default();
                            let converted = convert(object, &mut problems);
                            if !problems.0.is_empty() {
                                let problems = &problems.0[..problems.0.len().min(5)];
                                warn!(%kind, %name, ?problems, "skipping what is malformed");
                            }
                            let name = known.get(&name).cloned().or_else(|| unconfirmed.take(&name)).unwrap_or(name);
                            known.insert(name.clone());
                            deliver(Update::Set(name, converted));
                        }
                        Event::Deleted(object) => {
                            known.remove(&name(&object));
                            deliver(Update::Set(name(&object), None));
                        }
                        Event::ListEnds => {
                            std::mem::take(&mut unconfirmed)
                                .into_iter()
                                .for_each(|name| deliver(Update::Set(name, None)));
                            deliver(Update::Listed);
                            listing = false;
                        }
                        Event::Bookmark => {}
                    }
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

fn name(object: &impl Resource) -> Name {
    let metadata = object.meta();
    Name::new(metadata.namespace.as_deref().unwrap_or_default(), metadata.name.as_deref().unwrap_or_default())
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
