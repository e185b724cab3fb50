//! A netfilter socket.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use nix::sys::socket::{setsockopt, sockopt};

use crate::Error;
use crate::message::Message;

/// The largest datagram that the kernel makes for a dump.
pub const DATAGRAM: usize = 32 * 1024;

/// The kernel answers while it handles the send, so the socket never has to wait.
pub struct Socket {
    inner: mnl::Socket,
    /// An error echoes its request, which is at most 64 KiB.
    buffer: Box<[u8]>,
    /// The kernel's count as of the last [`take_losses`](Self::take_losses).
    losses: u32,
}

// SAFETY: an mnl socket is a descriptor and an address on the heap, which no thread owns.
unsafe impl Send for Socket {}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: `inner` keeps the descriptor open for as long as `self` is borrowed.
        unsafe { BorrowedFd::borrow_raw(self.inner.as_raw_fd()) }
    }
}

impl Socket {
    pub fn open() -> Result<Self, Error> {
        Self::on(mnl::Bus::Netfilter)
    }

    /// For generic netlink, whose messages are framed alike.
    pub fn generic() -> Result<Self, Error> {
        Self::on(mnl::Bus::Generic)
    }

    /// For messages that come unasked. Up to `backlog` bytes of them wait in the kernel.
    pub fn listener(backlog: usize) -> Result<Self, Error> {
        let socket = Self::open()?;
        // Without the larger buffer, a burst only loses more.
        let _ = setsockopt(&socket, sockopt::RcvBufForce, &(backlog / 2));
        // Otherwise, after one loss the kernel would drop every message until the backlog is empty.
        socket.set_option(libc::NETLINK_NO_ENOBUFS, 1).map_err(Error::during("open a netfilter socket"))?;
        Ok(socket)
    }

    fn on(bus: mnl::Bus) -> Result<Self, Error> {
        let open = || {
            let socket = Self { inner: mnl::Socket::new(bus)?, buffer: vec![0; 3 * DATAGRAM].into(), losses: 0 };
            socket2::SockRef::from(&socket).set_nonblocking(true)?;
            socket2::SockRef::from(&socket).set_cloexec(true)?;
            Ok(socket)
        };
        open().map_err(Error::during("open a netfilter socket"))
    }

    pub fn port(&self) -> u32 {
        self.inner.portid()
    }

    /// Sends a request that ends in an acknowledgement or is a dump, and streams the answers.
    pub fn ask(&mut self, request: &[u8], mut each: impl FnMut(Message)) -> io::Result<()> {
        self.inner.send(request)?;
        loop {
            let length = self.inner.recv_raw(&mut self.buffer)?;
            for message in Message::all(&self.buffer[..length]) {
                match message.outcome() {
                    Some(outcome) => return outcome,
                    None => each(message),
                }
            }
        }
    }

    pub fn set_membership(&self, group: i32, is_member: bool) -> io::Result<()> {
        self.set_option(if is_member { libc::NETLINK_ADD_MEMBERSHIP } else { libc::NETLINK_DROP_MEMBERSHIP }, group)
    }

    fn set_option(&self, name: i32, value: i32) -> io::Result<()> {
        // SAFETY: the call reads as many bytes as `value` has.
        let status =
            unsafe { libc::setsockopt(self.inner.as_raw_fd(), libc::SOL_NETLINK, name, (&raw const value).cast(), 4) };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    /// Streams the messages of at most `limit` datagrams that wait.
    pub fn receive(&mut self, limit: usize, mut each: impl FnMut(Message)) -> io::Result<()> {
        for _ in 0..limit {
            match self.inner.recv_raw(&mut self.buffer) {
                Ok(length) => Message::all(&self.buffer[..length]).for_each(&mut each),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// The datagrams that have found the backlog full since the last call.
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

    /// Sends a batch that asks for no acknowledgements. A failure has the first refused sequence number.
    pub fn transact(&mut self, batch: &[u8]) -> Result<(), (Option<u32>, io::Error)> {
        // A batch must fit in one datagram. A user namespace forbids `SO_SNDBUFFORCE`, so fall back to `SO_SNDBUF`.
        let _ = setsockopt(self, sockopt::SndBufForce, &batch.len().max(DATAGRAM))
            .or_else(|_| setsockopt(self, sockopt::SndBuf, &batch.len().max(DATAGRAM)));
        self.inner.send(batch).map_err(|error| (None, error))?;
        let mut refusal = None;
        let mut overflow = None;
        loop {
            match self.inner.recv_raw(&mut self.buffer) {
                Ok(length) => {
                    let refused = |message: Message| Some((Some(message.sequence), message.outcome()?.err()?));
                    refusal = refusal.or(Message::all(&self.buffer[..length]).find_map(refused));
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    return refusal.or(overflow).map_or(Ok(()), Err);
                }
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => overflow = Some((None, error)),
                Err(error) => return Err((None, error)),
            }
        }
    }
}
