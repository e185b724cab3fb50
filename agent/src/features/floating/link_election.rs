//! Connects the election of one link and family to its sockets.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use nodeweir_link::floating::Port;
use nodeweir_link::{Error, Netlink};
use nodeweir_model::Mac;
use nodeweir_model::floating::{Action, Election, FloatingLink, Wishes};
use tracing::debug;

use super::wire::Codec;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LinkPlan {
    pub link: FloatingLink,
    pub codec: Codec,
    pub wishes: Wishes,
    /// For each floating address, the node's own in its subnet.
    pub sources: BTreeMap<IpAddr, IpAddr>,
    pub router: Option<IpAddr>,
    /// Without a `router`, the machine that brings this node's connections.
    pub seen_router: Option<Mac>,
}

impl LinkPlan {
    /// Whether the same sockets and the same identity serve both.
    pub fn is_like(&self, other: &Self) -> bool {
        self.link.mac == other.link.mac && self.link.name == other.link.name && self.codec == other.codec
    }

    /// The router's address may be link-local, and then any of the node's will do.
    pub fn source_for(&self, address: IpAddr) -> Option<IpAddr> {
        let in_subnet = || self.link.addresses.iter().find(|net| net.contains(&address)).map(|net| net.addr());
        self.sources.get(&address).copied().or_else(in_subnet).or_else(|| self.sources.values().next().copied())
    }
}

pub struct LinkElection {
    pub plan: LinkPlan,
    pub election: Election,
    /// The router that another node has last named.
    pub heard_router: Option<Mac>,
    reported_router: Option<Mac>,
    unannounced: BTreeSet<IpAddr>,
    port: Port,
}

/// What a tick has done to the kernel's entries.
#[derive(Default)]
pub struct Writes {
    pub started: usize,
    pub stopped: usize,
    pub failure: Option<Error>,
}

impl LinkElection {
    /// `election` is new, and has adopted the kernel's entries.
    pub fn open(plan: LinkPlan, mut election: Election) -> Result<Self, Error> {
        let port = Port::open(&plan.link, plan.codec.family)?;
        election.set_wishes(&plan.wishes, plan.router);
        Ok(Self { plan, election, heard_router: None, reported_router: None, unannounced: BTreeSet::new(), port })
    }

    pub fn follow(&mut self, plan: LinkPlan) {
        self.election.set_wishes(&plan.wishes, plan.router);
        // What we see ourselves is newer.
        self.heard_router = plan.seen_router.or(self.heard_router);
        self.plan = plan;
    }

    /// Says whether the answerers or the router have changed since the last call.
    pub fn take_has_news(&mut self) -> bool {
        let has_new_router = std::mem::replace(&mut self.reported_router, self.heard_router) != self.heard_router;
        self.election.take_has_new_answerers() || has_new_router
    }

    pub fn tick(&mut self, now: Duration, netlink: &mut Netlink, writes: &mut Writes) {
        let read = |from, payload: &[u8]| {
            let (heard, router) = self.plan.codec.decode(from, payload)?;
            self.heard_router = router.or(self.heard_router);
            Some(heard)
        };
        for heard in self.port.receive(read) {
            self.election.hear(now, heard);
        }
        let actions = self.election.tick(now);
        // The frames go first. The node serves an address without its entry, so clients need not wait for those.
        self.send_all(&actions);
        let link = self.plan.link.index;
        for action in actions {
            let outcome = match action {
                Action::StartAnswering(address) => {
                    writes.started += 1;
                    self.start_answering(address, netlink)
                }
                Action::StopAnswering(address) => {
                    writes.stopped += 1;
                    netlink.stop_answering(link, address)
                }
                _ => Ok(()),
            };
            writes.failure = writes.failure.take().or(outcome.err());
        }
    }

    pub fn start_answering(&self, address: IpAddr, netlink: &mut Netlink) -> Result<(), Error> {
        let own = self.plan.sources.get(&address);
        own.map_or(Ok(()), |&own| netlink.start_answering(self.plan.link.index, own, address))
    }

    /// When the link's queue is full, announcements wait for the next tick. All else is repeated anyway.
    fn send_all(&mut self, actions: &[Action]) {
        let late = std::mem::take(&mut self.unannounced).into_iter().filter(|&address| self.election.holds(address));
        let late = Vec::from_iter(late.map(Action::Announce));
        let mut outcome = Ok(());
        for action in actions.iter().chain(&late) {
            outcome = outcome.and_then(|()| self.send(action));
            if let (Err(_), &Action::Announce(address)) = (&outcome, action) {
                self.unannounced.insert(address);
            }
        }
        if let Err(error) = outcome {
            debug!("{error}");
        }
    }

    fn send(&self, action: &Action) -> Result<(), Error> {
        let Self { plan, port, .. } = self;
        match *action {
            Action::Advertise(ref claims) => {
                plan.codec.encode(claims, plan.seen_router).into_iter().try_for_each(|it| port.advertise(it))
            }
            Action::Probe(address) => plan.source_for(address).map_or(Ok(()), |own| port.probe(own, address)),
            Action::ProbeMachine { address, machine } => {
                plan.source_for(address).map_or(Ok(()), |own| port.probe_machine(machine, own, address))
            }
            Action::Announce(address) => plan.source_for(address).map_or(Ok(()), |own| port.announce(own, address)),
            Action::Evict { address, node } => port.evict(node, address),
            Action::StartAnswering(_) | Action::StopAnswering(_) => Ok(()),
        }
    }
}
