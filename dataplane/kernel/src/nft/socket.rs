//! The socket that carries libnftnl's batches, and owns the locked tables.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use nix::sys::socket::{setsockopt, sockopt};
use nodeweir_link::netlink::Message;

use super::kind;
use crate::Error;
use crate::netfilter::{self, BUFFER_BYTES, DATAGRAM};

/// Why a batch has failed.
pub struct BatchError {
    /// That of the first message that the kernel has refused, if it has named one.
    pub sequence: Option<u32>,
    pub cause: io::Error,
}

/// The kernel answers while it handles the send, so the socket never has to wait.
pub struct BatchSocket {
    inner: mnl::Socket,
    buffer: Box<[u8]>,
}

// SAFETY: an mnl socket is a descriptor and an address on the heap, which no thread owns.
unsafe impl Send for BatchSocket {}

impl AsFd for BatchSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: `inner` keeps the descriptor open for as long as `self` is borrowed.
        unsafe { BorrowedFd::borrow_raw(self.inner.as_raw_fd()) }
    }
}

impl BatchSocket {
    pub fn open() -> Result<Self, Error> {
        let open = || {
            let socket = Self { inner: mnl::Socket::new(mnl::Bus::Netfilter)?, buffer: vec![0; BUFFER_BYTES].into() };
            socket2::SockRef::from(&socket).set_nonblocking(true)?;
            socket2::SockRef::from(&socket).set_cloexec(true)?;
            Ok(socket)
        };
        open().map_err(Error::during(netfilter::OPEN))
    }

    pub fn port(&self) -> u32 {
        self.inner.portid()
    }

    /// The ruleset's generation, which every program's commits increase.
    pub fn generation(&mut self) -> Result<u32, Error> {
        let mut generation = 0;
        let request = netfilter::request(kind(libc::NFT_MSG_GETGEN), 0, 0, &[]);
        let outcome = self.exchange(&request, |answer| {
            generation = answer.attributes().array(1).map_or(0, u32::from_be_bytes);
        });
        outcome.map_err(|error| Error::during("reach nftables")(error.cause))?;
        Ok(generation)
    }

    /// Sends a batch that asks for no acknowledgements.
    pub fn transact(&mut self, batch: &[u8]) -> Result<(), BatchError> {
        // A batch must fit in one datagram. A user namespace forbids `SO_SNDBUFFORCE`, so fall back to `SO_SNDBUF`.
        let room = batch.len().max(DATAGRAM);
        if setsockopt(self, sockopt::SndBufForce, &room).is_err() {
            let _ = setsockopt(self, sockopt::SndBuf, &room);
        }
        self.exchange(batch, |_| ())
    }

    /// Reads all that the kernel has answered, so that nothing is left for the next request.
    fn exchange(&mut self, request: &[u8], mut each: impl FnMut(Message)) -> Result<(), BatchError> {
        self.inner.send(request).map_err(|cause| BatchError { sequence: None, cause })?;
        let mut refusal = None;
        let mut overflow = None;
        loop {
            let length = match self.inner.recv_raw(&mut self.buffer) {
                Ok(length) => length,
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                    return refusal.or(overflow).map_or(Ok(()), Err);
                }
                Err(cause) if cause.raw_os_error() == Some(libc::ENOBUFS) => {
                    overflow = Some(BatchError { sequence: None, cause });
                    continue;
                }
                Err(cause) => return Err(BatchError { sequence: None, cause }),
            };
            for message in Message::all(&self.buffer[..length]) {
                match message.outcome() {
                    None => each(message),
                    Some(Err(cause)) if refusal.is_none() => {
                        refusal = Some(BatchError { sequence: Some(message.sequence), cause })
                    }
                    Some(_) => {}
                }
            }
        }
    }
}
