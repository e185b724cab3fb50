//! Brings the API server's news to the planner.

use std::sync::Arc;
use std::time::Duration;

use nodeweir_model::policy::Planner;
use nodeweir_model::services::Name;

use super::Enforcer;
use crate::agent::Agent;
use crate::api::{TimedSlice, Update};
use crate::options::Flags;
use crate::worker::{Backoff, Complaint, Due, Worker};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Pods,
    Namespaces,
    Policies,
    DnsService,
    DnsSlices,
}

impl Source {
    pub fn needed(flags: &Flags) -> Vec<Self> {
        let dns = [Self::DnsService, Self::DnsSlices].into_iter().filter(|_| flags.dns.is_on());
        [Self::Pods, Self::Namespaces, Self::Policies].into_iter().chain(dns).collect()
    }

    pub fn watch(self, agent: &Arc<Agent>, worker: &Worker<Enforcer>) {
        let (api, dns) = (&agent.api, &agent.options.flags.dns.cluster_dns_service);
        match self {
            Self::Pods => api.watch_pods(self.feed(worker, Planner::set_pod)),
            Self::Namespaces => api.watch_namespaces(self.feed(worker, |planner, name, namespace| match namespace {
                Some(_) => planner.set_namespace(name.name(), namespace),
                None => planner.forget_namespace(name.name()),
            })),
            Self::Policies => {
                let (agent, told) = (agent.clone(), worker.clone());
                api.watch_policies(self.feed(worker, move |planner, name, policy| match policy {
                    Some(policy) => planner.set_policy(name, policy),
                    None if planner.delete_policy(&name) => {
                        drop(agent.runtime.spawn(settle(agent.clone(), told, name)))
                    }
                    None => planner.settle_policy(&name, false),
                }));
            }
            Self::DnsService => {
                api.watch_service(
                    dns,
                    self.feed(worker, |planner, _, service| planner.cluster_dns.set_service(service)),
                );
            }
            Self::DnsSlices => {
                let set = |planner: &mut Planner, name, timed: Option<TimedSlice>| {
                    planner.cluster_dns.set_slice(name, timed.map(|timed| timed.slice));
                };
                api.watch_slices_of(dns, self.feed(worker, set));
            }
        }
    }

    fn feed<T: Send + 'static, F>(self, worker: &Worker<Enforcer>, set: F) -> impl FnMut(Update<T>) + Send + use<T, F>
    where
        F: FnOnce(&mut Planner, Name, Option<T>) + Clone + Send + 'static,
    {
        let worker = worker.clone();
        move |update| {
            let set = set.clone();
            worker.tell(move |enforcer| {
                match update {
                    Update::Set(name, object) => set(&mut enforcer.planner, name, object),
                    Update::Listed => enforcer.unlisted.retain(|&source| source != self),
                }
                Due::NOW
            });
        }
    }
}

/// Lifts a deleted policy once it is known that its namespace is not being deleted too.
async fn settle(agent: Arc<Agent>, worker: Worker<Enforcer>, policy: Name) {
    let (mut backoff, mut complaint) = (Backoff::up_to(Duration::from_secs(4)), Complaint::default());
    let terminating = loop {
        match agent.api.is_terminating(policy.namespace()).await {
            Ok(terminating) => break terminating,
            Err(error) if complaint.is_new("") => {
                tracing::warn!(%policy, "a deleted policy stays in force until its namespace can be read: {error:#}")
            }
            Err(_) => {}
        }
        tokio::time::sleep(backoff.fail()).await;
    };
    worker.tell(move |this| {
        this.planner.settle_policy(&policy, terminating);
        Due::NOW
    });
}
