//! Why an attempt at a session has ended.

use std::fmt;
use std::io::{self, ErrorKind};

use nodeweir_model::bgp::Ending;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The node could not make the attempt. The text says why.
    OnNode(String),
    NoAdvertisement,
    /// The router is not on a link of the node, and our packets may take one hop.
    TooFar,
    Unreachable,
    Refused,
    Silent,
    /// The connection has closed before the session was established.
    TurnedAway,
    Closed,
    Ended(Ending),
}

impl Failure {
    /// For `map_err`. The message reads "cannot {operation}".
    pub fn during<E: fmt::Display>(operation: impl fmt::Display) -> impl FnOnce(E) -> Self {
        move |cause| Self::OnNode(format!("cannot {operation}: {cause}"))
    }

    pub fn of_connect(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::ConnectionRefused => Self::Refused,
            ErrorKind::ConnectionReset => Self::TurnedAway,
            ErrorKind::TimedOut => Self::Silent,
            // IPv6 reports a firewall's rejection as the last of these.
            ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable | ErrorKind::PermissionDenied => {
                Self::Unreachable
            }
            _ => Self::during("connect")(error),
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OnNode(cause) => f.write_str(cause),
            Self::NoAdvertisement => f.write_str("no router advertises itself on the link"),
            Self::TooFar => f.write_str("the router does not answer, and is in no subnet of the node"),
            Self::Unreachable => f.write_str("the router is unreachable, or a firewall rejects the port"),
            Self::Refused => f.write_str("the port is closed"),
            Self::Silent => f.write_str("the router does not answer"),
            Self::TurnedAway => f.write_str("the router takes the connection, and closes it"),
            Self::Closed => f.write_str("the connection has closed"),
            Self::Ended(Ending::ByRouter(cause)) => write!(f, "the router has ended the session for {cause}"),
            Self::Ended(Ending::ByUs(cause)) => write!(f, "the agent has ended the session for {cause}"),
            Self::Ended(Ending::OtherAsn(asn)) => write!(f, "the router's AS number is {asn}"),
            Self::Ended(Ending::RouterStalls) => f.write_str("the router has stopped reading"),
        }
    }
}
