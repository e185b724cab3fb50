//! The Service proxy.

mod explain;
mod facts;
mod health_checks;
mod listeners;
mod localhost;
mod sync;
mod table;

use std::sync::Arc;
use std::sync::mpsc::{self, Sender};

use ipnet::IpNet;
use nodeweir_link::{Change, sysctl};
use nodeweir_model::Family;
use nodeweir_model::services::Service;

use crate::agent::Agent;
use crate::api::{Node, TimedSlice, Update};
use crate::features::Feature;
use crate::worker;

const NAME: &str = "services";

enum Event {
    Service(Update<Service>),
    Slice(Update<TimedSlice>),
    Ranges(Update<Vec<IpNet>>),
    Node(Update<Node>),
    Addresses,
    Interference,
}

type Question = Box<dyn FnOnce(&facts::Facts, &[&table::Table]) + Send>;

enum Message {
    Event(Event),
    Question(Question),
}

#[derive(Clone)]
pub struct Services {
    agent: Arc<Agent>,
    families: Arc<[Family]>,
    sender: Sender<Message>,
}

pub fn start(agent: &Arc<Agent>) -> anyhow::Result<Services> {
    let families: Arc<[Family]> = sysctl::families().collect();
    families.iter().for_each(|&family| agent.metrics.announce(family));
    agent.health.expect(NAME);
    let (sender, events) = mpsc::channel();
    let syncer = sync::Syncer::new(agent, &families)?;
    worker::spawn(NAME, move || syncer.run(&events))?;

    let inbox = Services { agent: agent.clone(), families, sender };
    let (services, slices, ranges) = (inbox.clone(), inbox.clone(), inbox.clone());
    agent.api.watch_services(move |update| services.send(Event::Service(update)));
    agent.api.watch_slices(move |update| slices.send(Event::Slice(update)));
    agent.api.watch_service_ranges(move |update| ranges.send(Event::Ranges(update)));
    Ok(inbox)
}

impl Services {
    /// Health is told here, so that a sync thread that is stuck shows.
    fn send(&self, event: Event) {
        let Agent { health, metrics, .. } = &*self.agent;
        match event {
            Event::Service(Update::Set(..)) => metrics.service_changes.queued(),
            Event::Slice(Update::Set(..)) => metrics.endpoint_changes.queued(),
            _ => {}
        }
        self.families.iter().for_each(|&family| metrics.queued(family));
        health.queued();
        let _ = self.sender.send(Message::Event(event));
    }
}

impl Feature for Services {
    fn node(&self, update: &Update<Node>) {
        if !matches!(update, Update::Set(name, _) if name.name() != self.agent.options.node_name) {
            self.send(Event::Node(update.clone()));
        }
    }

    fn link_change(&self, change: &Change) {
        if matches!(change, Change::Address(_) | Change::Unknown) {
            self.send(Event::Addresses);
        }
    }

    fn interference(&self, table: &str) {
        if table == nodeweir_kernel::services::TABLE {
            self.send(Event::Interference);
        }
    }
}
