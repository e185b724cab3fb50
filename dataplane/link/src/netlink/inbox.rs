//! Reads events in rounds of bounded cost, for a reader that must know when it has not seen them all.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use super::message::Message;
use super::socket::Socket;

/// The room for one waiting event, with the kernel's overhead.
const EVENT_BYTES: usize = 2048;

/// How a round has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reading {
    /// Every event so far has been read.
    Complete,
    /// More events wait.
    Behind,
    /// None waits, but some were lost since the last round that was not behind.
    Lost,
}

pub struct Inbox {
    socket: Socket,
    per_round: usize,
    /// The kernel reports one loss, and then drops events unreported until the backlog is empty.
    has_overflowed: bool,
}

impl AsFd for Inbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Inbox {
    /// `socket` is subscribed, and does not ignore overflows.
    pub fn new(socket: Socket, per_round: usize) -> Self {
        socket.request_backlog(2 * per_round * EVENT_BYTES);
        Self { socket, per_round, has_overflowed: false }
    }

    /// Does not wait.
    pub fn read(&mut self, mut each: impl FnMut(Message)) -> io::Result<Reading> {
        let mut count = 0;
        let outcome = self.socket.receive(self.per_round, |message| {
            count += 1;
            each(message);
        });
        match outcome {
            Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {
                self.has_overflowed = true;
                Ok(Reading::Behind)
            }
            Err(error) => Err(error),
            Ok(()) if count >= self.per_round => Ok(Reading::Behind),
            Ok(()) if std::mem::take(&mut self.has_overflowed) => Ok(Reading::Lost),
            Ok(()) => Ok(Reading::Complete),
        }
    }
}
