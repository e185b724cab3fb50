//! Brings the API server's objects and the local pods to the enforcer.

use std::sync::Arc;

use nodeweir_cni::Pool;
use nodeweir_link::{Change, Route, packet_path};
use nodeweir_model::Family;
use nodeweir_model::directory::{Namespace, Pod};
use nodeweir_model::policy::{self as model, NodeAliases, Prospect};
use nodeweir_model::services::Name;
use tokio::runtime::Handle;

use super::api::{self, ReadPolicy};
use super::backstop::PolicyBackstop;
use super::enforcer::Enforcer;
use super::memory::Stored;
use crate::declaration::Examination;
use crate::options::Options;
use crate::runtime::{Due, Worker};
use crate::sources::api::policies::{AuditAnnotation, is_terminating};
use crate::sources::api::{Node, queries};
use crate::sources::nodes::NodeChange;
use crate::sources::pods::PodChange;
use crate::sources::{SliceChange, Sources};

pub fn follow(
    options: &Options,
    audit: AuditAnnotation,
    stored: &Stored,
    sources: &Sources,
    enforcer: &Worker<Enforcer>,
) {
    sources.follow_fact(&sources.facts.pod_network, enforcer, Enforcer::set_pod_network);
    sources.follow_local_pods(enforcer, Enforcer::set_local_pods);
    sources.follow_pods(enforcer, change_pod);
    sources.follow(queries::namespaces(), enforcer, set_namespace);

    let client = sources.api.client.clone();
    let worker = enforcer.clone();
    let tasks = Handle::current();
    let set_policy = move |Enforcer { planner, .. }: &mut Enforcer, name: Name, policy| match policy {
        Some(policy) => planner.set_policy(name, policy),
        None if planner.delete_policy(&name) => drop(tasks.spawn(settle(client, worker, name))),
        None => planner.settle_policy(&name),
    };
    sources.follow(api::network_policies(audit), enforcer, move |enforcer: &mut Enforcer, name, policy| {
        let prospect = Prospect::of_policy(&name, policy.as_ref());
        let set_policy = set_policy.clone();
        enforcer.stage(prospect, move |enforcer| set_policy(enforcer, name, policy))
    });
    let cluster_policies = api::cluster_network_policies(stored.cluster_policies());
    sources.follow(cluster_policies, enforcer, |enforcer: &mut Enforcer, name: Name, read: Option<ReadPolicy>| {
        let policy = read.as_ref().and_then(|read| read.policy.clone());
        let prospect = Prospect::ClusterPolicy { name: name.clone(), policy };
        enforcer.stage(prospect, move |enforcer| set_cluster_policy(enforcer, name, read))
    });

    let own_name = options.node_name.clone();
    // Only in our own pod network do we know what each address of a Node's range is for.
    let has_pools = sources.facts.pod_network.is_published();
    sources.follow_nodes(enforcer, move |enforcer: &mut Enforcer, NodeChange { name, new, .. }| {
        let ranges = new.as_ref().filter(|_| has_pools).map_or(&[][..], |node| &node.peer.pod_ranges);
        let pools: Vec<Pool> = ranges.iter().filter_map(|&range| Pool::try_from(range).ok()).collect();
        // Until our agent has run on a Node, another plugin's pod may have the gateway's address.
        let aliases = new.as_ref().filter(|node| node.peer.on_link.is_some()).map(|node| aliases(node, &pools));
        let node = new.map(|node| model::Node {
            is_own: name.name() == own_name,
            created: node.peer.created,
            labels: node.labels.clone(),
            addresses: node.addresses.clone(),
            pod_addresses: pools.into_iter().map(Pool::pod_addresses).collect(),
        });
        Due::soon_if(enforcer.planner.set_aliases(name.name(), aliases) | enforcer.planner.set_node(name.name(), node))
    });

    let cluster_dns = options.flags.cluster_dns.service.clone();
    let service = queries::cluster_dns_service(&cluster_dns);
    sources.follow(service, enforcer, |enforcer: &mut Enforcer, _, service| {
        enforcer.planner.cluster_dns.set_service(service);
        Due::NOW
    });
    sources.follow_endpoints_of(cluster_dns.clone(), enforcer, move |enforcer, SliceChange { name, new, .. }| {
        let slice = new.map(|timed| timed.slice).filter(|slice| slice.service == cluster_dns);
        enforcer.planner.cluster_dns.set_slice(name, slice);
        Due::NOW
    });

    let worker = enforcer.clone();
    sources.on_link_change(move |change| match change {
        Change::Address(address) => {
            let family = Family::of(address.net.addr());
            if address.net.addr() == packet_path::forwarder(family).ip() {
                worker.tell(move |enforcer| enforcer.steering.check_address(family));
            }
        }
        &Change::Route(Route { destination, .. }) => {
            tell_backstop(&worker, move |backstop| backstop.forget_routes(|ip| destination.contains(&ip)));
        }
        Change::Link(_) => tell_backstop(&worker, PolicyBackstop::forget_links),
        Change::Unknown => {
            tell_backstop(&worker, |backstop| backstop.forget_routes(|_| true));
            tell_backstop(&worker, PolicyBackstop::forget_links);
        }
    });
}

/// Only new labels of a local pod wait. A new pod has no rules that could serve meanwhile.
fn change_pod(enforcer: &mut Enforcer, PodChange { name, old, new }: PodChange) -> Due {
    let is_local = |pod: &Option<Arc<Pod>>| pod.as_ref().is_some_and(|pod| pod.is_local);
    let local_labels = |pod: &Option<Arc<Pod>>| pod.as_ref().filter(|pod| pod.is_local).map(|pod| pod.labels.clone());
    let labels = local_labels(&new);
    let has_other_labels = local_labels(&old) != labels;
    if has_other_labels && is_local(&old) && is_local(&new) || enforcer.peers.backlog.holds_pod(&name) {
        let prospect = Prospect::LocalPod { name: name.clone(), labels };
        return enforcer.stage(prospect, move |enforcer| enforcer.planner.change_pod(name, old, new));
    }
    if has_other_labels {
        enforcer.peers.backlog.touch(Some(name.namespace()));
    }
    enforcer.planner.change_pod(name, old, new);
    Due::NOW
}

fn set_namespace(enforcer: &mut Enforcer, name: Name, namespace: Option<Namespace>) -> Due {
    let labels = namespace.as_ref().map(|it| it.labels.clone());
    let prospect = Prospect::Namespace { namespace: name.name().into(), labels };
    enforcer.stage(prospect, move |Enforcer { planner, .. }| match namespace {
        Some(_) => planner.set_namespace(name.name(), namespace),
        None => planner.forget_namespace(name.name()),
    })
}

/// An edit that we cannot read must not lift the policy's denials.
fn set_cluster_policy(enforcer: &mut Enforcer, name: Name, read: Option<ReadPolicy>) {
    let read = read.map(|new| match new.policy {
        Some(_) => new,
        None => match enforcer.memory.last_readable(&name, &new.object) {
            Some(earlier) => new.replaced_by(earlier),
            None => new,
        },
    });
    let readable = read.as_ref().filter(|read| read.policy.is_some());
    enforcer.memory.set_cluster_policy(name.clone(), readable.map(|read| read.object.clone()));
    enforcer.reports.set_fault(&name, read.as_ref().and_then(|read| read.fault.clone()));
    enforcer.planner.set_cluster_policy(name, read.and_then(|read| read.policy));
}

fn tell_backstop(enforcer: &Worker<Enforcer>, event: impl FnOnce(&mut PolicyBackstop) -> Due + Send + 'static) {
    enforcer.tell(|it| it.backstop.as_mut().map_or(Due::Never, event));
}

pub fn examine(options: &Options, examination: &mut Examination) {
    examination.must_list(queries::local_pods(&options.node_name));
    examination.must_list(queries::namespaces());
    examination.must_list(api::network_policies(AuditAnnotation::Ignored));
    examination.must_list(api::cluster_network_policies(Vec::new()));
    examination.must_list(queries::services());
    examination.must_list(queries::slices(&options.node_name));
}

fn aliases(node: &Node, pools: &[Pool]) -> NodeAliases {
    let pair = |gateway| Some((gateway, node.peer.address(Family::of(gateway))?));
    NodeAliases {
        created: node.peer.created,
        gateways: pools.iter().copied().map(Pool::gateway).filter_map(pair).collect(),
    }
}

/// Stops enforcing a deleted policy, once the API server confirms that its namespace is neither terminating nor gone.
async fn settle(client: kube::Client, worker: Worker<Enforcer>, policy: Name) {
    let terminating = is_terminating(client, &policy).await;
    worker.tell(move |enforcer| {
        if terminating {
            enforcer.planner.note_terminating(policy.namespace());
        }
        enforcer.planner.settle_policy(&policy);
        enforcer.peers.backlog.touch(Some(policy.namespace()));
        Due::NOW
    });
}
