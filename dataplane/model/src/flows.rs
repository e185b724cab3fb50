//! Decides which conntrack entries must be deleted.
//!
//! A client that keeps sending from one port keeps its entry alive, and so stays with the endpoint that its first packet
//! got. That holds for UDP flows, for SCTP's new associations, and for the retries of a TCP handshake.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ahash::HashMap;

use crate::{Family, Frontend, Protocol};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow {
    pub addressed_to: SocketAddr,
    /// Equal to `addressed_to` if the flow was not translated.
    pub delivered_to: SocketAddr,
    /// It is an SCTP association whose handshake is complete.
    pub is_associated: bool,
}

/// Where the flows of a frontend may go.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Allowed {
    /// Sorted.
    Endpoints(Arc<[SocketAddr]>),
    /// For SCTP, whose established associations cannot move to another endpoint. Both lists are sorted.
    Associations { new: Arc<[SocketAddr]>, established: Arc<[SocketAddr]> },
    /// The frontend is gone. Only untranslated flows stay, since they go to whatever now listens at its address.
    Untranslated,
}

impl Allowed {
    /// `None` if the frontend is gone.
    fn endpoints(&self, is_associated: bool) -> Option<&[SocketAddr]> {
        match self {
            Self::Endpoints(endpoints) => Some(endpoints),
            Self::Associations { new, established } => Some(if is_associated { established } else { new }),
            Self::Untranslated => None,
        }
    }
}

/// Frontends whose flows need a check. Later entries replace earlier ones, so bursts coalesce.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Review {
    pub frontends: HashMap<Frontend, Allowed>,
    /// The addresses on which node ports answer.
    pub node_addresses: Vec<IpAddr>,
}

impl Review {
    pub fn is_stale(&self, protocol: Protocol, Flow { addressed_to, delivered_to, is_associated }: Flow) -> bool {
        let frontend = Frontend::Address { ip: addressed_to.ip(), protocol, port: addressed_to.port() };
        let on_node = self.node_addresses.contains(&addressed_to.ip()).then(|| frontend.on_node());
        let at_address = self.frontends.get(&frontend);
        let on_node = on_node.and_then(|frontend| self.frontends.get(&frontend));
        match at_address.into_iter().chain(on_node).find_map(|allowed| allowed.endpoints(is_associated)) {
            Some(endpoints) => endpoints.binary_search(&delivered_to).is_err(),
            None => at_address.or(on_node).is_some() && delivered_to != addressed_to,
        }
    }

    /// Whether a flow that may stay now must go once its association closes.
    pub fn is_spared(&self, protocol: Protocol, flow: Flow) -> bool {
        flow.is_associated
            && !self.is_stale(protocol, flow)
            && self.is_stale(protocol, Flow { is_associated: false, ..flow })
    }

    /// The distinct ports under review of a family and a protocol.
    pub fn ports(&self, family: Family, protocol: Protocol) -> Vec<u16> {
        let frontends = self.frontends.keys().filter(|it| (it.family(), it.protocol()) == (family, protocol));
        let mut ports: Vec<_> = frontends.map(|it| it.port()).collect();
        ports.sort_unstable();
        ports.dedup();
        ports
    }
}
