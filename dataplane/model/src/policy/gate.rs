//! The places at which a pod's connections are judged.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Direction {
    Ingress,
    Egress,
}

impl Direction {
    pub const ALL: [Self; 2] = [Self::Ingress, Self::Egress];

    pub fn name(self) -> &'static str {
        match self {
            Self::Ingress => "ingress",
            Self::Egress => "egress",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Path {
    Ingress,
    Egress,
    /// Egress to the pod's own node, which only cluster policies judge.
    ToNode,
}

impl Path {
    pub const ALL: [Self; 3] = [Self::Ingress, Self::Egress, Self::ToNode];

    pub fn direction(self) -> Direction {
        if self == Self::Ingress { Direction::Ingress } else { Direction::Egress }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Mode {
    #[default]
    Enforce,
    Audit,
}

impl Mode {
    pub const ALL: [Self; 2] = [Self::Enforce, Self::Audit];

    pub fn name(self) -> &'static str {
        match self {
            Self::Enforce => "enforce",
            Self::Audit => "audit",
        }
    }
}

/// An enforcing gate knows only the enforced policies, so no audited one can weaken them. What it lets through then
/// meets the auditing gate, which judges as if every policy were enforced, and counts instead of dropping.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Gate {
    pub path: Path,
    pub mode: Mode,
}

impl Gate {
    pub fn all() -> impl Iterator<Item = Self> {
        Mode::ALL.into_iter().flat_map(|mode| Path::ALL.map(|path| Self { path, mode }))
    }
}

impl From<Direction> for Gate {
    /// The gate that enforces on forwarded packets.
    fn from(direction: Direction) -> Self {
        Self { path: if direction == Direction::Ingress { Path::Ingress } else { Path::Egress }, mode: Mode::Enforce }
    }
}
