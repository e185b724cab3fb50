//! Reports the entries that a program has deleted.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd};

use nodeweir_link::netlink::{Bus, Inbox, Reading, Socket};
use nodeweir_model::Concern;
use socket2::{SockFilter, SockRef};

use super::announcement::flows_of;
use crate::Error;
use crate::netfilter::DATAGRAM;

const GROUP: u32 = libc::NFNLGRP_CONNTRACK_DESTROY as u32;
/// Enough for the entries of a pod that is deleted. A round that leaves events unread concerns every flow.
const PER_ROUND: usize = 2048;
/// Where a netlink header has the port id of the program that caused the event.
const PORT_ID: u32 = 12;

/// Only the entries for which [`reports_deletion`](super::Conntrack::reports_deletion) holds are reported.
pub struct Deletions(Inbox);

impl AsFd for Deletions {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Deletions {
    pub fn open() -> Result<Self, Error> {
        let open = || {
            let socket = Socket::open(Bus::Netfilter, DATAGRAM)?;
            // This socket filter drops the events of port 0, which are those of entries that end by themselves.
            let instruction = |code: u32, skip_unless, operand| SockFilter::new(code as u16, 0, skip_unless, operand);
            SockRef::from(&socket).attach_filter(&[
                instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, PORT_ID),
                instruction(libc::BPF_JMP | libc::BPF_JEQ, 1, 0),
                instruction(libc::BPF_RET, 0, 0),
                instruction(libc::BPF_RET, 0, u32::MAX),
            ])?;
            socket.join(GROUP)?;
            Ok(Self(Inbox::new(socket, PER_ROUND)))
        };
        open().map_err(Error::during("subscribe to conntrack events"))
    }

    /// Covers every deletion since the last call, and does not wait.
    pub fn take(&mut self) -> Result<BTreeSet<Concern>, Error> {
        let mut concerns = BTreeSet::new();
        let reading = self.0.read(|event| concerns.extend(flows_of(event.attributes())));
        if reading.map_err(Error::during("read conntrack events"))? != Reading::Complete {
            concerns.insert(Concern::Everything);
        }
        Ok(concerns)
    }
}
