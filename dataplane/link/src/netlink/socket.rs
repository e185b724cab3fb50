//! The netlink socket. Only nftables transactions go through another, which is libmnl's.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use netlink_sys::SocketAddr;
use netlink_sys::protocols::{NETLINK_GENERIC, NETLINK_NETFILTER, NETLINK_ROUTE, NETLINK_XFRM};
use nix::sys::socket::{setsockopt, sockopt};

use super::message::Message;

#[derive(Clone, Copy, Debug)]
pub enum Bus {
    Route,
    Netfilter,
    Generic,
    Ipsec,
    Rdma,
}

/// Whether an answer is of one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Consistency {
    Consistent,
    /// A concurrent change has interrupted the dump, so entries may be missing.
    Interrupted,
}

/// What a subscribed socket receives.
#[derive(Clone, Copy)]
pub enum Event<'a> {
    Datagram(&'a [u8]),
    /// The backlog was full, and messages were lost.
    Overflow,
}

/// It stays bound to the network namespace in which it was opened.
pub struct Socket {
    inner: netlink_sys::Socket,
    /// The room for one datagram. A longer one is cut short.
    buffer_bytes: usize,
    /// Allocated at the first read.
    buffer: Vec<u8>,
    /// The kernel's count as of the last [`take_losses`](Self::take_losses).
    losses: u32,
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}

/// Set-up.
impl Socket {
    pub fn open(bus: Bus, buffer_bytes: usize) -> io::Result<Self> {
        Self::subscribed(bus, 0, buffer_bytes)
    }

    /// `groups` has a bit for each multicast group to join.
    pub fn subscribed(bus: Bus, groups: u32, buffer_bytes: usize) -> io::Result<Self> {
        let mut inner = netlink_sys::Socket::new(match bus {
            Bus::Route => NETLINK_ROUTE,
            Bus::Netfilter => NETLINK_NETFILTER,
            Bus::Generic => NETLINK_GENERIC,
            Bus::Ipsec => NETLINK_XFRM,
            Bus::Rdma => libc::NETLINK_RDMA as isize,
        })?;
        inner.bind(&SocketAddr::new(0, groups))?;
        Ok(Self { inner, buffer_bytes, buffer: Vec::new(), losses: 0 })
    }

    pub fn set_nonblocking(&self) -> io::Result<()> {
        self.inner.set_non_blocking(true)
    }

    /// Lets this many bytes of messages wait in the kernel. If that is not allowed, a burst only loses more.
    pub fn request_backlog(&self, bytes: usize) {
        // The kernel doubles the value.
        let _ = setsockopt(self, sockopt::RcvBufForce, &(bytes / 2));
    }

    /// Otherwise, after one loss the kernel drops every message until the backlog is empty.
    pub fn ignore_overflows(&self) -> io::Result<()> {
        self.inner.set_no_enobufs(true)
    }

    /// Otherwise the kernel ignores the filters in the header of a dump's request.
    pub fn check_strictly(&self) -> io::Result<()> {
        self.inner.set_netlink_get_strict_chk(true)
    }

    pub fn join(&self, group: u32) -> io::Result<()> {
        self.inner.add_membership(group)
    }

    pub fn leave(&self, group: u32) -> io::Result<()> {
        self.inner.drop_membership(group)
    }
}

/// Requests. The kernel answers while it handles the send, so these work on a nonblocking socket too.
impl Socket {
    /// Sends a request that ends in an acknowledgement or is a dump, and streams the answers.
    pub fn ask(&mut self, request: &[u8], each: impl FnMut(Message)) -> io::Result<()> {
        self.ask_with_consistency(request, each).map(drop)
    }

    pub fn ask_with_consistency(&mut self, request: &[u8], mut each: impl FnMut(Message)) -> io::Result<Consistency> {
        self.inner.send(request, 0)?;
        let mut consistency = Consistency::Consistent;
        loop {
            for message in Message::all(self.read(0)?) {
                if message.is_interrupted() {
                    consistency = Consistency::Interrupted;
                }
                match message.outcome() {
                    Some(outcome) => return outcome.map(|()| consistency),
                    None => each(message),
                }
            }
        }
    }

    /// Sends a few requests that ask for no acknowledgement, in one datagram. Fails with the first refusal.
    pub fn send_unacknowledged(&mut self, requests: &[u8]) -> io::Result<()> {
        self.inner.send(requests, 0)?;
        let mut refusal = None;
        self.receive(usize::MAX, |message| {
            if refusal.is_none() {
                refusal = message.outcome().and_then(Result::err);
            }
        })?;
        refusal.map_or(Ok(()), Err)
    }

    fn read(&mut self, flags: i32) -> io::Result<&[u8]> {
        self.buffer.clear();
        self.buffer.reserve_exact(self.buffer_bytes);
        self.inner.recv(&mut self.buffer, flags)?;
        Ok(&self.buffer)
    }
}

/// Messages that come unasked.
impl Socket {
    /// Streams the messages of at most `limit` datagrams that wait, and does not wait for more.
    pub fn receive(&mut self, limit: usize, mut each: impl FnMut(Message)) -> io::Result<()> {
        for _ in 0..limit {
            match self.read(libc::MSG_DONTWAIT) {
                Ok(datagram) => Message::all(datagram).for_each(&mut each),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Waits for events until the socket fails. Other threads may join and leave groups meanwhile.
    pub fn listen(&self, mut each: impl FnMut(Event)) -> io::Error {
        let mut datagram = Vec::with_capacity(self.buffer_bytes);
        loop {
            datagram.clear();
            match self.inner.recv(&mut datagram, 0) {
                Ok(_) => each(Event::Datagram(&datagram)),
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => each(Event::Overflow),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return error,
            }
        }
    }

    /// The datagrams that have found the backlog full since the last call.
    #[allow(unsafe_code)]
    pub fn take_losses(&mut self) -> u32 {
        let mut figures = [self.losses; libc::SK_MEMINFO_DROPS as usize + 1];
        let descriptor = self.inner.as_raw_fd();
        let mut length = size_of_val(&figures) as libc::socklen_t;
        // SAFETY: the call writes at most `length` bytes, and none if it fails.
        unsafe {
            libc::getsockopt(descriptor, libc::SOL_SOCKET, libc::SO_MEMINFO, figures.as_mut_ptr().cast(), &mut length)
        };
        let [.., total] = figures;
        total.wrapping_sub(std::mem::replace(&mut self.losses, total))
    }
}
