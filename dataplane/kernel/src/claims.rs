//! Numbers that one process at a time can hold in a network namespace.
//!
//! They are nflog groups to which no rule logs. Binding one needs CAP_NET_ADMIN, every mount and PID namespace sees it,
//! and the kernel frees it when its socket closes.

use nodeweir_link::netlink::{Socket, attribute};

use crate::Error;
use crate::netfilter;

const CONFIGURE: u16 = netfilter::kind(libc::NFNL_SUBSYS_ULOG, libc::NFULNL_MSG_CONFIG);

/// Dropping it frees all that it holds. Without CAP_NET_ADMIN, every group seems to be another's.
pub struct Claims(Socket);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    Nobody,
    Us,
    Another,
}

impl Claims {
    pub fn open() -> Result<Self, Error> {
        netfilter::socket().map(Self)
    }

    /// Takes the group if it is free, and says who holds it then.
    pub fn take(&mut self, group: u16) -> Result<Holder, Error> {
        self.configure(group, &attribute(libc::NFULA_CFG_CMD as u16, &[libc::NFULNL_CFG_CMD_BIND as u8]))
    }

    pub fn holder(&mut self, group: u16) -> Result<Holder, Error> {
        self.configure(group, &[])
    }

    fn configure(&mut self, group: u16, settings: &[u8]) -> Result<Holder, Error> {
        let request: Vec<u8> = netfilter::request_about(CONFIGURE, group, libc::NLM_F_ACK, settings);
        let Err(error) = self.0.ask(&request, |_| ()) else { return Ok(Holder::Us) };
        match error.raw_os_error() {
            Some(libc::EBUSY) => Ok(Holder::Us),
            Some(libc::EPERM) => Ok(Holder::Another),
            Some(libc::ENODEV) => Ok(Holder::Nobody),
            _ => Err(Error::during(format!("reach nflog group {group}"))(error)),
        }
    }
}
