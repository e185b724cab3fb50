//! The pods that one watch brings. A scope may hold more pods than a selector matches, but never fewer.

use std::collections::{BTreeMap, BTreeSet};

use super::selector::{Labels, Selector};

/// The API server finds a namespace's watches by an index. But it allows a connection only 100 requests at once.
pub const MOST_NAMESPACES: usize = 48;
/// The server matches every change of a pod against each watch of all namespaces.
const MOST_WIDE_SCOPES: usize = 4;
/// These keep a request's URL short.
const MOST_KEYS: usize = 4;
const MOST_VALUES: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct PodScope {
    /// `None` for all.
    namespace: Option<Box<str>>,
    /// A pod must have each of these keys, with one of its values.
    labels: BTreeMap<Box<str>, BTreeSet<Box<str>>>,
}

impl PodScope {
    pub const ALL: Self = Self { namespace: None, labels: BTreeMap::new() };

    /// Leaves out the requirements that would save little, or that the API server might refuse.
    pub fn new(namespace: Option<&str>, pods: &Selector) -> Self {
        let usable = pods.0.iter().filter(|it| {
            it.wanted
                && (1..=MOST_VALUES).contains(&it.values.len())
                && is_key(&it.key)
                && it.values.iter().all(|value| is_word(value))
        });
        let labels = usable.take(MOST_KEYS).map(|it| (it.key.clone(), it.values.iter().cloned().collect())).collect();
        Self { namespace: namespace.map(Into::into), labels }
    }

    pub fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref()
    }

    /// In the API server's syntax.
    pub fn label_selector(&self) -> String {
        let requirements = self.labels.iter().map(|(key, values)| {
            format!("{key} in ({})", Vec::from_iter(values.iter().map(|value| &**value)).join(","))
        });
        Vec::from_iter(requirements).join(",")
    }

    pub fn has(&self, namespace: &str, labels: &Labels) -> bool {
        self.namespace().is_none_or(|own| own == namespace)
            && self.labels.iter().all(|(key, values)| labels.get(key).is_some_and(|value| values.contains(value)))
    }

    /// Whether it has every pod of `other`.
    pub fn covers(&self, other: &Self) -> bool {
        (self.namespace.is_none() || self.namespace == other.namespace)
            && self.labels.iter().all(|(key, values)| other.labels.get(key).is_some_and(|it| it.is_subset(values)))
    }

    /// A scope that covers both.
    fn join(mut self, other: &Self) -> Self {
        self.namespace = self.namespace.filter(|own| other.namespace() == Some(own));
        self.labels.retain(|key, values| {
            let Some(more) = other.labels.get(key) else { return false };
            values.extend(more.iter().cloned());
            values.len() <= MOST_VALUES
        });
        self
    }

    /// A few scopes that cover all the `needs`: one for each namespace, and some across all of them.
    pub fn merge<'a>(needs: impl IntoIterator<Item = &'a Self>) -> BTreeSet<Self> {
        let (wide, narrow): (Vec<&Self>, Vec<&Self>) = needs.into_iter().partition(|need| need.namespace.is_none());
        let mut wide = merge_wide(wide.into_iter().cloned());
        let uncovered = narrow.into_iter().filter(|need| !wide.iter().any(|scope| scope.covers(need)));
        let narrow = join_by(uncovered.cloned(), |scope| scope.namespace.clone());
        if narrow.len() > MOST_NAMESPACES {
            wide.extend(narrow.into_iter().map(|scope| Self { namespace: None, ..scope }));
            return merge_wide(wide.into_iter()).into_iter().collect();
        }
        wide.into_iter().chain(narrow).collect()
    }
}

fn merge_wide(scopes: impl Iterator<Item = PodScope>) -> Vec<PodScope> {
    let merged = join_by(scopes, |scope| Vec::from_iter(scope.labels.keys().cloned()));
    if merged.len() > MOST_WIDE_SCOPES {
        return join_by(merged.into_iter(), |_| ());
    }
    let is_needed = |scope: &&PodScope| merged.iter().all(|other| other == *scope || !other.covers(scope));
    merged.iter().filter(is_needed).cloned().collect()
}

fn join_by<K: Ord>(scopes: impl Iterator<Item = PodScope>, group: impl Fn(&PodScope) -> K) -> Vec<PodScope> {
    let mut groups = BTreeMap::<K, PodScope>::new();
    for scope in scopes {
        let key = group(&scope);
        let joined = groups.remove(&key).map_or(scope.clone(), |earlier| earlier.join(&scope));
        groups.insert(key, joined);
    }
    groups.into_values().collect()
}

/// Nothing checks the selectors of a custom resource, and one that the server refuses would never be listed.
fn is_key(key: &str) -> bool {
    let is_dns_label = |label: &str| is_word(label) && !label.contains(|it: char| it == '_' || it.is_uppercase());
    match key.split_once('/') {
        Some((prefix, name)) => prefix.len() <= 253 && prefix.split('.').all(is_dns_label) && is_word(name),
        None => is_word(key),
    }
}

fn is_word(text: &str) -> bool {
    let is_alphanumeric = |it: char| it.is_ascii_alphanumeric();
    text.len() <= 63
        && text.starts_with(is_alphanumeric)
        && text.ends_with(is_alphanumeric)
        && text.chars().all(|it| is_alphanumeric(it) || "-_.".contains(it))
}
