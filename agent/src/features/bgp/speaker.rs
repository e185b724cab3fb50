//! Starts, instructs and ends a task for each session. They share a thread of their own, so that no long list from the
//! API server can hold up a BFD packet, and no router can hold up a watch.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use futures_util::future::join_all;
use nodeweir_link::Change;
use nodeweir_model::bgp::{Carriage, Introduction, Notification, Offer, Peer, Phase};
use nodeweir_model::{Family, IPV6_LINK_LOCAL, PerFamily};
use tokio::runtime::{Builder, Handle};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::assignment::{Condition, Identity, OnChange, Order, Parting, SharedCondition, Terms};
use super::connection;
use super::plan::Plan;
use crate::runtime::{Inputs, threads};
use crate::sources::Sources;

pub struct Speaker {
    node_name: String,
    restart_time: Duration,
    /// The thread starts with the first session.
    tasks: Option<Handle>,
    sessions: BTreeMap<Identity, RunningSession>,
    /// Tasks that may still be taking their leave.
    leaving: BTreeMap<Identity, JoinHandle<()>>,
    address_changes: watch::Receiver<()>,
    on_change: OnChange,
    has_parted: bool,
}

struct RunningSession {
    orders: watch::Sender<Order>,
    condition: SharedCondition,
    task: JoinHandle<()>,
}

impl Speaker {
    pub fn new(node_name: &str, restart_time: Duration, on_change: OnChange, sources: &Sources) -> Self {
        let (changes, address_changes) = watch::channel(());
        sources.on_link_change(move |change| match change {
            Change::Address(address) if !IPV6_LINK_LOCAL.contains(&address.net) => changes.send_replace(()),
            Change::Unknown => changes.send_replace(()),
            _ => {}
        });
        Self {
            node_name: node_name.into(),
            restart_time,
            tasks: None,
            sessions: BTreeMap::new(),
            leaving: BTreeMap::new(),
            address_changes,
            on_change,
            has_parted: false,
        }
    }

    /// `inputs` says whether the plan comes from complete lists.
    pub fn follow(&mut self, plan: &Plan, inputs: Inputs) -> Result<()> {
        if self.has_parted {
            return Ok(());
        }
        let wanted = BTreeMap::from_iter(plan.peers.values().map(|planned| (Identity::of(&planned.peer), planned)));
        self.end(|identity| !wanted.contains_key(identity), Parting::Leave(Notification::DECONFIGURED));
        let introduction = Introduction {
            identifier: plan.identifier(&self.node_name),
            restart_seconds: self.restart_time.as_secs() as u16,
        };
        for (identity, planned) in wanted {
            let terms = Terms { peer: planned.peer.clone(), introduction, node_addresses: plan.node_addresses.clone() };
            let offer = Offer { routes: plan.routes_for(planned), is_complete: inputs != Inputs::Incomplete };
            let order = Order::Speak(terms, offer);
            match self.sessions.get(&identity) {
                Some(session) if *session.orders.borrow() == order => {}
                Some(session) => _ = session.orders.send_replace(order),
                None => self.begin(identity, order)?,
            }
        }
        Ok(())
    }

    pub fn condition(&self, peer: &Peer) -> Option<SharedCondition> {
        self.sessions.get(&Identity::of(peer)).map(|session| session.condition.clone())
    }

    /// By family, whether an established session carries it. `None` at the exit, when the routers keep our routes.
    pub fn carriage(&self) -> Option<PerFamily<bool>> {
        (!self.has_parted).then(|| PerFamily::from_fn(|family| self.carries(family)))
    }

    fn carries(&self, family: Family) -> bool {
        self.sessions.values().any(|session| match &threads::lock(&session.condition).phase {
            Some(Phase::Established { carriage, .. }) => matches!(carriage[family], Carriage::Through(_)),
            _ => false,
        })
    }

    /// No session starts after this. The future ends when the last one has.
    pub fn part(&mut self, parting: Parting) -> impl Future<Output = ()> + Send + use<> {
        self.has_parted = true;
        self.end(|_| true, parting);
        let tasks = std::mem::take(&mut self.leaving);
        async { _ = join_all(tasks.into_values()).await }
    }

    fn begin(&mut self, identity: Identity, order: Order) -> Result<()> {
        let tasks = match &self.tasks {
            Some(tasks) => tasks,
            None => self.tasks.insert(start_thread()?),
        };
        let (orders, inbox) = watch::channel(order);
        let condition = Arc::new(Mutex::new(Condition::new()));
        let run = connection::run(
            inbox,
            self.address_changes.clone(),
            condition.clone(),
            self.on_change.clone(),
            self.restart_time,
        );
        // The router may take one of these for the same neighbour.
        let predecessors = self.leaving.extract_if(.., |earlier, _| earlier.router == identity.router);
        let predecessors = join_all(predecessors.map(|(_, task)| task));
        let task = tasks.spawn(async move {
            predecessors.await;
            run.await;
        });
        self.sessions.insert(identity, RunningSession { orders, condition, task });
        Ok(())
    }

    fn end(&mut self, is_unwanted: impl Fn(&Identity) -> bool, parting: Parting) {
        self.leaving.retain(|_, task| !task.is_finished());
        for (identity, session) in self.sessions.extract_if(.., |identity, _| is_unwanted(identity)) {
            session.orders.send_replace(Order::Part(parting.clone()));
            self.leaving.insert(identity, session.task);
        }
    }
}

fn start_thread() -> Result<Handle> {
    let runtime = Builder::new_current_thread().enable_io().enable_time().build()?;
    let tasks = runtime.handle().clone();
    threads::spawn("bgp-speaker", move || {
        // BFD must not wait behind the agent's planning. Without the right to this, it takes its turn.
        let _ = rustix::process::nice(-10);
        runtime.block_on(std::future::pending())
    })?;
    Ok(tasks)
}
