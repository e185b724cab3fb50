//! Runs the exchanges with a DHCP server. Each blocks until it has an answer, or its time is up.

use std::net::IpAddr;
use std::time::Instant;

use anyhow::{Result, ensure};
use ipnet::IpNet;
use k8s_openapi::jiff::Timestamp;
use nodeweir_model::dra::dhcp::{
    ACQUIRE_TIMEOUT, AcquireExchange, ClientIdentity, DhcpAction, DhcpEvent, DhcpTime, Exchange, FIRST_RESEND, Lease,
    REQUEST_TIMEOUT, RenewExchange, Renewal,
};

use super::socket::DhcpSocket;
use crate::features::dra::wire::WireKind;

pub struct Client {
    pub socket: DhcpSocket,
    pub identity: ClientIdentity,
    /// No lease may have one of these.
    pub node_addresses: Vec<IpAddr>,
    pub cluster_ranges: Vec<IpNet>,
}

impl Client {
    pub fn acquire(self) -> Result<Lease> {
        let Self { mut socket, identity, node_addresses, cluster_ranges } = self;
        let deadline = Instant::now() + ACQUIRE_TIMEOUT;
        ensure!(socket.wire.wait_for_carrier(deadline)?, "no DHCP server can answer, since the link has no carrier");
        run(AcquireExchange::new(identity, node_addresses, cluster_ranges, rand::random(), deadline, now()), &socket)
    }

    pub fn renew(self, lease: Lease) -> Result<Renewal> {
        let xid = rand::random();
        let exchange = match self.socket.wire.kind {
            WireKind::InPod if now().wall < lease.expires => {
                RenewExchange::with_address(&self.identity, lease, xid, now())
            }
            _ => RenewExchange::without_address(&self.identity, lease, xid, now()),
        };
        run(exchange, &self.socket)
    }

    pub fn decline(mut self, lease: &Lease) -> Result<()> {
        ensure!(self.socket.wire.wait_for_carrier(Instant::now() + REQUEST_TIMEOUT)?, "the link has no carrier");
        self.socket.send(&self.identity.decline(rand::random(), lease)?)
    }

    pub fn release(mut self, lease: &Lease) -> Result<()> {
        ensure!(self.socket.wire.wait_for_carrier(Instant::now() + REQUEST_TIMEOUT)?, "the link has no carrier");
        let datagram = self.identity.release(rand::random(), lease)?;
        self.socket.send(&datagram)?;
        // The NIC has just come back to the node, and its switch may not forward for it yet.
        if self.socket.wire.kind == WireKind::OnNode {
            std::thread::sleep(FIRST_RESEND);
            self.socket.send(&datagram)?;
        }
        Ok(())
    }
}

fn now() -> DhcpTime {
    DhcpTime { monotonic: Instant::now(), wall: Timestamp::now() }
}

fn run<E: Exchange>(mut exchange: E, socket: &DhcpSocket) -> Result<E::Outcome> {
    let mut action = exchange.handle(DhcpEvent::Timer, now())?;
    loop {
        let deadline = match action {
            DhcpAction::Send { datagram, listen_until } => {
                socket.send(&datagram)?;
                listen_until
            }
            DhcpAction::Listen { until } => until,
            DhcpAction::Finish(outcome) => return Ok(outcome),
        };
        action = match socket.receive(deadline)? {
            Some((sender, payload)) => exchange.handle(DhcpEvent::Received { sender, payload: &payload }, now())?,
            None => exchange.handle(DhcpEvent::Timer, now())?,
        };
    }
}
