//! A DHCP client for IPv4 (RFC 2131). It only speaks to the server, and changes no link.

mod client;
mod lease;
mod wire;

pub use client::{Client, Renewal};
pub use lease::Lease;
pub use wire::{Place, Wire};
