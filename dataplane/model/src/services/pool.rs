//! The elements of the Service ports that have a scheduler or affinity.
//!
//! A frontend leads to its port's number, a slot of that port to a tag, and the tag to an endpoint. An affinity record
//! holds a tag, and so means nothing once its endpoint has left. The records outlive the agent, so every version must
//! derive the same numbers and tags.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use sha2::{Digest as _, Sha256};

use super::diff::refill;
use super::hashing::{Table, fingerprints};
use super::numbers::Numbers;
use super::{Diff, Element, Name, Policy, PortNumber, PortPlan, Tag};
use crate::Protocol;

/// A port's endpoints under one policy.
#[derive(Debug, Default)]
struct Pool {
    slots: Arc<[Tag]>,
    /// Sorted.
    members: Box<[(Tag, SocketAddr)]>,
}

impl Pool {
    fn next(&self, plan: &PortPlan, policy: Policy) -> Self {
        let endpoints = if plan.uses(policy) { plan.endpoints(policy) } else { &[] };
        let tags = fingerprints(endpoints.iter().map(|it| (it.ip(), it.port())), |bits| Tag(bits as u32));
        let mut members: Box<[_]> = tags.iter().copied().zip(endpoints.iter().copied()).collect();
        members.sort_unstable();
        let slots = match plan.scheduler.hashes() {
            true => Table::of(endpoints).0.into_iter().map(|owner| tags[owner as usize]).collect(),
            false => refill(&self.slots, &members.iter().map(|member| member.0).collect()),
        };
        Self { slots, members }
    }

    fn compare(&self, after: &Self, (port, protocol): (PortNumber, Protocol), policy: Policy, diff: &mut Diff) {
        diff.compare(&self.slots, &after.slots, |index, tag| Element::Slot { port, policy, index, tag });
        for (these, those, out) in [(self, after, &mut diff.removed), (after, self, &mut diff.added)] {
            let differing = these.members.iter().filter(|member| those.members.binary_search(member).is_err());
            out.extend(differing.map(|&(tag, endpoint)| Element::Member { port, protocol, policy, tag, endpoint }));
        }
    }
}

#[derive(Debug)]
struct Port {
    number: PortNumber,
    protocol: Protocol,
    frontends: u32,
    /// What the pools were last filled from.
    plan: Option<Arc<PortPlan>>,
    pools: [Pool; 2],
}

impl Port {
    fn fill(&mut self, plan: Option<&Arc<PortPlan>>, diff: &mut Diff) {
        for (policy, pool) in Policy::ALL.into_iter().zip(&mut self.pools) {
            let next = plan.map(|plan| pool.next(plan, policy)).unwrap_or_default();
            pool.compare(&next, (self.number, self.protocol), policy, diff);
            *pool = next;
        }
        self.plan = plan.cloned();
    }
}

#[derive(Debug, Default)]
pub(super) struct Pools {
    ports: HashMap<Key, Box<Port>>,
    numbers: Numbers<Key>,
}

type Key = (Name, Protocol, u16);

fn key(plan: &PortPlan) -> Key {
    (plan.service.clone(), plan.protocol, plan.port)
}

impl Pools {
    /// Call for each frontend. It updates the pools once for each new plan, however many frontends have that.
    pub fn hold(&mut self, plan: &Arc<PortPlan>, diff: &mut Diff) -> PortNumber {
        let port = self.ports.entry(key(plan)).or_insert_with_key(|key| {
            let hash = Sha256::digest(format!("{} {}/{}", plan.service, plan.port, plan.protocol));
            let number = self.numbers.give(key, || u32::from_be_bytes(std::array::from_fn(|at| hash[at])));
            Box::new(Port {
                number: PortNumber(number),
                protocol: plan.protocol,
                frontends: 0,
                plan: None,
                pools: Default::default(),
            })
        });
        port.frontends += 1;
        if !port.plan.as_ref().is_some_and(|old| Arc::ptr_eq(old, plan)) {
            port.fill(Some(plan), diff);
        }
        port.number
    }

    pub fn release(&mut self, plan: &PortPlan, diff: &mut Diff) {
        let Some(port) = self.ports.get_mut(&key(plan)) else { return };
        port.frontends -= 1;
        if port.frontends == 0 {
            port.fill(None, diff);
            self.numbers.take_back(&key(plan));
            self.ports.remove(&key(plan));
        }
    }

    pub fn elements(&self, plan: &PortPlan) -> Vec<Element> {
        let mut diff = Diff::default();
        if let Some(port) = self.ports.get(&key(plan)) {
            for (policy, pool) in Policy::ALL.into_iter().zip(&port.pools) {
                Pool::default().compare(pool, (port.number, port.protocol), policy, &mut diff);
            }
        }
        diff.added
    }

    /// The endpoints of all ports that have affinity.
    pub fn sticky_members(&self) -> impl Iterator<Item = (&PortPlan, PortNumber, Tag, SocketAddr)> {
        let ports = self.ports.values().filter_map(|port| Some((port, port.plan.as_deref()?)));
        ports.filter(|(_, plan)| plan.affinity_seconds.is_some()).flat_map(|(port, plan)| {
            let members = port.pools.iter().flat_map(|pool| &pool.members);
            members.map(move |&(tag, endpoint)| (plan, port.number, tag, endpoint))
        })
    }
}
