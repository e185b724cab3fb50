//! What `doctor` says about the fast path. Packets have the ordinary path too, so nothing here is a fault.

use std::sync::{Arc, Mutex};

use anyhow::Result;

use super::conntrack;
use crate::declaration::examination::{Assessment, ok, warning};

/// `None` until an agent has started the feature.
pub type Observed = Arc<Mutex<Option<Condition>>>;

#[derive(Clone)]
pub enum Condition {
    /// No agent runs, and the kernel takes the programs.
    Possible,
    Unavailable(String),
    On {
        attached: usize,
        /// For each link that lacks the programs, the reason.
        passed_over: Vec<String>,
    },
}

pub fn assess(condition: &Condition) -> Result<Assessment> {
    match condition {
        Condition::Unavailable(cause) => warning(
            format!("off, so packets take the ordinary path: {cause}"),
            "run privileged, on a kernel with CONFIG_BPF_SYSCALL, CONFIG_NET_CLS_BPF and CONFIG_XFRM",
        ),
        Condition::On { passed_over, .. } if !passed_over.is_empty() => warning(
            format!("off on some links: {}", passed_over.join("; ")),
            "use a clsact qdisc in place of an ingress qdisc, on a kernel with CONFIG_NET_SCH_INGRESS",
        ),
        _ if !conntrack::accepts_late_resets() => warning(
            "on, but this kernel's conntrack can drop a reset that comes after 2 GiB of a connection".into(),
            "use Linux 5.14 or later",
        ),
        Condition::On { attached, .. } => ok(format!("on, with programs on {attached} links")),
        Condition::Possible => ok("the kernel takes its programs"),
    }
}
