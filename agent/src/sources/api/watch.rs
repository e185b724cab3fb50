//! Follows one query for ever, and reports whether its data is current.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use nodeweir_model::services::Name;
use nodeweir_objects::Object;
use tracing::{debug, info, warn};

use super::client::Api;
use super::convert::Problems;
use super::cursor::{Cursor, End, Event};
use super::definition::{Absence, absence};
use super::kind::ResourceKind;
use super::known_names::KnownNames;
use super::queries::Query;
use crate::runtime::health::{Health, SourceState};
use crate::runtime::{Backoff, Inputs, Subscribers};

/// How often we look for a kind that the cluster lacks.
const ABSENT_PERIOD: Duration = Duration::from_secs(20);

#[derive(Clone, Debug)]
pub enum Update<T> {
    /// `None` if the object is gone, or does not concern us.
    Set(Name, Option<T>),
    /// Sent only once the first list is complete.
    State(Inputs),
}

pub struct Watch<K, T> {
    query: Query<K, T>,
    pub subscribers: Subscribers<Update<T>>,
    has_listed: bool,
}

impl<K: Object, T: Clone + Send + 'static> Watch<K, T> {
    pub fn new(query: Query<K, T>) -> Self {
        Self { query, subscribers: Subscribers::default(), has_listed: false }
    }

    pub async fn run(mut self, api: Api, health: Health) {
        let source = self.query.name;
        let server = &api.server;
        let kind = ResourceKind::of::<K>();
        let mut cursor = self.cursor(&api);
        let mut names = KnownNames::default();
        let advice = match &api.proxy {
            Some(proxy) => format!("check the proxy {proxy}, or name the server in NO_PROXY"),
            None => "check its address, or set it with --master or --kubeconfig".into(),
        };
        let mut backoff = Backoff::up_to(Duration::from_secs(4));
        self.report(&health, SourceState::Listing, None);
        loop {
            let started = Instant::now();
            let this = &mut self;
            let backoff = &mut backoff;
            let api = &api;
            let health = &health;
            let advance = cursor.advance(|event: Event<K>| {
                let list_ends = matches!(event, Event::ListEnds);
                let is_watching = matches!(event, Event::Watching);
                if matches!(event, Event::Delayed) {
                    this.report(health, SourceState::Stale, Some("the API server is slow to accept a watch".into()));
                }
                names.note(event, |name, object| this.deliver(name, object));
                // A later list does not prove recovery, since we may be allowed to list but not to watch.
                if is_watching || list_ends && !std::mem::replace(&mut this.has_listed, true) {
                    this.report(health, SourceState::Current, None);
                }
                if is_watching && backoff.reset() | api.is_unreachable.swap(false, Relaxed) {
                    info!(source, "the API server answers again");
                }
            });
            let error = match advance.await {
                Err(error) => error,
                Ok(End::Restarted) => continue,
                Ok(End::HungUp) if started.elapsed() > Duration::from_secs(1) => continue,
                Ok(End::HungUp) => kube::Error::ReadEvents(std::io::ErrorKind::UnexpectedEof.into()),
            };
            let code = if let kube::Error::Api(status) = &error { Some(status.code) } else { None };
            if self.query.is_optional && kind.is_absent(api, code).await {
                if self.query.is_custom {
                    // If the kind comes back, it needs a new list.
                    cursor = self.cursor(api);
                    if let Some(cause) = self.settle_absence(&kind, api, &mut names).await {
                        if backoff.is_new(&cause) {
                            warn!(source, "{cause}; those that we know stay in force; will retry");
                        }
                        self.report(health, SourceState::Stale, Some(cause));
                        backoff.wait().await;
                        continue;
                    }
                }
                let cause = format!("the cluster has no {kind}");
                if backoff.is_new(&cause) {
                    info!(source, "{cause}; will look again every {ABSENT_PERIOD:?}");
                }
                self.report(health, SourceState::Absent, Some(cause));
                tokio::time::sleep(ABSENT_PERIOD).await;
                continue;
            }
            let (state, cause) = describe(&error);
            match &error {
                kube::Error::Api(status) if status.code != 410 && backoff.is_new(&cause) => {
                    warn!(source, %server, "{cause}; will retry");
                }
                // A broken watch is common, and the next attempt shows whether the server is gone.
                kube::Error::Api(_) | kube::Error::ReadEvents(_) => debug!(source, %error, "restarting a watch"),
                _ if api.is_unreachable.swap(true, Relaxed) => debug!(source, %error, "restarting a watch"),
                _ => warn!(%server, "{cause}; {advice}; will retry"),
            }
            self.report(health, state, Some(cause));
            backoff.wait().await;
        }
    }

    /// Drops the objects if they are known to be gone. Otherwise returns why they may not be.
    async fn settle_absence(&mut self, kind: &ResourceKind, api: &Api, names: &mut KnownNames) -> Option<String> {
        let remembered = if self.has_listed { Vec::new() } else { self.query.remembered.clone() };
        let doubt = match absence(kind, api).await {
            Absence::Proven => None,
            Absence::Unproven if names.is_empty() && remembered.is_empty() => None,
            Absence::Unproven => Some(format!(
                "the API server does not serve {kind}, and we may not read its CustomResourceDefinition to see why"
            )),
            Absence::Doubtful(cause) => Some(cause),
        };
        match doubt {
            None => self.deliver_list(names, Vec::new()),
            Some(_) if !remembered.is_empty() => self.deliver_list(names, remembered),
            Some(_) => {}
        }
        doubt
    }

    fn deliver_list(&mut self, names: &mut KnownNames, objects: Vec<K>) {
        let events = [Event::ListBegins].into_iter().chain(objects.into_iter().map(Event::InList));
        events.chain([Event::ListEnds]).for_each(|it| names.note(it, |name, object| self.deliver(name, object)));
        self.has_listed = true;
    }

    fn cursor(&self, api: &Api) -> Cursor<K> {
        Cursor::new(api.clone(), self.query.selectors.clone(), self.query.decoder)
    }

    fn report(&self, health: &Health, state: SourceState, cause: Option<String>) {
        health.set_source(self.query.name, state, cause);
        if self.has_listed {
            self.subscribers.notify(Update::State(state.into()));
        }
    }

    fn deliver(&self, name: Name, object: Option<K>) {
        let mut problems = Problems::default();
        let converted = object.and_then(|object| (self.query.convert)(object, &mut problems));
        if !problems.0.is_empty() {
            let problems = &problems.0[..problems.0.len().min(5)];
            warn!(kind = %K::kind(&()), %name, ?problems, "skipping what is malformed");
        }
        self.subscribers.notify(Update::Set(name, converted));
    }
}

pub(super) fn describe(error: &kube::Error) -> (SourceState, String) {
    match error {
        kube::Error::Api(status) if matches!(status.code, 401 | 403) => {
            let advice = "check the credentials and the RBAC in deploy/nodeweir.yaml";
            (SourceState::Refused, format!("the API server refuses us: {}; {advice}", status.message))
        }
        kube::Error::Api(status) => {
            (SourceState::Stale, format!("the API server answers {}: {}", status.code, status.message))
        }
        _ => {
            let innermost = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source()).last();
            (SourceState::Stale, format!("cannot reach the API server: {}", innermost.unwrap_or(error)))
        }
    }
}
