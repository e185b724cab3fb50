//! What lets a firewall change its verdicts without an event.

use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Unsteady {
    /// The set of this name has timeouts, or packets write it.
    Set(String),
    /// A rule matches the time.
    Clock,
    /// A rule reads connections' marks or labels, which `conntrack -U` changes.
    ConnectionMark,
}

impl Unsteady {
    /// The matches and targets of iptables that are such a cause, in both of its backends.
    pub(crate) const EXTENSIONS: [(&str, Self); 4] = [
        ("time", Self::Clock),
        ("connmark", Self::ConnectionMark),
        ("connlabel", Self::ConnectionMark),
        ("CONNMARK", Self::ConnectionMark),
    ];

    pub(crate) fn of_extension(name: &str) -> Option<Self> {
        Self::EXTENSIONS.into_iter().find(|(known, _)| *known == name).map(|(_, cause)| cause)
    }
}

/// It follows the name of a table or a firewall.
impl fmt::Display for Unsteady {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Set(name) => write!(f, "has the set {name:?}, which changes without notice"),
            Self::Clock => f.write_str("matches the time"),
            Self::ConnectionMark => f.write_str("reads the marks of connections, which change without notice"),
        }
    }
}
