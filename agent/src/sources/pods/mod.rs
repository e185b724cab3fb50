//! The directory of pods, as the API server shows them: this node's, and those that features ask to be watched.

mod known;
mod lookup;
mod merger;
mod remote;

pub use self::known::{PodChange, Pods};
pub(super) use self::lookup::{Place, PodLookup};
pub use self::remote::{Listed, RemotePods, WatchStatus};
