//! Keeps the recent flows, and hands new ones to those who follow.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use nodeweir_kernel::conntrack::NewConnections;
use nodeweir_model::History;
use nodeweir_model::drops::FlowEvent;
use serde::Serialize;
use tokio::sync::broadcast::{self, error::RecvError};

use super::record::{Filter, FlowVerdict, Line};
use crate::declaration::{Flow, Row};
use crate::runtime::threads::lock;

/// Of each [`FlowClass`].
const KEPT: usize = 2048;
/// Until then, a flow makes room only for flows of its own source.
const RECENT: SignedDuration = SignedDuration::from_hours(1);
/// How far a follower may fall behind.
const BACKLOG: usize = 2048;

/// Each has its own history, so that allowed flows never push out a drop.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FlowClass {
    Allowed,
    Stopped,
}

impl FlowClass {
    fn is_wanted(self, filter: &Filter) -> bool {
        if self == Self::Allowed { filter.takes(FlowVerdict::Allowed) } else { !filter.takes_only_allowed() }
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Link(u32),
    Address(IpAddr),
}

#[derive(Clone)]
enum Entry {
    Flow(Arc<Flow>),
    Lost(FlowClass, u64),
}

pub struct Journal {
    node: String,
    started: Timestamp,
    live: broadcast::Sender<Entry>,
    state: Mutex<State>,
    pub(super) connections: Mutex<Connections>,
}

struct State {
    /// This and the next two are by [`FlowClass`].
    histories: [History<Source, Arc<Flow>>; 2],
    lost: [u64; 2],
    last_loss: [Timestamp; 2],
    recorded: u64,
    problem: Option<String>,
}

pub(super) struct Connections {
    pub events: NewConnections,
    /// Those who want allowed flows.
    pub followers: usize,
}

impl Journal {
    pub(super) fn new(node: String, events: NewConnections) -> Self {
        let state = State {
            histories: [KEPT; 2].map(History::new),
            lost: [0; 2],
            last_loss: [Timestamp::MIN; 2],
            recorded: 0,
            problem: None,
        };
        let connections = Connections { events, followers: 0 }.into();
        Self {
            node,
            started: Timestamp::now(),
            live: broadcast::Sender::new(BACKLOG),
            state: state.into(),
            connections,
        }
    }

    pub(super) fn add(&self, flow: Flow) {
        let FlowEvent { cause, link, client, server, .. } = flow.event;
        let [client, server, again] = [client, server, client].map(|end| Source::Address(end.ip()));
        // The link comes first for a drop, since its addresses may be forged.
        let (class, source) = match cause {
            None => (FlowClass::Allowed, [client, server, again]),
            Some(_) => (FlowClass::Stopped, [Source::Link(link), server, client]),
        };
        let now = flow.time;
        let flow = Arc::new(flow);
        let mut state = lock(&self.state);
        state.histories[class as usize].push(source, flow.clone(), |old| now.duration_since(old.time) > RECENT);
        state.recorded += 1;
        let _ = self.live.send(Entry::Flow(flow));
    }

    pub(super) fn add_losses(&self, class: FlowClass, count: u64) {
        if count > 0 {
            let mut state = lock(&self.state);
            state.lost[class as usize] += count;
            state.last_loss[class as usize] = Timestamp::now();
            let _ = self.live.send(Entry::Lost(class, count));
        }
    }

    /// Returns whether that is news.
    pub(super) fn set_problem(&self, problem: Option<String>) -> bool {
        std::mem::replace(&mut lock(&self.state).problem, problem.clone()) != problem
    }

    pub fn status(&self) -> JournalStatus {
        let State { lost, recorded, problem, .. } = &*lock(&self.state);
        let lost = lost.iter().sum();
        let followers = self.live.receiver_count();
        JournalStatus { recorded: *recorded, lost, followers, problem: problem.clone() }
    }

    /// The time at which the records begin, if the filter asks for earlier ones.
    pub fn late_start(&self, filter: &Filter) -> Option<Timestamp> {
        (filter.earliest()? < self.started).then_some(self.started)
    }

    /// Oldest first. The last line has the losses since the agent's start, if there are any.
    pub fn recent(&self, filter: &Filter) -> Vec<Line> {
        self.lines(&lock(&self.state), filter)
    }

    /// Returns the [recent](Self::recent) lines, and a follower that gets all later ones.
    pub fn follow(self: &Arc<Self>, filter: Filter) -> Result<(Vec<Line>, Follower)> {
        if FlowClass::Allowed.is_wanted(&filter) {
            let connections = &mut lock(&self.connections);
            connections.events.subscribe()?;
            connections.followers += 1;
        }
        let state = lock(&self.state);
        Ok((self.lines(&state, &filter), Follower { journal: self.clone(), filter, entries: self.live.subscribe() }))
    }

    fn lines(&self, state: &State, filter: &Filter) -> Vec<Line> {
        let earliest = filter.earliest().unwrap_or(Timestamp::MIN);
        let is_wanted = |flow: &&Arc<Flow>| flow.time >= earliest && filter.matches(flow);
        let mut flows: Vec<_> = state.histories.iter().flat_map(History::iter).filter(is_wanted).collect();
        flows.sort_by_key(|flow| flow.time);
        let classes = [FlowClass::Allowed, FlowClass::Stopped].into_iter().filter(|class| class.is_wanted(filter));
        let classes = classes.filter(|&class| state.last_loss[class as usize] >= earliest);
        let lost: u64 = classes.map(|class| state.lost[class as usize]).sum();
        let lines = flows.into_iter().map(|flow| Line::of(&self.node, flow));
        lines.chain((lost > 0).then(|| Line::lost(&self.node, lost))).collect()
    }
}

pub struct Follower {
    journal: Arc<Journal>,
    filter: Filter,
    entries: broadcast::Receiver<Entry>,
}

impl Follower {
    pub async fn next(&mut self) -> Line {
        let node = &self.journal.node;
        loop {
            match self.entries.recv().await {
                Ok(Entry::Flow(flow)) if self.filter.matches(&flow) => return Line::of(node, &flow),
                Ok(Entry::Lost(class, count)) if class.is_wanted(&self.filter) => return Line::lost(node, count),
                Ok(_) => {}
                Err(RecvError::Lagged(count)) => return Line::lost(node, count),
                Err(RecvError::Closed) => unreachable!("the follower keeps the sender alive"),
            }
        }
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        let connections = &mut lock(&self.journal.connections);
        if FlowClass::Allowed.is_wanted(&self.filter) {
            connections.followers -= 1;
            // If this fails, the only harm is that allowed flows are still recorded.
            let _ = if connections.followers > 0 {
                connections.events.subscribe()
            } else {
                connections.events.unsubscribe()
            };
        }
    }
}

#[derive(Serialize)]
pub struct JournalStatus {
    recorded: u64,
    pub lost: u64,
    followers: usize,
    /// Why some flows are not being recorded.
    pub problem: Option<String>,
}

impl Row for JournalStatus {
    const HEADINGS: &[&str] = &["FLOWS RECORDED", "LOST", "FOLLOWERS", "PROBLEM"];

    fn cells(&self) -> Vec<String> {
        let Self { recorded, lost, followers, problem } = self;
        vec![recorded.to_string(), lost.to_string(), followers.to_string(), problem.clone().unwrap_or("-".into())]
    }
}
