//! The settings that come from kube-proxy, and those that more than one feature reads.
//! A flag that only one feature reads is in that feature's folder.

mod addresses;
mod configuration;
mod flags;
mod ignored;
mod kube_proxy_flags;
mod node_ports;
mod settings;
mod values;

pub use addresses::{parse_ip, parse_range};
pub use configuration::{Conntrack, Loaded};
pub use flags::{ClusterDnsFlags, Flags, Folders, NodeAccess};
pub use settings::{DetectPods, Options, ProxyOptions};
pub use values::{LogFormat, Span, Switch, parse_name};

#[cfg(test)]
mod tests;
