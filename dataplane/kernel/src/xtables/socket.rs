//! The socket options through which legacy iptables is read and written.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsRawFd;

use nodeweir_model::Family;
use socket2::{Domain, Protocol, Type};

use super::layout::{NAME, SIZE, bytes_at};

/// A name and a number, padded.
const HEADER: usize = 40;

const INFO: i32 = 64;
const ENTRIES: i32 = 65;
const REPLACE: i32 = 64;
const ADD_COUNTERS: i32 = 65;
/// Where `struct ipt_replace` has the number of old counters, and a pointer to room for them.
const COUNTER_FIELDS: std::ops::Range<usize> = 84..96;

pub type Counter = [u8; 16];

pub struct Socket(socket2::Socket, i32);

impl Socket {
    pub fn open(family: Family) -> io::Result<Self> {
        let (domain, level) =
            if family == Family::V4 { (Domain::IPV4, libc::SOL_IP) } else { (Domain::IPV6, libc::SOL_IPV6) };
        Ok(Self(socket2::Socket::new(domain, Type::RAW, Some(Protocol::from(libc::IPPROTO_RAW)))?, level))
    }

    /// This creates the table if nobody has used it yet.
    pub fn info(&self, table: &str) -> io::Result<[u32; 13]> {
        let mut answer = named(table, &[0; 13]);
        self.get(INFO, &mut answer)?;
        Ok(std::array::from_fn(|at| u32::from_ne_bytes(bytes_at(&answer, NAME + 4 * at).unwrap_or_default())))
    }

    /// Fails if the table no longer has the size that `info` gives.
    pub fn entries(&self, table: &str, info: &[u32; 13]) -> io::Result<Vec<u8>> {
        let mut answer = named(table, &[info[SIZE], 0]);
        answer.resize(HEADER + info[SIZE] as usize, 0);
        self.get(ENTRIES, &mut answer)?;
        answer.drain(..HEADER);
        Ok(answer)
    }

    /// `buffer` starts with the request, and is filled with the answer.
    fn get(&self, option: i32, buffer: &mut [u8]) -> io::Result<()> {
        let mut length = buffer.len() as libc::socklen_t;
        // SAFETY: the kernel writes at most `length` bytes, and these two options follow no pointers.
        let status =
            unsafe { libc::getsockopt(self.0.as_raw_fd(), self.1, option, buffer.as_mut_ptr().cast(), &mut length) };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    /// Fails unless the table still has `old_entries`, and returns their counters.
    pub fn replace(&self, mut request: Vec<u8>, old_entries: usize) -> io::Result<Vec<Counter>> {
        let mut counters = vec![Counter::default(); old_entries];
        let pointer = counters.as_mut_ptr().expose_provenance() as u64;
        request[COUNTER_FIELDS]
            .copy_from_slice(&[&(old_entries as u32).to_ne_bytes()[..], &pointer.to_ne_bytes()].concat());
        // SAFETY: the request's one pointer is to as many counters as it says, which outlive the call.
        unsafe { self.set(REPLACE, &request) }.map(|()| counters)
    }

    pub fn add_counters(&self, request: &[u8]) -> io::Result<()> {
        // SAFETY: this request holds no pointer.
        unsafe { self.set(ADD_COUNTERS, request) }
    }

    /// # Safety
    /// The kernel must be free to write through any pointer in `request`.
    unsafe fn set(&self, option: i32, request: &[u8]) -> io::Result<()> {
        // SAFETY: the kernel reads at most the request's length.
        let status = unsafe {
            libc::setsockopt(self.0.as_raw_fd(), self.1, option, request.as_ptr().cast(), request.len() as _)
        };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }
}

pub fn named(name: &str, numbers: &[u32]) -> Vec<u8> {
    name.bytes().chain(std::iter::repeat(0)).take(NAME).chain(numbers.iter().flat_map(|it| it.to_ne_bytes())).collect()
}
