//! What flows and connections are looked up by.

use crate::Words;

/// The key of a flow, in network order.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Tuple {
    pub source: Words,
    pub destination: Words,
    /// The source port, then the destination port.
    pub ports: u32,
    pub ether_type: u16,
    pub protocol: u16,
}
