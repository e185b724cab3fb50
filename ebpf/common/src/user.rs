//! Lets the agent copy the maps' types as bytes.
#![allow(unsafe_code)]

use super::fast_path::connection::{Candidate, CatchUpRequest, ConnectionRecord, Handle};
use super::{Grant, Queries, Steering, Traffic, backstop, fast_path};

macro_rules! plain {
    ($($name:ty),*) => {$(
        // SAFETY: it is integers without padding, so any bytes are a value.
        unsafe impl aya::Pod for $name {}
        // SAFETY: as above.
        unsafe impl bytemuck::Zeroable for $name {}
        // SAFETY: as above.
        unsafe impl bytemuck::Pod for $name {}
    )*};
}

plain!(Steering, Queries, Grant, Traffic, backstop::PodAddresses);
plain!(fast_path::Settings, fast_path::Tuple, fast_path::Flow, fast_path::Pod, fast_path::Counts);
plain!(Candidate, ConnectionRecord, Handle, CatchUpRequest);
