//! Reports new connections.

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use nodeweir_link::netlink::{Attributes, Socket};
use nodeweir_model::drops::FlowEvent;

use super::attributes::{DESTINATION, DESTINATION_PORT, ORIGINAL, PORTS, PROTOCOL, REPLY, SOURCE, SOURCE_PORT, end};
use crate::{Error, netfilter};

const GROUP: u32 = libc::NFNLGRP_CONNTRACK_NEW as u32;

/// The connections whose first packets have passed every filter. They cost nothing while it does not listen.
pub struct NewConnections(Socket);

impl AsFd for NewConnections {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl NewConnections {
    pub fn open() -> Result<Self, Error> {
        netfilter::listener(8 << 20).map(Self)
    }

    /// Repeat this while listening. The kernel stops making events in all network namespaces when the last listener of
    /// any one leaves.
    pub fn subscribe(&self) -> Result<(), Error> {
        self.0.join(GROUP).map_err(Error::during("subscribe to conntrack events"))
    }

    pub fn unsubscribe(&self) -> Result<(), Error> {
        self.0.leave(GROUP).map_err(Error::during("subscribe to conntrack events"))
    }

    /// Takes at most `limit` of those that wait, and does not wait for more. `is_own` knows the node's addresses.
    pub fn read(&mut self, limit: usize, is_own: impl Fn(IpAddr) -> bool) -> Result<Vec<FlowEvent>, Error> {
        let mut found = Vec::new();
        let read = self.0.receive(limit, |event| found.extend(flow_event(event.attributes(), &is_own)));
        read.map(|()| found).map_err(Error::during("read conntrack events"))
    }

    /// The connections that have found the backlog full since the last call.
    pub fn take_losses(&mut self) -> u32 {
        self.0.take_losses()
    }
}

fn flow_event(entry: Attributes, is_own: impl Fn(IpAddr) -> bool) -> Option<FlowEvent> {
    let original = entry.get(ORIGINAL)?;
    let server = end(entry.get(REPLY)?, SOURCE, SOURCE_PORT)?;
    Some(FlowEvent {
        cause: None,
        protocol: u8::from_be_bytes(original.get(PORTS)?.array(PROTOCOL)?),
        client: end(original, SOURCE, SOURCE_PORT)?,
        addressed_to: end(original, DESTINATION, DESTINATION_PORT)?,
        server,
        link: 0,
        is_to_node: is_own(server.ip()),
    })
}
