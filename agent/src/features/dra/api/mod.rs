//! What the driver reads from the API server, and writes to it.

mod claims;
mod client;
mod leases;
mod reservations;
mod resource_slices;

pub use client::Client;
pub use leases::{Holder, leases};
pub use reservations::{Reservation, reservations};
pub use resource_slices::{SlicePool, own_slices};
