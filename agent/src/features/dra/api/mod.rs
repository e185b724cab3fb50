//! What the driver reads from the API server, and writes to it.

mod claims;
mod client;
mod consumers;
mod leases;
mod reservations;
mod resource_slices;

pub use claims::{Standing, network_data};
pub use client::Client;
pub use consumers::{ClaimingPod, claiming_pods};
pub use leases::{Holder, Leased, leases};
pub use reservations::{Reservation, reservations};
pub use resource_slices::{SlicePool, attributes, own_slices};
