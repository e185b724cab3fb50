use ipnet::IpNet;

use crate::{agent, store};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Version(String),
    #[error("{name} {problem}")]
    Environment { name: &'static str, problem: String },
    #[error("cannot read the configuration: {0}")]
    Input(std::io::Error),
    #[error("cannot decode the configuration: {0}")]
    Decode(String),
    #[error("invalid configuration: {0}")]
    Config(String),
    #[error("container {0} has no lease on this node")]
    UnknownContainer(String),
    #[error("range {0} is full: every address belongs to a live pod")]
    Full(IpNet),
    #[error("{0}")]
    Exists(String),
    #[error("{0}")]
    Mismatch(String),
    #[error("link {0} did not become usable in time")]
    NotUsable(String),
    #[error("cannot serve ADD: {0}")]
    Unavailable(Box<Error>),
    #[error("the pod needs rules from the agent: {0}")]
    Agent(#[from] agent::Error),
    #[error("the pod waits for its claimed NICs: {0}")]
    Nics(agent::Error),
    #[error("this node encrypts, and the agent has not written its routes yet")]
    EncryptionNotReady,
    #[error("the agent has not set up this node for the pod's range yet; see `nodeweir status`")]
    SourceCheckNotReady,
    #[error("range {0} has no address to give yet: the API server still shows each free one for another pod")]
    StillShown(IpNet),
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error(transparent)]
    Link(#[from] nodeweir_link::Error),
}

impl Error {
    /// Codes below 100 are the specification's.
    pub fn code(&self) -> u32 {
        match self {
            Self::Version(_) => 1,
            Self::UnknownContainer(_) => 3,
            Self::Environment { .. } => 4,
            Self::Input(_) | Self::Store(_) => 5,
            Self::Decode(_) => 6,
            Self::Config(_) => 7,
            Self::Agent(_) | Self::Nics(_) | Self::NotUsable(_) | Self::EncryptionNotReady => 11,
            Self::SourceCheckNotReady | Self::StillShown(_) => 11,
            Self::Unavailable(_) => 50,
            Self::Full(_) => 100,
            Self::Exists(_) => 101,
            Self::Mismatch(_) => 102,
            Self::Link(_) => 103,
        }
    }
}
