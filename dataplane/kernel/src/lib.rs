//! nftables, conntrack and eBPF. Every call blocks.

mod announcer;
pub mod bgp;
pub mod bpf;
pub mod claims;
pub mod conntrack;
pub mod dns;
pub mod dns_answers;
pub mod dns_forwarder;
pub mod drops;
pub mod egress;
mod error;
pub mod fast_path;
pub mod firewalls;
pub mod floating;
pub mod host_ports;
mod ipset;
mod ipvs;
pub mod kube_proxy_leftovers;
mod mutex;
mod netfilter;
mod nflog;
mod nft;
pub mod pod_network;
pub mod policy;
pub mod services;
mod unsteady;
mod xtables;

pub use announcer::Announcer;
pub use error::Error;
pub use ipset::Ipsets;
pub use nft::{ForeignTables, Monitor, Nftables, TableSurvey};
pub use unsteady::Unsteady;
pub use xtables::{LegacyRules, recent_list};
