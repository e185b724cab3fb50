//! Domain names, and the patterns in a policy's `domainNames`.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

const MAX_LABEL: usize = 63;
const MAX_NAME: usize = 253;

/// Two labels or more, of lower-case letters, digits, `-` and `_`, with no final dot.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DomainName(Arc<str>);

impl DomainName {
    /// On the wire a label may hold any byte, even a dot. No policy can mean such a name, so it yields `None`.
    pub fn from_labels<'a>(labels: impl IntoIterator<Item = &'a [u8]>) -> Option<Self> {
        let is_plain = |label: &&[u8]| {
            (1..=MAX_LABEL).contains(&label.len())
                && label.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(byte))
        };
        let labels: Vec<_> = labels.into_iter().collect();
        let text = String::from_utf8(labels.join(&b'.').to_ascii_lowercase()).ok()?;
        (labels.len() >= 2 && labels.iter().all(is_plain) && text.len() <= MAX_NAME).then(|| Self(text.into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for DomainName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let labels = text.strip_suffix('.').unwrap_or(text).split('.').map(str::as_bytes);
        Self::from_labels(labels).ok_or_else(|| format!("{text:?} is not a domain name"))
    }
}

impl fmt::Display for DomainName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A name, or all the names under one. The second kind is held as the ending that they share, such as `.a.io`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DomainPattern(Box<str>);

impl FromStr for DomainPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (dot, name) = text.strip_prefix("*.").map_or(("", text), |parent| (".", parent));
        Ok(Self(format!("{dot}{}", name.parse::<DomainName>()?).into()))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DomainPatterns(BTreeSet<Box<str>>);

impl DomainPatterns {
    pub fn matches(&self, DomainName(name): &DomainName) -> bool {
        self.0.contains(&**name) || name.match_indices('.').any(|(dot, _)| self.0.contains(&name[dot..]))
    }

    /// Some name that matches.
    pub(super) fn example(&self) -> Option<DomainName> {
        let name = |pattern: &str| if pattern.starts_with('.') { format!("unknown{pattern}") } else { pattern.into() };
        self.0.iter().find_map(|pattern| name(pattern).parse().ok())
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }
}

impl FromIterator<DomainPattern> for DomainPatterns {
    fn from_iter<I: IntoIterator<Item = DomainPattern>>(patterns: I) -> Self {
        Self(patterns.into_iter().map(|pattern| pattern.0).collect())
    }
}
