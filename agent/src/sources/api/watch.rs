//! Follows one query for ever, and reports whether its data is current.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use nodeweir_model::services::Name;
use nodeweir_objects::Object;
use tokio::time::{sleep, timeout};
use tracing::{debug, info, warn};

use super::client::Api;
use super::convert::Problems;
use super::cursor::{Cursor, End, Event};
use super::definition::{Absence, absence};
use super::definition_watch::{DefinitionWatch, Waited};
use super::kind::ResourceKind;
use super::known_names::KnownNames;
use super::query::{Need, Query};
use super::request::describe;
use crate::runtime::health::SourceState;
use crate::runtime::{Backoff, Inputs};

/// A watch that fails sooner than this goes on with its last delay, and not with the first.
const STEADY: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub enum Update<T> {
    /// `None` if the object is gone, or does not concern us.
    Set(Name, Option<T>),
    /// Sent only once the first list is complete.
    State(Inputs),
}

/// Gets the state of a watch, and the cause unless that is current.
pub type Reporter = Box<dyn Fn(SourceState, Option<String>) + Send + Sync>;

pub struct Watch<K, T> {
    query: Query<K, T>,
    subscriber: Box<dyn Fn(Update<T>) + Send + Sync>,
    reporter: Reporter,
    api: Api,
    has_listed: bool,
    backoff: Backoff,
    /// When the watch that is open began to work.
    opened: Option<Instant>,
}

impl<K: Object, T: Clone + Send + 'static> Watch<K, T> {
    pub fn new(
        query: Query<K, T>,
        api: Api,
        subscriber: impl Fn(Update<T>) + Send + Sync + 'static,
        reporter: Reporter,
    ) -> Self {
        let subscriber = Box::new(subscriber);
        Self { query, subscriber, reporter, api, has_listed: false, backoff: Backoff::of_api_server(), opened: None }
    }

    pub async fn run(mut self) {
        if let Some(mut need) = self.query.need.clone()
            && need.wait_for(|need| *need == Need::Begun).await.is_err()
        {
            return;
        }
        let kind = ResourceKind::of::<K>();
        let mut cursor = self.cursor();
        let mut names = KnownNames::default();
        let mut definition = DefinitionWatch::new(&kind, self.api.clone());
        let mut reconnections = self.api.reconnections.subscribe();
        let mut was_broken = false;
        let mut last_code = None;
        self.report(SourceState::Listing, None);
        loop {
            let started = Instant::now();
            reconnections.mark_unchanged();
            let outcome = cursor.advance(|event| self.note(event, &mut names, &mut was_broken)).await;
            if self.opened.take().is_some_and(|time| time.elapsed() >= STEADY) {
                self.backoff.restart();
            }
            was_broken |= !matches!(outcome, Ok(End::Expired));
            let error = match outcome {
                Err(error) => error,
                Ok(End::Expired | End::Restarted) => continue,
                Ok(End::HungUp) if started.elapsed() > Duration::from_secs(1) => continue,
                Ok(End::HungUp) => kube::Error::ReadEvents(std::io::ErrorKind::UnexpectedEof.into()),
            };
            let code = if let kube::Error::Api(status) = &error { Some(status.code) } else { None };
            if !(self.query.is_optional && kind.is_absent(&self.api, code).await) {
                self.report_error(&error);
                // After an outage, the last delay has spread the cluster's lists already.
                let lists_at_once = code == Some(410) && last_code != code && self.backoff.has_waited();
                last_code = code;
                if !lists_at_once {
                    self.backoff.wait().await;
                }
            } else if self.query.is_custom {
                // If the kind comes back, it needs a new list.
                cursor = self.cursor();
                self.wait_for_custom_kind(&kind, &mut names, &mut definition).await;
            } else {
                // Only another API server, or this one after a restart, can have a built-in kind.
                self.report_absence(&kind);
                let _ = reconnections.changed().await;
                sleep(Backoff::of_api_server().next_delay()).await;
            }
        }
    }

    fn note(&mut self, event: Event<K>, names: &mut KnownNames, was_broken: &mut bool) {
        let list_ends = matches!(event, Event::ListEnds);
        let is_watching = matches!(event, Event::Watching);
        if matches!(event, Event::Delayed) {
            self.report(SourceState::Stale, Some("the API server is slow to accept a watch".into()));
        }
        names.note(event, |name, object| self.deliver(name, object));
        // A later list does not prove recovery, since we may be allowed to list but not to watch.
        if is_watching || list_ends && !std::mem::replace(&mut self.has_listed, true) {
            self.report(SourceState::Current, None);
        }
        if !is_watching {
            return;
        }
        self.opened = Some(Instant::now());
        if std::mem::take(was_broken) {
            self.api.reconnections.send_replace(());
        }
        if self.backoff.end_problem() | self.api.is_unreachable.swap(false, Relaxed) {
            info!(source = self.query.name, "the API server answers again");
        }
    }

    fn report_error(&mut self, error: &kube::Error) {
        let source = self.query.name;
        let server = &self.api.server;
        let advice = match &self.api.proxy {
            Some(proxy) => format!("check the proxy {proxy}, or name the server in NO_PROXY"),
            None => "check its address, or set it with --master (the chart's apiServer.url) or --kubeconfig".into(),
        };
        let (state, cause) = describe(error);
        match error {
            kube::Error::Api(status) if status.code != 410 && self.backoff.is_new(&cause) => {
                warn!(source, %server, "{cause}; will retry");
            }
            // A broken watch is common, and the next attempt shows whether the server is gone.
            kube::Error::Api(_) | kube::Error::ReadEvents(_) => debug!(source, %error, "restarting a watch"),
            _ if self.api.is_unreachable.swap(true, Relaxed) => debug!(source, %error, "restarting a watch"),
            _ => warn!(%server, "{cause}; {advice}; will retry"),
        }
        self.report(state, Some(cause));
    }

    fn report_absence(&mut self, kind: &ResourceKind) {
        let cause = format!("the cluster has no {kind}");
        if self.backoff.is_new(&cause) {
            info!(source = self.query.name, "{cause}; waiting for it");
        }
        self.report(SourceState::Absent, Some(cause));
    }

    /// Ends when the kind is worth another try.
    async fn wait_for_custom_kind(
        &mut self,
        kind: &ResourceKind,
        names: &mut KnownNames,
        definition: &mut DefinitionWatch,
    ) {
        let doubt = self.settle_absence(kind, names).await;
        match &doubt {
            Some(cause) => {
                if self.backoff.is_new(cause) {
                    warn!(source = self.query.name, "{cause}; those that we know stay in force; will retry");
                }
                self.report(SourceState::Stale, Some(cause.clone()));
            }
            None => self.report_absence(kind),
        }
        // While we are in doubt, the kind may come back although its definition stays as it is.
        let longest = if doubt.is_some() { self.backoff.next_delay() } else { Duration::MAX };
        match timeout(longest, definition.wait()).await {
            // All agents hear of a change at once.
            Ok(Waited::Change) => self.backoff.restart(),
            Ok(Waited::Refusal) => {}
            Err(_) => return,
        }
        self.backoff.wait().await;
    }

    /// Drops the objects if they are known to be gone. Otherwise returns why they may not be.
    async fn settle_absence(&mut self, kind: &ResourceKind, names: &mut KnownNames) -> Option<String> {
        let remembered = if self.has_listed { Vec::new() } else { self.query.remembered.clone() };
        let doubt = match absence(kind, &self.api).await {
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

    fn cursor(&self) -> Cursor<K> {
        Cursor::new(self.api.clone(), self.query.selectors.clone(), self.query.wire.clone(), self.query.newest.clone())
    }

    fn report(&self, state: SourceState, cause: Option<String>) {
        (self.reporter)(state, cause);
        if self.has_listed {
            (self.subscriber)(Update::State(state.into()));
        }
    }

    fn deliver(&self, name: Name, object: Option<K>) {
        let mut problems = Problems::default();
        let converted = object.and_then(|object| (self.query.convert)(object, &mut problems));
        if !problems.0.is_empty() {
            let problems = Vec::from_iter(problems.0.iter().take(5).map(|it| nodeweir_model::excerpt(it)));
            warn!(kind = %K::kind(&()), %name, ?problems, "skipping what is malformed");
        }
        (self.subscriber)(Update::Set(name, converted));
    }
}
