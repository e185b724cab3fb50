//! Opens the addresses of DNS answers for the pods that have asked.
//!
//! It has a thread of its own, since a pod waits for each answer, and the enforcer may be planning a large policy.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nodeweir_kernel::{Nftables, policy as table};
use nodeweir_link::packet_path;
use nodeweir_model::policy::{Learnt, Record, Resolution, SharedLearnt};

use super::enforcer::Enforcer;
use super::forwarder::PendingDnsAnswer;
use super::open_connections::OpenConnections;
use crate::runtime::{Due, Inputs, Pace, Progress, Reconciler, Runtime, Worker};

/// How often we look for expired records that nothing uses.
const SWEEP_PERIOD: Duration = Duration::from_secs(10);

pub struct Learner {
    learnt: SharedLearnt,
    /// How long a learnt address outlasts its TTL.
    grace: Duration,
    nftables: Nftables,
    enforcer: Worker<Enforcer>,
    open_connections: OpenConnections,
}

pub fn start(
    learnt: SharedLearnt,
    grace: Duration,
    enforcer: Worker<Enforcer>,
    runtime: &Runtime,
) -> Result<Worker<Learner>> {
    let (worker, pending) = runtime.worker("domain-names");
    let nftables = runtime.nftables.clone();
    pending.start(Learner { learnt, grace, nftables, enforcer, open_connections: OpenConnections::default() })?;
    Ok(worker)
}

impl Learner {
    /// Commits at once, and then lets the answer go to its pod.
    pub fn learn(&mut self, pending: PendingDnsAnswer) -> Due {
        let outcome = self.open_addresses(pending.asker, &pending.answer);
        let _ = pending.learnt.send(outcome);
        Due::Within(SWEEP_PERIOD)
    }

    fn open_addresses(&mut self, asker: IpAddr, answer: &[Resolution]) -> Result<()> {
        let is_short_of_room = self.learnt.lock().is_short_of_room(answer.len());
        if is_short_of_room {
            // Without a look, the limit may end an open connection. That is no reason to fail the answer.
            let _ = self.open_connections.look(&self.learnt);
        }
        self.write(|learnt| learnt.learn(asker, answer, Instant::now(), self.grace))
    }

    fn write(&self, change: impl FnOnce(&mut Learnt) -> Vec<Record>) -> Result<()> {
        let are_tables_loaded = || packet_path::families().all(|family| self.learnt.lock_tables()[family].is_some());
        if !are_tables_loaded() {
            // The forwarder starts in the sync that first loads them.
            self.enforcer.ask_blocking(|_| ())?;
            ensure!(are_tables_loaded(), "the policy table waits to be loaded");
        }
        let outcome = table::change_learnt(&self.nftables, &self.learnt, change);
        if outcome.is_err() {
            self.enforcer.tell(Enforcer::reload_tables);
        }
        Ok(outcome?)
    }

    /// Drops the expired records that no connection uses.
    fn sweep(&mut self) -> Result<()> {
        let now = Instant::now();
        let has_expired = self.learnt.lock().expired(now).next().is_some();
        if has_expired && self.open_connections.look(&self.learnt)? {
            self.write(|learnt| learnt.forget_expired(now))?;
        }
        Ok(())
    }
}

impl Reconciler for Learner {
    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        Ok(Progress::of([self.sweep()]))
    }

    fn pace(&self) -> Pace {
        if self.learnt.lock().count() > 0 { Pace::AgainIn(SWEEP_PERIOD) } else { Pace::Usual }
    }
}

#[tokio::test]
async fn an_answer_is_learnt_while_the_enforcer_is_busy() {
    use nodeweir_model::Family;
    use nodeweir_model::directory::{Namespace, Pod, Selector};
    use nodeweir_model::policy::{Action, ClusterPeer, ClusterPolicy, ClusterRule, Mode, Tier};
    use nodeweir_model::services::Name;

    let (_lab, runtime) = Runtime::in_lab();
    let (enforcer, pending) = runtime.worker("test");
    let mut state = Enforcer::in_lab(&runtime, &enforcer);
    let client = IpAddr::from([10, 0, 0, 2]);
    let server = IpAddr::from([192, 0, 2, 1]);
    let names = vec![ClusterPeer::Name("example.org".parse().unwrap())];
    let egress = vec![
        ClusterRule { name: None, action: Action::Accept, peers: Some(names), ports: None },
        ClusterRule::failing_closed(None, Action::Deny),
    ];
    let policy = ClusterPolicy {
        tier: Tier::Admin,
        priority: 0,
        mode: Mode::Enforce,
        namespaces: Selector::default(),
        pods: Selector::default(),
        rules: [Vec::new(), egress],
    };
    state.planner.set_cluster_policy(Name::new("", "names"), Some(policy));
    state.planner.set_namespace("default", Some(Namespace::default()));
    let pod = Pod { is_local: true, addresses: [client].into(), ..Pod::default() };
    state.planner.set_pod(Name::new("default", "client"), Some(pod));
    let learner = start(state.planner.learnt.clone(), Duration::ZERO, enforcer.clone(), &runtime).unwrap();
    pending.start(state).unwrap();
    enforcer.synced().await.unwrap();

    let (_release, released) = std::sync::mpsc::channel::<()>();
    enforcer.tell(move |_| Due::soon_if(released.recv().is_ok()));
    let answer = [Resolution { name: "example.org".parse().unwrap(), address: server, ttl: Duration::from_mins(5) }];
    let learnt = learner.ask(move |learner| learner.open_addresses(client, &answer));
    tokio::time::timeout(Duration::from_secs(40), learnt).await.expect("it waits for the enforcer").unwrap();
    let in_kernel = table::PolicyTable::installed(&runtime.nftables, Family::V4).unwrap().records;
    assert_eq!(Vec::from_iter(in_kernel.iter().map(|(record, _)| (record.client, record.server))), [(client, server)]);
}
