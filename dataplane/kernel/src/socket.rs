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

    fn on(bus: mnl::Bus) -> Result<Self, Error> {
        let open = || {
            let socket = Self { inner: mnl::Socket::new(bus)?, buffer: vec![0; 3 * DATAGRAM].into() };
            socket2::SockRef::from(&socket).set_nonblocking(true)?;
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

    /// Sends a batch that asks for no acknowledgements. A failure has the first refused sequence number.
    pub fn transact(&mut self, batch: &[u8]) -> Result<(), (Option<u32>, io::Error)> {
        // A batch must fit in one datagram. A user namespace forbids `SO_SNDBUFFORCE`, so fall back to `SO_SNDBUF`.
        let _ = setsockopt(self, sockopt::SndBufForce, &batch.len().max(DATAGRAM))
            .or_else(|_| setsockopt(self, sockopt::SndBuf, &batch.len().max(DATAGRAM)));
        self.inner.send(batch).map_err(|error| (None, error))?;
        let (mut refusal, mut overflow) = (None, None);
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
