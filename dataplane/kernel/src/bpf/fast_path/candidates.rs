//! The busy TCP connections that the programs propose for the cache.

use std::os::fd::AsFd;

use aya::maps::{MapData, RingBuf};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nodeweir_ebpf_common::fast_path::connection::Candidate;

use crate::Error;

pub struct Candidates(pub(super) RingBuf<MapData>);

impl Candidates {
    pub fn wait_for_next(&mut self) -> Result<Candidate, Error> {
        loop {
            if let Some(candidate) = self.0.next().and_then(|bytes| bytemuck::try_pod_read_unaligned(&bytes).ok()) {
                return Ok(candidate);
            }
            match poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE) {
                Ok(_) | Err(Errno::EINTR) => {}
                Err(error) => return Err(Error::bpf("wait for the fast path's candidates")(error)),
            }
        }
    }
}
