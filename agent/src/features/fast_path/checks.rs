//! What `doctor` says about the fast path. Packets have the ordinary path too, so a link that it skips is no fault.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use nodeweir_kernel::bpf::Delivery;

use super::assurance::Assurance;
use super::old_sysctls;
use crate::declaration::examination::{Assessment, fault, ok, warning};
use crate::runtime::remedy;

/// `None` until an agent has started the feature.
pub type Observed = Arc<Mutex<Option<Availability>>>;

#[derive(Clone)]
pub enum Availability {
    /// No agent runs, and the kernel takes the programs.
    Possible,
    Unavailable {
        cause: String,
        remedy: &'static str,
    },
    On(Coverage),
}

impl Availability {
    pub fn after(error: &anyhow::Error) -> Self {
        Self::Unavailable { cause: format!("{error:#}"), remedy: remedy::of(error) }
    }
}

/// Why a link lacks the programs.
#[derive(Clone, Copy)]
pub struct Hindrance {
    pub reason: &'static str,
    pub fix: &'static str,
}

impl Hindrance {
    pub const NOT_ETHERNET: Self = Self {
        reason: "is not Ethernet",
        fix: "the fast path needs Ethernet, so traffic on that link takes the ordinary path; use another uplink, or \
              pass --fast-path=false (the chart's podNetwork.fastPath)",
    };
    pub const INGRESS_QDISC: Self = Self {
        reason: "has an ingress qdisc, and so no room for clsact",
        fix: "use a clsact qdisc in place of the ingress qdisc",
    };
}

#[derive(Clone, Default)]
pub struct Coverage {
    pub attached: usize,
    /// The uplinks that are bridges, or lie on one.
    pub bridges: Vec<String>,
    /// The node encrypts, and some other Node does not yet.
    pub awaits_encryption: bool,
    /// For each other link that lacks the programs, what is the matter and its fix.
    pub passed_over: Vec<(String, &'static str)>,
}

pub fn assess(availability: &Availability, assurance: &Assurance) -> Result<Assessment> {
    match availability {
        Availability::Unavailable { cause, remedy } => fault(
            format!("off, so packets take the ordinary path: {cause}"),
            &format!("{remedy}; or pass --fast-path=false (the chart's podNetwork.fastPath)"),
        ),
        Availability::On(Coverage { passed_over, .. }) if !passed_over.is_empty() => {
            let (matters, fixes): (Vec<_>, BTreeSet<_>) = passed_over.iter().cloned().unzip();
            warning(format!("off on some links: {}", matters.join("; ")), &Vec::from_iter(fixes).join("; "))
        }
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
