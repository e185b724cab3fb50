//! Joins pods with their claims, and feeds the planner of each class that this node has a NIC of.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use super::input::{ClassName, LocalNic, NicId, NicPolicy, PeerNic};
use super::network::{Network, NicSubject};
use crate::directory::{Namespace, Pod, PodScope};
use crate::drops::FlowEvent;
use crate::policy::{Connection, Decision, Direction, Gate, Mode, Planner, PolicyChanges};
use crate::services::Name;
use crate::{Family, Protocol, Refusal};

#[derive(Debug, Default)]
pub struct NicPlanner {
    namespaces: HashMap<Box<str>, Namespace>,
    policies: BTreeMap<Name, NicPolicy>,
    /// By the claim's name.
    peers: HashMap<Name, Arc<[PeerNic]>>,
    claims_of_pods: HashMap<Name, BTreeSet<Name>>,
    networks: BTreeMap<ClassName, Network>,
    /// The pods that the networks must get anew.
    stale_pods: HashSet<Name>,
    /// How many subjects have been given out.
    subjects: u32,
}

/// Inputs.
impl NicPlanner {
    pub fn set_namespace(&mut self, name: &str, namespace: Option<Namespace>) {
        for Network { planner, .. } in self.networks.values_mut() {
            match &namespace {
                Some(_) => planner.set_namespace(name, namespace.clone()),
                None => planner.forget_namespace(name),
            }
        }
        match namespace {
            Some(namespace) => self.namespaces.insert(name.into(), namespace),
            None => self.namespaces.remove(name),
        };
    }

    pub fn set_policy(&mut self, name: Name, new: NicPolicy) {
        for (class, Network { planner, .. }) in &mut self.networks {
            if new.classes.contains(class) {
                planner.set_policy(name.clone(), new.policy.clone());
            } else {
                planner.delete_policy(&name);
                planner.settle_policy(&name);
            }
        }
        self.policies.insert(name, new);
    }

    /// As [`Planner::delete_policy`], so [`settle_policy`](Self::settle_policy) must follow.
    pub fn delete_policy(&mut self, name: &Name) -> bool {
        self.policies.remove(name);
        self.networks.values_mut().fold(false, |selects, it| it.planner.delete_policy(name) | selects)
    }

    pub fn note_terminating(&mut self, namespace: &str) {
        self.networks.values_mut().for_each(|it| it.planner.note_terminating(namespace));
    }

    pub fn settle_policy(&mut self, name: &Name) {
        self.networks.values_mut().for_each(|it| it.planner.settle_policy(name));
    }

    /// Returns whether that needs a new plan.
    pub fn set_claim(&mut self, claim: Name, nics: Arc<[PeerNic]>) -> bool {
        let old = self.peers.remove(&claim).unwrap_or_default();
        for pod in old.iter().map(|nic| &nic.holder.pod) {
            if self.claims_of_pods.get_mut(pod).is_some_and(|claims| claims.remove(&claim) && claims.is_empty()) {
                self.claims_of_pods.remove(pod);
            }
        }
        for nic in nics.iter() {
            self.claims_of_pods.entry(nic.holder.pod.clone()).or_default().insert(claim.clone());
        }
        let matters = old != nics && old.iter().chain(&*nics).any(|nic| self.networks.contains_key(&nic.class));
        if matters {
            self.stale_pods.extend(old.iter().chain(&*nics).map(|nic| nic.holder.pod.clone()));
        }
        if !nics.is_empty() {
            self.peers.insert(claim, nics);
        }
        matters
    }

    /// Call when a pod has changed. Returns whether that needs a new plan.
    pub fn touch_pod(&mut self, pod: &Name) -> bool {
        let matters = self.nics_of(pod).any(|nic| self.networks.contains_key(&nic.class))
            || self.networks.values().any(|network| network.has_nic_of(pod));
        if matters {
            self.stale_pods.insert(pod.clone());
        }
        matters
    }

    pub fn set_local_nics(&mut self, nics: Vec<LocalNic>) {
        let mut by_class = BTreeMap::<ClassName, BTreeMap<_, _>>::new();
        for nic in nics {
            let known = self.find(&nic.id).filter(|(_, old, _)| old.holder == nic.holder).map(|(.., subject)| subject);
            let subject = known.unwrap_or_else(|| {
                self.subjects = self.subjects.wrapping_add(1);
                NicSubject(self.subjects)
            });
            by_class.entry(nic.class.clone()).or_default().insert(nic.id.clone(), (nic, subject));
        }
        self.networks.retain(|class, _| by_class.contains_key(class));
        for (class, nics) in by_class {
            let mut network = self.networks.remove(&class).unwrap_or_else(|| self.new_network(&class));
            if network.nics != nics {
                self.stale_pods.extend(network.nics.values().chain(nics.values()).map(|it| it.0.holder.pod.clone()));
                network.set_nics(nics);
            }
            self.networks.insert(class, network);
        }
    }

    fn new_network(&mut self, class: &ClassName) -> Network {
        let mut network = Network::default();
        for (name, namespace) in &self.namespaces {
            network.planner.set_namespace(name, Some(namespace.clone()));
        }
        for (name, it) in self.policies.iter().filter(|(_, it)| it.classes.contains(class)) {
            network.planner.set_policy(name.clone(), it.policy.clone());
        }
        self.stale_pods.extend(self.claims_of_pods.keys().cloned());
        network
    }

    /// Reads the pods that have changed. Call before [`needs`](Self::needs) and [`plan`](Self::plan).
    pub fn read_pods(&mut self, directory: impl Fn(&Name) -> Option<Arc<Pod>>) {
        for name in std::mem::take(&mut self.stale_pods) {
            let pod = directory(&name);
            let is_its_own = |nic: &&PeerNic| pod.as_ref().is_some_and(|pod| nic.holder.uid.as_ref() == Some(&pod.uid));
            let nics: Vec<PeerNic> = self.nics_of(&name).filter(is_its_own).cloned().collect();
            for (class, network) in &mut self.networks {
                let on_class = nics.iter().filter(|nic| nic.class == *class);
                let addresses: BTreeSet<IpAddr> = on_class.flat_map(|nic| nic.addresses.iter().copied()).collect();
                let member = pod.as_ref().filter(|_| !addresses.is_empty() || network.has_nic_of(&name));
                let seen = member.map(|pod| Pod { addresses: addresses.into_iter().collect(), ..Pod::clone(pod) });
                network.set_pod(&name, seen.map(Arc::new));
            }
        }
    }

    /// As [`Planner::inherit`], for a NIC that the previous agent had isolated.
    pub fn inherit(&mut self, id: &NicId, direction: Direction) {
        for Network { planner, nics, inherited, .. } in self.networks.values_mut() {
            if let Some((_, subject)) = nics.get(id) {
                inherited.push(*subject);
                planner.inherit(Family::ALL.map(|family| (direction, subject.address(family))));
            }
        }
    }

    fn nics_of(&self, pod: &Name) -> impl Iterator<Item = &PeerNic> {
        self.claims_of_pods.get(pod).into_iter().flatten().flat_map(|claim| self.peers[claim].iter())
    }
}

/// Planning.
impl NicPlanner {
    /// The other nodes' pods that the local NICs' policies can match.
    pub fn needs(&self) -> BTreeSet<PodScope> {
        let mut all = BTreeSet::new();
        for Network { planner, .. } in self.networks.values() {
            let needs = planner.needs(planner.local_namespaces().into_iter(), &[]);
            all.extend(needs.into_values().flat_map(|it| it.of_policies));
        }
        all
    }

    pub fn plan(&mut self) -> BTreeMap<ClassName, PolicyChanges> {
        let plan = |(class, network): (&ClassName, &mut Network)| {
            network.allow_unseen_pods();
            (class.clone(), network.planner.plan())
        };
        self.networks.iter_mut().map(plan).collect()
    }
}

/// What holds as of the last plan.
impl NicPlanner {
    pub fn find(&self, id: &NicId) -> Option<(&Planner, &LocalNic, NicSubject)> {
        let network = self.networks.values().find(|network| network.nics.contains_key(id))?;
        network.nics.get(id).map(|(nic, subject)| (&network.planner, nic, *subject))
    }

    pub fn local_nics(&self) -> impl Iterator<Item = &LocalNic> {
        self.networks.values().flat_map(|network| network.nics.values()).map(|(nic, _)| nic)
    }

    /// Whether the plan has what the NIC needs to come up.
    pub fn has_planned(&self, id: &NicId) -> bool {
        self.find(id).is_some_and(|(planner, _, subject)| planner.has_planned(subject.address(Family::V4)))
    }

    pub fn isolates(&self, id: &NicId, direction: Direction) -> bool {
        let path = Gate::from(direction).path;
        self.find(id).is_some_and(|(planner, _, subject)| planner.has_subject(path, subject.address(Family::V4)))
    }

    pub fn refusals(&self) -> Vec<Refusal> {
        let all = self.networks.values().flat_map(|network| network.planner.refusals());
        let by_policy: BTreeMap<Name, Refusal> = all.map(|it| (it.object.clone(), it)).collect();
        by_policy.into_values().collect()
    }

    /// The pod whose claim shows the address, on any class. It searches all claims.
    pub fn holder_of(&self, ip: IpAddr) -> Option<&Name> {
        self.peers.values().flat_map(|nics| nics.iter()).find(|it| it.addresses.contains(&ip)).map(|it| &it.holder.pod)
    }

    /// What the NIC's policies make of a flow, or `None` if they have no say.
    pub fn judge(&self, id: &NicId, direction: Direction, mode: Mode, flow: FlowEvent) -> Option<Decision> {
        let (planner, nic, subject) = self.find(id)?;
        let own = |ip: IpAddr| if nic.addresses.contains(&ip) { ip } else { subject.address(Family::of(ip)) };
        let mut client = flow.client.ip();
        let mut server = flow.server;
        match direction {
            Direction::Ingress => server.set_ip(own(server.ip())),
            Direction::Egress => client = own(client),
        }
        let gate = Gate { mode, ..direction.into() };
        let now = Instant::now();
        match Protocol::from_number(flow.protocol).filter(|_| server.port() != 0) {
            Some(protocol) => planner.judge(gate, Connection { client, server, protocol }, now),
            None => planner.judge_portless(gate, client, server.ip(), now),
        }
    }
}
