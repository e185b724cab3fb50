//! The socket on which other programs' changes to nftables arrive.

use std::io;
use std::sync::Arc;

use nodeweir_link::netlink::{Bus, Event, Socket};
use socket2::{SockFilter, SockRef};

use crate::Error;
use crate::netfilter::DATAGRAM;

const GROUP: u32 = libc::NFNLGRP_NFTABLES as u32;

pub type Alarm = Arc<dyn Fn(&str) + Send + Sync>;

#[derive(Clone)]
pub struct Subscription {
    socket: Arc<Socket>,
    alarm: Alarm,
}

impl Subscription {
    pub fn new(own_port: u32, alarm: Alarm) -> io::Result<Self> {
        let socket = Socket::open(Bus::Netfilter, DATAGRAM)?;
        // This socket filter drops the events of our own commits. It reads the sender's port id as big-endian.
        let instruction = |code: u32, skip_unless, operand| SockFilter::new(code as u16, 0, skip_unless, operand);
        SockRef::from(&socket).attach_filter(&[
            instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 12),
            instruction(libc::BPF_JMP | libc::BPF_JEQ, 1, own_port.to_be()),
            instruction(libc::BPF_RET, 0, 0),
            instruction(libc::BPF_RET, 0, u32::MAX),
        ])?;
        // Room for another program's large commit; without it, we would lose events.
        socket.request_backlog(16 << 20);
        socket.join(GROUP)?;
        Ok(Self { socket: Arc::new(socket), alarm })
    }

    pub fn unobserved<T>(&self, action: impl FnOnce() -> T) -> Result<T, Error> {
        self.socket.leave(GROUP).map_err(Error::during("pause nftables events"))?;
        let outcome = action();
        self.socket.join(GROUP).map_err(Error::during("resume nftables events"))?;
        Ok(outcome)
    }

    /// Waits for events until the socket fails.
    pub fn listen(&self, each: impl FnMut(Event)) -> io::Error {
        self.socket.listen(each)
    }

    pub fn raise(&self, table: &str) {
        (self.alarm)(table);
    }
}
