//! The records that keep an address from going to two Services, whatever controllers run and whatever they have seen.
//!
//! A lease is named after its address, and is written only if it has not changed since it was read. A Service is listed
//! in the lease before the address goes into its status, and stays listed until no such write can succeed any more.

use std::net::IpAddr;

use crate::services::Name;

/// It bounds the work of comparing those that share.
pub(super) const MOST_HOLDERS: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Lease {
    /// Its resource version.
    pub version: u64,
    /// The pool that has last had the address.
    pub pool: String,
    pub holders: Vec<Holder>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holder {
    pub service: Name,
    pub uid: String,
    /// A controller may add the address to this version of the Service, and to no other. It never falls.
    pub service_version: u64,
    /// A digest of the Service's key, ports and policy. If two can no longer share, the one that has changed moves.
    pub terms: u32,
}

impl Holder {
    /// Takes the Service's version and addresses. Even if they are out of date, no write of the address can follow.
    pub fn has_let_go(&self, address: IpAddr, version: u64, addresses: &[IpAddr]) -> bool {
        version > self.service_version && !addresses.contains(&address)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LeaseWrite {
    pub address: IpAddr,
    /// The version that the lease must still have. `None` if there must be no lease.
    pub replaces: Option<u64>,
    pub pool: String,
    /// With none, the lease is deleted.
    pub holders: Vec<Holder>,
}

/// Takes a holder off a lease.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Release {
    pub write: LeaseWrite,
    /// A holder that may only be too new for our watch. The API server must show that it is gone, or has let go.
    pub unless_present: Option<Holder>,
}
