//! Watches the Secrets that this node's BGPPeers name, each by itself, so that the agent needs no right to others.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use nodeweir_model::bgp::Password;

use crate::runtime::health::SourceState;
use crate::runtime::threads::lock;
use crate::sources::api::{Query, Update, objects};
use crate::sources::{OpenWatch, Watcher};

const KEY: &str = "password";

pub struct Passwords {
    namespace: String,
    watcher: Watcher,
    on_change: Arc<dyn Fn() + Send + Sync>,
    secrets: BTreeMap<String, (Arc<Mutex<Secret>>, OpenWatch)>,
}

#[derive(Default)]
struct Secret {
    content: Option<Result<Password, String>>,
    /// Why there is no content, once that is known.
    absence: Option<String>,
}

impl Passwords {
    pub fn new(namespace: String, watcher: Watcher, on_change: impl Fn() + Send + Sync + 'static) -> Self {
        Self { namespace, watcher, on_change: Arc::new(on_change), secrets: BTreeMap::new() }
    }

    pub fn watch_only(&mut self, names: &BTreeSet<&str>) {
        self.secrets.retain(|name, _| names.contains(name.as_str()));
        for &name in names {
            if !self.secrets.contains_key(name) {
                self.secrets.insert(name.into(), self.open(name));
            }
        }
    }

    pub fn get(&self, name: &str) -> Result<Password, String> {
        let secret = self.secrets.get(name).map(|(secret, _)| lock(secret));
        let known = secret.and_then(|secret| secret.content.clone().or(secret.absence.clone().map(Err)));
        let password = known.unwrap_or_else(|| Err("it has not been read yet".into()));
        password.map_err(|cause| format!("cannot use Secret {}/{}: {cause}", self.namespace, name.escape_debug()))
    }

    fn open(&self, name: &str) -> (Arc<Mutex<Secret>>, OpenWatch) {
        let secret = Arc::<Mutex<Secret>>::default();
        let query = Query::new("bgp-passwords", |secret, _| Some(password(secret)));
        let filled = secret.clone();
        let on_content = self.on_change.clone();
        let subscriber = move |update| {
            if let Update::Set(_, content) = update {
                lock(&filled).content = content;
                on_content();
            }
        };
        let explained = secret.clone();
        let on_state = self.on_change.clone();
        let reporter = move |state, cause| {
            lock(&explained).absence = match state {
                SourceState::Current => Some("it does not exist".into()),
                SourceState::Refused => Some("the agent may not read it; name it in the chart's bgp.secrets".into()),
                _ => cause,
            };
            on_state();
        };
        (secret, self.watcher.open(query.named(name).namespace(Some(&self.namespace)), subscriber, reporter))
    }
}

fn password(secret: objects::Secret) -> Result<Password, String> {
    let value = secret.data.and_then(|mut data| data.remove(KEY));
    Password::new(&value.ok_or(format!("it lacks the key {KEY}"))?.0)
}
