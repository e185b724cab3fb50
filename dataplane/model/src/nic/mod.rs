//! A NIC's settings. They are apart from claims, since the CNI plugin is built with links but without those.

mod hardware;
mod offloads;

pub use hardware::{DeviceFile, RdmaGrant, RdmaScope, VfSettings};
pub use offloads::{FeatureError, LinkFeatures, OffloadSizes, Offloads};
