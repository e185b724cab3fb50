//! Reports the objects whose rules are refused: in the log, a metric, an Event and `status`.

use nodeweir_model::{Refusal, excerpt};
use prometheus_client::metrics::counter::Counter;
use tracing::error;

use super::events::Events;
use crate::runtime::Runtime;
use crate::runtime::health::Health;

pub struct RefusedKind {
    pub api_version: &'static str,
    pub name: &'static str,
    /// What is refused, unless that is the object's rules.
    pub part: Option<&'static str>,
    /// The Event's action.
    pub action: &'static str,
    /// What becomes of such an object.
    pub effect: &'static str,
    /// The name and the help text of the counter.
    pub metric: (&'static str, &'static str),
}

pub struct Refusals {
    kind: RefusedKind,
    counter: Counter,
    pub events: Events,
    health: Health,
}

impl Refusals {
    pub fn new(kind: RefusedKind, runtime: &Runtime, events: Events) -> Self {
        let (name, help) = kind.metric;
        Self { kind, counter: runtime.metrics.add(name, help), events, health: runtime.health.clone() }
    }

    pub fn report(&self, new: &[Refusal], all: impl ExactSizeIterator<Item = Refusal>) {
        let RefusedKind { api_version, name: kind, part, action, effect, .. } = self.kind;
        let reason = format!("{}Refused", part.unwrap_or("Rules"));
        for Refusal { object, cause } in new {
            let note = format!("{}; the {kind} {effect}", excerpt(cause));
            error!(kind, name = %object, "{note}");
            self.counter.inc();
            self.events.warning((api_version, kind, object), &reason, action, note);
        }
        self.health.set_refused(part.unwrap_or(kind), all.map(|it| Refusal { cause: excerpt(&it.cause), ..it }));
    }
}
