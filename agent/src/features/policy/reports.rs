//! What operators see of the policies: Events, `status` and the metrics.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use nodeweir_kernel::Nftables;
use nodeweir_kernel::policy::PolicyTable;
use nodeweir_link::packet_path;
use nodeweir_model::Refusal;
use nodeweir_model::policy::{Direction, Mode, Planner, PolicySummary, SharedLearnt};
use nodeweir_model::services::Name;
use serde::Serialize;

use crate::declaration::Row;
use crate::runtime::Runtime;
use crate::runtime::metrics::Sample;
use crate::runtime::threads::lock;
use crate::sources::Readiness;
use crate::sources::api::{Events, Refusals, RefusedKind};
use crate::sources::facts::{ClusterDenials, Fact};

const NETWORK_POLICY: RefusedKind = RefusedKind {
    api_version: "networking.k8s.io/v1",
    name: "NetworkPolicy",
    part: None,
    action: "ProgramPolicy",
    effect: "isolates its pods and allows nothing, unless it is only audited",
    metric: ("nodeweir_policy_refusals", "Times that a limit refused a NetworkPolicy"),
};

const CLUSTER_POLICY: RefusedKind = RefusedKind {
    api_version: "policy.networking.k8s.io/v1alpha2",
    name: "ClusterNetworkPolicy",
    part: None,
    action: "ProgramPolicy",
    effect: "is not in force as it is written",
    metric: (
        "nodeweir_cluster_policy_refusals",
        "Times that a ClusterNetworkPolicy was past a limit, or not understood",
    ),
};

/// The enforcer's end.
pub struct Reports {
    tenant_refusals: Refusals,
    cluster_refusals: Refusals,
    /// What we have not understood of each cluster policy.
    pub faults: BTreeMap<Name, String>,
    new_faults: Vec<Refusal>,
    cluster_denials: Fact<ClusterDenials>,
    pub counters: PolicyCounters,
}

impl Reports {
    pub fn new(runtime: &Runtime, events: Events, learnt: SharedLearnt, cluster_denials: Fact<ClusterDenials>) -> Self {
        let counters = PolicyCounters { nftables: runtime.nftables.clone(), policies: Arc::default(), learnt };
        let measured = counters.clone();
        runtime.metrics.on_scrape(move || measured.samples());
        let [tenant_refusals, cluster_refusals] =
            [NETWORK_POLICY, CLUSTER_POLICY].map(|kind| Refusals::new(kind, runtime, events.clone()));
        Self {
            tenant_refusals,
            cluster_refusals,
            faults: BTreeMap::new(),
            new_faults: Vec::new(),
            cluster_denials,
            counters,
        }
    }

    pub fn set_fault(&mut self, policy: &Name, fault: Option<String>) {
        let old = self.faults.remove(policy);
        self.new_faults.retain(|it| it.object != *policy || old == fault);
        let Some(cause) = fault else { return };
        if old.as_ref() != Some(&cause) {
            self.new_faults.push(Refusal { object: policy.clone(), cause: cause.clone() });
        }
        self.faults.insert(policy.clone(), cause);
    }

    /// Call after each plan, with its `new` refusals.
    pub fn update(&mut self, planner: &Planner, new: &[Refusal]) {
        let (mut of_cluster, of_tenants): (Vec<_>, Vec<_>) =
            new.iter().cloned().partition(|refusal| refusal.object.namespace().is_empty());
        self.tenant_refusals.report(&of_tenants, planner.refusals());
        of_cluster.append(&mut self.new_faults);
        let mut all = self.faults.clone();
        all.extend(planner.cluster_refusals().map(|it| (it.object, it.cause)));
        self.cluster_refusals.report(&of_cluster, all.into_iter().map(|(object, cause)| Refusal { object, cause }));
        *lock(&self.counters.policies) = planner.summaries();
        self.cluster_denials.publish(planner.under_cluster_denials().into(), Readiness::Ready);
    }
}

/// The readers' end, which never waits for the enforcer. Reading blocks.
#[derive(Clone)]
pub struct PolicyCounters {
    nftables: Nftables,
    policies: Arc<Mutex<Vec<PolicySummary>>>,
    learnt: SharedLearnt,
}

impl PolicyCounters {
    pub fn statuses(&self) -> Vec<PolicyStatus> {
        let status = |policy: PolicySummary| PolicyStatus {
            kind: policy.tier.kind(),
            name: policy.name.to_string(),
            tier: policy.tier.name(),
            priority: policy.priority,
            mode: policy.mode.name(),
            pods: policy.pods,
            would_drop: self.audited_drops(&policy).map(|counts| counts.iter().sum()),
        };
        let policies = lock(&self.policies).clone();
        policies.into_iter().map(status).collect()
    }

    /// For each [`Direction`], or `None` for an enforced policy.
    fn audited_drops(&self, policy: &PolicySummary) -> Option<[u64; 2]> {
        let count = |direction| {
            let read = |family| PolicyTable::audited_drops(&self.nftables, family, direction, &policy.name).ok();
            packet_path::families().filter_map(read).sum()
        };
        (policy.mode == Mode::Audit).then(|| Direction::ALL.map(count))
    }

    fn samples(&self) -> Vec<Sample> {
        let mut samples = Sample::per_family(&Direction::ALL, |family, direction| {
            let count = PolicyTable::drops(&self.nftables, family, direction).ok()?;
            let sample = Sample::counter("policy_dropped_packets", "Packets that policies forbid", count);
            Some(sample.by("ip_family", family.name()).by("direction", direction.name()))
        });
        let policies = lock(&self.policies).clone();
        let records = self.learnt.lock().count() as u64;
        let evictions = self.learnt.lock().evictions;
        for policy @ PolicySummary { name, tier, .. } in &policies {
            for (direction, count) in Direction::ALL.into_iter().zip(self.audited_drops(policy).into_iter().flatten()) {
                let sample =
                    Sample::counter("policy_audited_packets", "Packets that an audited policy would drop", count);
                let sample = sample.by("kind", tier.kind()).by("namespace", name.namespace()).by("name", name.name());
                samples.push(sample.by("direction", direction.name()));
            }
        }
        samples.extend([
            Sample::gauge("learnt_addresses", "Addresses that pods hold for domain names", records),
            Sample::counter("learnt_address_evictions", "Addresses that a pod lost early, at its limit", evictions),
        ]);
        samples
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PolicyStatus {
    kind: &'static str,
    name: String,
    tier: &'static str,
    priority: Option<i64>,
    mode: &'static str,
    /// On this node.
    pods: usize,
    /// Packets, for an audited policy.
    would_drop: Option<u64>,
}

impl Row for PolicyStatus {
    const HEADINGS: &[&str] = &["POLICY", "TIER", "PRIORITY", "MODE", "PODS", "WOULD DROP"];

    fn cells(&self) -> Vec<String> {
        let [priority, would_drop] = [self.priority.map(|it| it.to_string()), self.would_drop.map(|it| it.to_string())]
            .map(|text| text.unwrap_or_else(|| "-".into()));
        vec![self.name.clone(), self.tier.into(), priority, self.mode.into(), self.pods.to_string(), would_drop]
    }
}
