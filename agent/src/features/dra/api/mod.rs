//! What the driver reads from the API server, and writes to it.

mod claims;
mod client;
mod leases;
mod resource_slices;

pub use claims::{Reservation, reservations};
pub use client::Client;
pub use leases::{Holder, leases};
pub use resource_slices::{SlicePool, own_slices};
