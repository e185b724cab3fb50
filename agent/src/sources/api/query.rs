//! Which objects to ask for, how they travel, and what becomes of them.

use nodeweir_model::services::Name;
use nodeweir_objects::Object;
use tokio::sync::watch;

use super::answer::Detail;
use super::client::Api;
use super::convert::{Problems, name};
use super::listing::{ListItem, Listing, is_too_new};
use super::protobuf::Decoder;
use super::request::describe;
use super::selectors::Selectors;
use super::version::NewestVersion;

/// Returns `None` for an object that does not concern us.
type Convert<K, T> = Box<dyn Fn(K, &mut Problems) -> Option<T> + Send + Sync>;

/// How objects travel.
#[derive(Clone)]
pub(super) struct Wire<K> {
    /// With one, they come in protobuf.
    pub decoder: Option<Decoder<K>>,
    /// Each list has a connection of its own, and is not compressed, which costs the server the least CPU time.
    pub is_bulk: bool,
    /// What the watch brings of each object. Lists bring all of it.
    pub detail: Option<watch::Receiver<Detail>>,
}

impl<K> Wire<K> {
    pub const JSON: Self = Self { decoder: None, is_bulk: false, detail: None };
}

/// Whether anything on this node has had a use for a watch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    NotYet,
    Begun,
}

/// Some objects of kind `K`, and how they become a `T`.
pub struct Query<K, T> {
    /// It appears in `status` and in metrics.
    pub name: &'static str,
    pub(super) selectors: Selectors,
    pub(super) convert: Convert<K, T>,
    pub(super) wire: Wire<K>,
    pub(super) newest: NewestVersion,
    /// The watch waits for this.
    pub(super) need: Option<watch::Receiver<Need>>,
    /// A cluster may lack the kind.
    pub is_optional: bool,
    /// The kind is a custom one, whose objects stay in force until we know that they are gone.
    pub(super) is_custom: bool,
    /// What an earlier agent had. It stands in for the first list while the server withholds that.
    pub(super) remembered: Vec<K>,
    /// Workers that follow this query do not sync before its first list is complete.
    pub is_awaited: bool,
}

impl<K: Object, T> Query<K, T> {
    pub fn new(name: &'static str, convert: impl Fn(K, &mut Problems) -> Option<T> + Send + Sync + 'static) -> Self {
        Self {
            name,
            selectors: Selectors::default(),
            convert: Box::new(convert),
            wire: Wire::JSON,
            newest: NewestVersion::default(),
            need: None,
            is_optional: false,
            is_custom: false,
            remembered: Vec::new(),
            is_awaited: true,
        }
    }

    pub fn labels(self, selector: &str) -> Self {
        Self { selectors: Selectors { labels: Some(selector.into()), ..self.selectors }, ..self }
    }

    pub fn fields(self, selector: &str) -> Self {
        Self { selectors: Selectors { fields: Some(selector.into()), ..self.selectors }, ..self }
    }

    pub fn named(self, name: &str) -> Self {
        Self { selectors: Selectors::named(name), ..self }
    }

    /// `None` stands for all.
    pub fn namespace(self, namespace: Option<&str>) -> Self {
        Self { selectors: Selectors { namespace: namespace.map(Into::into), ..self.selectors }, ..self }
    }

    pub(super) fn in_protobuf(self, decoder: Decoder<K>) -> Self {
        Self { wire: Wire { decoder: Some(decoder), ..self.wire }, ..self }
    }

    pub(super) fn in_bulk(self) -> Self {
        Self { wire: Wire { is_bulk: true, ..self.wire }, ..self }
    }

    /// The objects are listed again whenever `detail` changes.
    pub(in crate::sources) fn watched_in(self, detail: watch::Receiver<Detail>) -> Self {
        Self { wire: Wire { detail: Some(detail), ..self.wire }, ..self }
    }

    /// The first list is no older than `newest`, and the watch moves that on.
    pub(in crate::sources) fn not_older_than(self, newest: NewestVersion) -> Self {
        Self { newest, ..self }
    }

    /// Nothing is listed until the need has begun.
    pub fn once_needed(self, need: watch::Receiver<Need>) -> Self {
        Self { need: Some(need), ..self }
    }

    /// Lists the objects once.
    pub(in crate::sources) async fn list(&self, api: &Api) -> anyhow::Result<Vec<(Name, T)>> {
        let mut found = Vec::new();
        let keep = |item| match item {
            ListItem::Beginning => found.clear(),
            ListItem::Object(object) => {
                let name = name(&object);
                found.extend((self.convert)(object, &mut Problems::default()).map(|converted| (name, converted)));
            }
        };
        let oldest = self.newest.get();
        let mut listing = Listing::default();
        let outcome = listing.finish(&api.client, &self.selectors, self.wire.decoder, Some(&oldest), keep).await;
        if matches!(&outcome, Err(kube::Error::Api(status)) if is_too_new(status)) {
            self.newest.forget();
        }
        outcome.map(|_| found).map_err(|error| anyhow::Error::msg(describe(&error).1))
    }

    pub fn optional(self) -> Self {
        Self { is_optional: true, ..self }
    }

    /// For an optional kind from a CustomResourceDefinition. `remembered` is what an earlier run has stored.
    pub fn custom(self, remembered: Vec<K>) -> Self {
        Self { is_custom: true, remembered, ..self.optional() }
    }

    /// Workers sync without waiting for its first list.
    pub fn unawaited(self) -> Self {
        Self { is_awaited: false, ..self }
    }
}
