//! Notices when another program changes a table.

use std::io;
use std::sync::Arc;

use netlink_sys::protocols::NETLINK_NETFILTER;
use socket2::{SockFilter, SockRef};

use super::{Nftables, kind};
use crate::Error;
use crate::message::Message;
use crate::socket::DATAGRAM;

const GROUP: u32 = libc::NFNLGRP_NFTABLES as u32;

type Alarm = Arc<dyn Fn(&str) + Send + Sync>;

#[derive(Clone)]
pub(super) struct Subscription {
    socket: Arc<netlink_sys::Socket>,
    alarm: Alarm,
}

impl Subscription {
    pub fn new(own_port: u32, alarm: Alarm) -> io::Result<Self> {
        let mut socket = netlink_sys::Socket::new(NETLINK_NETFILTER)?;
        socket.bind_auto()?;
        // This socket filter drops the events of our own commits. It reads the sender's port id as big-endian.
        let instruction = |code: u32, skip_unless, operand| SockFilter::new(code as u16, 0, skip_unless, operand);
        SockRef::from(&socket).attach_filter(&[
            instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 12),
            instruction(libc::BPF_JMP | libc::BPF_JEQ, 1, own_port.to_be()),
            instruction(libc::BPF_RET, 0, 0),
            instruction(libc::BPF_RET, 0, u32::MAX),
        ])?;
        // Room for another program's large commit; without it, we would lose events.
        let _ = nix::sys::socket::setsockopt(&socket, nix::sys::socket::sockopt::RcvBufForce, &(8 << 20));
        socket.add_membership(GROUP)?;
        Ok(Self { socket: Arc::new(socket), alarm })
    }

    pub fn unobserved<T>(&self, action: impl FnOnce() -> T) -> Result<T, Error> {
        self.socket.drop_membership(GROUP).map_err(Error::during("pause nftables events"))?;
        let outcome = action();
        self.socket.add_membership(GROUP).map_err(Error::during("resume nftables events"))?;
        Ok(outcome)
    }

    pub fn raise(&self, table: &str) {
        (self.alarm)(table);
    }
}

pub struct Monitor {
    pub(super) subscription: Subscription,
    pub(super) nftables: Nftables,
}

impl Monitor {
    /// Calls the alarm for each table that another program changes, until the socket fails.
    pub fn run(self) -> Error {
        let mut datagram = Vec::with_capacity(DATAGRAM);
        loop {
            datagram.clear();
            match self.subscription.socket.recv(&mut datagram, 0) {
                Ok(_) => {
                    let changes = Message::all(&datagram).filter(|event| event.kind != kind(libc::NFT_MSG_NEWGEN));
                    // Every kind of object has its table as its first attribute.
                    let mut tables: Vec<_> = changes.filter_map(|event| event.attributes().text(1)).collect();
                    tables.dedup();
                    tables.into_iter().for_each(|table| self.subscription.raise(table));
                }
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => self.nftables.inspect_tables(),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Error::during("read nftables events")(error),
            }
        }
    }
}
