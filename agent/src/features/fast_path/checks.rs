//! What `doctor` says about the fast path. Packets have the ordinary path too, so a kernel's limit is no fault.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use nodeweir_kernel::bpf::Delivery;

use super::assurance::Assurance;
use super::old_sysctls;
use crate::declaration::examination::{Assessment, fault, ok, warning};

/// `None` until an agent has started the feature.
pub type Observed = Arc<Mutex<Option<Availability>>>;

#[derive(Clone)]
pub enum Availability {
    /// No agent runs, and the kernel takes the programs.
    Possible,
    /// The agent cannot use `--bpf-dir`.
    NoPlaceForPins(String),
    Unavailable(String),
    On(Coverage),
}

#[derive(Clone, Default)]
pub struct Coverage {
    pub attached: usize,
    /// The uplinks that are bridges, or lie on one.
    pub bridges: Vec<String>,
    /// The node encrypts, and some other Node does not yet.
    pub awaits_encryption: bool,
    /// For each other link that lacks the programs, the reason.
    pub passed_over: Vec<String>,
}

pub fn assess(availability: &Availability, assurance: &Assurance) -> Result<Assessment> {
    match availability {
        Availability::NoPlaceForPins(cause) => fault(
            format!("off, so packets take the ordinary path: {cause}"),
            "mount the node's /run/nodeweir in a privileged container, with mountPropagation: Bidirectional",
        ),
        Availability::Unavailable(cause) => warning(
            format!("off, so packets take the ordinary path: {cause}"),
            "run privileged, on a kernel with CONFIG_BPF_SYSCALL, CONFIG_NET_CLS_BPF and CONFIG_XFRM",
        ),
        Availability::On(Coverage { passed_over, .. }) if !passed_over.is_empty() => warning(
            format!("off on some links: {}", passed_over.join("; ")),
            "use a clsact qdisc in place of an ingress qdisc, on a kernel with CONFIG_NET_SCH_INGRESS",
        ),
        Availability::On(coverage) => ok(describe(coverage, assurance)),
        Availability::Possible => ok("the kernel takes its programs"),
    }
}

fn describe(Coverage { attached, bridges, awaits_encryption, .. }: &Coverage, assurance: &Assurance) -> String {
    let mut parts = vec![format!("on, with programs on {attached} links")];
    parts
        .extend(bridges.iter().map(|link| format!("flows on {link} are not cached, since a bridge can run netfilter")));
    if *awaits_encryption {
        parts.push("TCP is not cached until all Nodes encrypt".into());
    }
    if let Assurance::Withheld(reason) = assurance {
        parts.push(format!("entries last only a second, since {reason}"));
    }
    if Delivery::best() == Delivery::Queued {
        parts.push("packets enter pods through their links' queues, since this kernel's shortcut is faulty".into());
    }
    if old_sysctls::is_waiting() {
        parts.push("conntrack keeps unacknowledged connections long, until those of an earlier release end".into());
    }
    parts.join("; ")
}
