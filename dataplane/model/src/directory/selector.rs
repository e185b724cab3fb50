//! Labels, and Kubernetes' label selectors.

use std::sync::Arc;

/// In one allocation, since there is a set for every pod in the cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Labels(Arc<str>);

impl Labels {
    /// The API server allows neither `=` nor `,` in a label.
    pub fn new<'a>(labels: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        Self(labels.into_iter().flat_map(|(key, value)| [key, "=", value, ","]).collect::<String>().into())
    }

    pub fn pairs(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.split(',').filter_map(|pair| pair.split_once('='))
    }

    pub(super) fn get(&self, key: &str) -> Option<&str> {
        self.pairs().find_map(|(found, value)| (found == key).then_some(value))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Requirement {
    pub key: Box<str>,
    /// Empty for any value.
    pub values: Vec<Box<str>>,
    /// False for `NotIn` and `DoesNotExist`.
    pub wanted: bool,
}

/// With no requirements it selects everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Selector(pub Vec<Requirement>);

impl Selector {
    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|Requirement { key, values, wanted }| {
            labels.get(key).is_some_and(|value| values.is_empty() || values.iter().any(|it| **it == *value)) == *wanted
        })
    }

    /// The number of keys and values, which determines the cost of matching.
    pub(crate) fn terms(&self) -> usize {
        self.0.iter().map(|requirement| 1 + requirement.values.len()).sum()
    }
}
