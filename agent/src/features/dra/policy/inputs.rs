//! Brings the API server's objects to the enforcer.

use nodeweir_model::policy::NicPolicy;
use nodeweir_model::services::Name;
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::api;
use super::enforcer::Enforcer;
use crate::declaration::Examination;
use crate::declaration::examination::Ignored;
use crate::features::dra::api::reservations;
use crate::options::Options;
use crate::runtime::{Due, Worker};
use crate::sources::Sources;
use crate::sources::api::policies::{AuditAnnotation, is_terminating};
use crate::sources::api::{Need, ResourceKind, objects, queries};

pub fn follow(need: watch::Receiver<Need>, sources: &Sources, enforcer: &Worker<Enforcer>) {
    let now_if = |is_needed: bool| if is_needed { Due::NOW } else { Due::Never };
    sources.follow_pods(
        enforcer,
        |this, change| {
            if this.planner.touch_pod(&change.name) { Due::NOW } else { Due::Never }
        },
    );
    sources.follow(queries::namespaces(), enforcer, move |this: &mut Enforcer, name, namespace| {
        this.planner.set_namespace(name.name(), namespace);
        now_if(this.has_nics())
    });
    sources.follow(reservations().once_needed(need.clone()), enforcer, move |this: &mut Enforcer, name, claim| {
        now_if(this.planner.set_claim(name, claim.map(|it| it.nics).unwrap_or_default()))
    });

    let audit = sources.facts.policy_audit.get().unwrap_or(AuditAnnotation::Ignored);
    let client = sources.api.client.clone();
    let worker = enforcer.clone();
    let tasks = Handle::current();
    let set_policy = move |this: &mut Enforcer, name: Name, policy: Option<NicPolicy>| {
        match policy {
            Some(policy) => this.planner.set_policy(name, policy),
            None if this.planner.delete_policy(&name) => {
                drop(tasks.spawn(settle(client.clone(), worker.clone(), name)))
            }
            None => this.planner.settle_policy(&name),
        }
        now_if(this.has_nics())
    };
    sources.follow(api::policies(audit).once_needed(need), enforcer, set_policy);
}

/// Stops enforcing a deleted policy, unless its namespace is going too.
async fn settle(client: kube::Client, worker: Worker<Enforcer>, policy: Name) {
    let is_terminating = is_terminating(client, &policy).await;
    worker.tell(move |Enforcer { planner, .. }| {
        if is_terminating {
            planner.note_terminating(policy.namespace());
        }
        planner.settle_policy(&policy);
        Due::NOW
    });
}

pub fn examine(options: &Options, examination: &mut Examination) {
    examination.must_list(queries::local_pods(&options.node_name));
    examination.must_list(queries::namespaces());
    examination.must_list(api::policies(AuditAnnotation::Ignored));
}

pub fn examine_while_off(examination: &mut Examination) {
    examination.ignored.push(Ignored {
        check: "unenforced-nic-policies",
        kinds: vec![ResourceKind::of::<objects::MultiNetworkPolicy>()],
        fix: "pass --dra-policy (the chart's dra.policy), unless they are only for Multus's networks",
    });
}
