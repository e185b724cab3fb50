//! How a new connection gets one of a Service's endpoints.

use std::fmt;
use std::net::SocketAddr;

use super::hashing::{self, HashInput};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Scheduler {
    #[default]
    Random,
    RoundRobin,
    SourceHash,
    Maglev,
}

impl Scheduler {
    pub const ALL: [Self; 4] = [Self::Random, Self::RoundRobin, Self::SourceHash, Self::Maglev];

    pub fn name(self) -> &'static str {
        match self {
            Self::Random => "random",
            Self::RoundRobin => "round-robin",
            Self::SourceHash => "source-hash",
            Self::Maglev => "maglev",
        }
    }

    /// Our counterpart of one of IPVS's schedulers.
    pub fn of_ipvs(name: &str) -> Option<Self> {
        match name {
            "rr" => Some(Self::RoundRobin),
            "sh" => Some(Self::SourceHash),
            "mh" => Some(Self::Maglev),
            _ => None,
        }
    }

    pub fn hashes(self) -> bool {
        matches!(self, Self::SourceHash | Self::Maglev)
    }

    /// The number of slots among which it draws.
    pub fn slots(self, endpoints: usize) -> usize {
        if self.hashes() { hashing::table_size(endpoints) } else { endpoints }
    }

    /// The endpoint that the kernel gives this connection, if the connection alone decides that.
    pub fn endpoint_for(self, connection: HashInput, sorted_endpoints: &[SocketAddr]) -> Option<SocketAddr> {
        let hash = self.hash(connection)?;
        hashing::Table::of(sorted_endpoints).owner_of(hash).map(|owner| sorted_endpoints[owner])
    }

    pub fn hash(self, connection: HashInput) -> Option<u32> {
        match self {
            Self::Random | Self::RoundRobin => None,
            Self::SourceHash => Some(connection.source_hash()),
            Self::Maglev => Some(connection.tuple_hash()),
        }
    }
}

impl fmt::Display for Scheduler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The scheduler that a Service asks for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum AskedScheduler {
    #[default]
    Unstated,
    Known(Scheduler),
    /// The start of its name.
    Unknown(Box<str>),
}

impl From<&str> for AskedScheduler {
    fn from(name: &str) -> Self {
        let known = Scheduler::ALL.into_iter().find(|scheduler| scheduler.name() == name.trim());
        known.map_or_else(|| Self::Unknown(name.chars().take(40).collect()), Self::Known)
    }
}
