//! The worker that finds each address's link, instructs the elector, and brings the node in line with the outcome.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use anyhow::Result;
use nodeweir_kernel::floating::Content;
use nodeweir_link::floating::{enable_answers, is_diversion, may_lead_outside};
use nodeweir_link::{Change, Netlink, packet_path};
use nodeweir_model::floating::{Answerer, Steering, Topology};
use nodeweir_model::{Family, IPV6_LINK_LOCAL};
use prometheus_client::metrics::counter::Counter;
use tracing::{info, warn};

use super::elector::{Elector, Instruction, Outcome, Plans};
use super::link_election::LinkPlan;
use super::report::{Observation, Observations};
use super::routers::Routers;
use super::tables::{Evictions, SPEC, Tables};
use super::wire::Codec;
use crate::options::Options;
use crate::runtime::{Due, Inputs, Pace, Progress, Reconciler, Runtime};
use crate::sources::api::Events;
use crate::sources::facts::{Fact, Nomination, Nominations, Stance};
use crate::sources::{Readiness, Sources};

/// How often the worker looks for a router that only the requests reveal.
const LEARNING_PERIOD: Duration = Duration::from_millis(200);
const OWN_ADDRESS: Stance = Stance::Abstains("the address is one of its own");

struct Keeper {
    node: Arc<str>,
    of_services: Arc<Nominations>,
    of_egress: Nominations,
    /// Both together.
    nominations: Nominations,
    answered: Fact<Option<Arc<BTreeSet<IpAddr>>>>,
    netlink: Netlink,
    topology: Topology,
    /// When the links must be read again, and the kernel's entries checked.
    next_reading: Instant,
    sync_period: Duration,
    plans: Plans,
    steerings: Vec<Steering>,
    elector: Sender<Instruction>,
    outcome: Outcome,
    has_outcome: bool,
    evictions: Evictions,
    /// The nominations, the links or a router have changed since the last sync that succeeded.
    needs_plans: bool,
    /// The plans or the outcome have changed since then.
    has_changed: bool,
    tables: Tables,
    routers: Routers,
    observations: Observations,
    events: Events,
    takeovers: Counter,
}

pub fn start(
    grace: Duration,
    observations: Observations,
    options: &Options,
    runtime: &Runtime,
    sources: &Sources,
) -> Result<()> {
    let (worker, pending) = runtime.worker("floating-addresses");
    sources.follow_fact(&sources.facts.nominations, &worker, |this: &mut Keeper, nominations, _| {
        this.of_services = nominations;
        this.join_nominations()
    });
    sources.follow_fact(&sources.facts.egress_offers, &worker, |this, offers, _| {
        this.of_egress = offers.nominations.clone();
        this.join_nominations()
    });
    let told = worker.clone();
    sources.on_link_change(move |change| {
        let change = change.clone();
        told.tell(move |this| this.note_link_change(&change));
    });
    let managed = runtime.table(SPEC, &worker, |this: &mut Keeper| &mut this.tables.managed);
    let (sender, instructions) = mpsc::channel();
    let elector = Elector::new(grace)?;
    let report = move |outcome| worker.tell(|this| this.note_outcome(outcome));
    runtime.scope.thread("elections", move || elector.run(instructions, report))?;
    pending.start(Keeper {
        node: options.node_name.as_str().into(),
        of_services: Arc::default(),
        of_egress: Nominations::default(),
        nominations: Nominations::default(),
        answered: sources.facts.answered_addresses.clone(),
        netlink: Netlink::open()?,
        topology: Topology::default(),
        next_reading: Instant::now(),
        sync_period: runtime.sync_period,
        plans: Plans::new(),
        steerings: Vec::new(),
        elector: sender,
        outcome: Outcome::default(),
        has_outcome: false,
        evictions: Evictions::Keep,
        needs_plans: true,
        has_changed: true,
        tables: Tables::new(managed),
        routers: Routers::default(),
        observations,
        events: sources.api.events.clone(),
        takeovers: runtime
            .metrics
            .add("nodeweir_floating_address_takeovers", "Floating addresses that this node has taken"),
    })
}

impl Reconciler for Keeper {
    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        let is_reading_due = Instant::now() >= self.next_reading && !self.nominations.addresses.is_empty();
        if is_reading_due {
            self.topology = self.netlink.floating_topology()?;
            self.next_reading = Instant::now() + self.sync_period;
            self.tables.check_routes_again();
        }
        self.needs_plans |= is_reading_due;
        self.needs_plans |= self.routers.learn(&self.steerings, &self.tables.managed, &self.outcome.heard_routers)?;
        let mut steps = Vec::new();
        if self.needs_plans {
            steps.extend(self.instruct_elector(is_reading_due));
            self.observations.set(self.observe());
            self.has_changed = true;
        } else if self.has_changed {
            self.observations.set_answerers(&self.outcome.answerers);
        }
        // Until then we do not know which of an earlier agent's addresses stay, and its tables must stay too.
        if !self.has_outcome {
            return Ok(Progress::Waiting);
        }
        for family in packet_path::families() {
            if self.has_changed || self.tables.managed.is_damaged(family) {
                steps.push(self.tables.write(family, self.content(family), self.evictions));
            }
        }
        if self.has_changed {
            steps.push(self.routers.inherit(&self.steerings, &mut self.netlink));
        }
        steps.push(self.tables.steer(&self.steerings, &self.routers.known, &mut self.netlink));
        steps.extend(self.outcome.problem.clone().map(|problem| Err(anyhow::Error::msg(problem))));
        if steps.iter().all(Result::is_ok) {
            self.needs_plans = false;
            self.has_changed = false;
            self.evictions = Evictions::Keep;
        } else {
            self.next_reading = Instant::now();
        }
        Ok(Progress::of(steps))
    }

    fn pace(&self) -> Pace {
        let is_learning = self.steerings.iter().any(|steering| steering.router.is_none());
        if is_learning { Pace::NoLaterThan(Instant::now() + LEARNING_PERIOD) } else { Pace::Usual }
    }
}

impl Keeper {
    fn join_nominations(&mut self) -> Due {
        self.nominations = Nominations::clone(&self.of_services);
        if !self.of_egress.addresses.is_empty() {
            self.nominations.cluster = self.of_egress.cluster;
            self.nominations.addresses.extend(self.of_egress.addresses.clone());
        }
        self.needs_plans = true;
        Due::NOW
    }

    fn note_link_change(&mut self, change: &Change) -> Due {
        let is_outside = |link| self.topology.outside_links.contains(&link);
        let matters = match change {
            Change::Link(link) => may_lead_outside(link),
            Change::Address(address) => is_outside(address.link) && !IPV6_LINK_LOCAL.contains(&address.net),
            Change::Route(route) if is_diversion(route) => {
                // Another program may have deleted it.
                let _ = self.elector.send(Instruction::Check);
                false
            }
            Change::Route(route) => !route.is_ours() && route.target.link().is_some_and(is_outside),
            Change::Unknown => true,
        };
        if matters {
            self.next_reading = Instant::now();
        }
        Due::soon_if(matters && !self.nominations.addresses.is_empty())
    }

    fn note_outcome(&mut self, outcome: Outcome) -> Due {
        // A sync that fails sends plans, and each plan brings an outcome.
        if self.has_outcome && outcome == self.outcome {
            return Due::Never;
        }
        let old = std::mem::replace(&mut self.outcome, outcome);
        let mut taken = Vec::new();
        let own_findings = self.outcome.answerers.iter().filter(|(_, new)| !matches!(new, Answerer::Node(_)));
        for (&address, answerer) in own_findings.filter(|&(at, new)| old.answerers.get(at) != Some(new)) {
            match answerer {
                // An address that the kernel has answered for all along is in the first outcome.
                Answerer::ThisNode if old.answerers.contains_key(&address) => taken.push(address),
                Answerer::OtherMachine { mac, is_first_hand: true } => {
                    let note =
                        format!("{mac} answers for {address} and runs no agent of this cluster, so no node does");
                    warn!("{note}");
                    for service in self.nominations.addresses.get(&address).iter().flat_map(|it| &it.services) {
                        self.events.warning(
                            ("v1", "Service", service),
                            "AddressInUse",
                            "AnnounceAddress",
                            note.clone(),
                        );
                    }
                }
                _ => {}
            }
        }
        if !taken.is_empty() {
            let first = &taken[..taken.len().min(5)];
            info!(count = taken.len(), ?first, "this node now answers for more addresses");
            self.takeovers.inc_by(taken.len() as u64);
        }
        if self.outcome.starts != old.starts {
            self.evictions = Evictions::End;
        }
        let answered = self.outcome.answerers.iter().filter(|(_, answerer)| **answerer == Answerer::ThisNode);
        self.answered.publish(Some(Arc::new(answered.map(|(&address, _)| address).collect())), Readiness::Ready);
        self.has_outcome = true;
        self.has_changed = true;
        Due::NOW
    }

    /// A node whose kernel cannot answer on a link must not win there, so its wishes for that link are dropped.
    fn instruct_elector(&mut self, must_check: bool) -> Vec<Result<()>> {
        let mut plans = self.plan();
        let mut steps = Vec::new();
        for (&(_, family), plan) in plans.iter_mut().filter(|(_, plan)| plan.wishes.values().any(Option::is_some)) {
            if let Err(error) = enable_answers(&plan.link.name, family) {
                plan.wishes.values_mut().for_each(|wish| *wish = None);
                steps.push(Err(error.into()));
            }
        }
        // Plans that are empty clear away what an earlier agent has left.
        if must_check || plans != self.plans || plans.is_empty() {
            let _ = self.elector.send(Instruction::Follow(plans.clone()));
        }
        self.steerings = self.topology.steerings(&plans.keys().copied().collect());
        self.plans = plans;
        steps
    }

    fn plan(&self) -> Plans {
        let mut plans = Plans::new();
        for &address in self.nominations.addresses.keys() {
            let Some((link, own)) = self.topology.place(address) else { continue };
            let family = Family::of(address);
            let plan = plans.entry((link.index, family)).or_insert_with(|| LinkPlan {
                link: link.clone(),
                codec: Codec { cluster: self.nominations.cluster, family, node: self.node.clone() },
                wishes: [].into(),
                sources: [].into(),
                router: self.topology.router(link.index, family),
                seen_router: self.routers.seen.get(&(link.index, family)).copied(),
            });
            plan.wishes.insert(address, self.stance(address).willingness());
            plan.sources.insert(address, own);
        }
        plans
    }

    fn stance(&self, address: IpAddr) -> Stance {
        if self.topology.own_addresses.contains(&address) {
            OWN_ADDRESS
        } else {
            self.nominations.addresses[&address].stance
        }
    }

    fn content(&self, family: Family) -> Content {
        let steerings = Vec::from_iter(self.steerings.iter().filter(|steering| steering.family == family).cloned());
        let plans = self.plans.iter().filter(|((_, of), _)| *of == family);
        let all =
            BTreeSet::from_iter(plans.flat_map(|(&(link, _), plan)| plan.wishes.keys().map(move |&it| (link, it))));
        let is_held = |(_, address): &&(u32, IpAddr)| self.outcome.answerers.get(address) == Some(&Answerer::ThisNode);
        let is_steered = |(link, _): &&(u32, IpAddr)| steerings.iter().any(|steering| steering.link == *link);
        Content {
            held: all.iter().filter(is_held).copied().collect(),
            steered: all.iter().filter(is_steered).copied().collect(),
            steerings,
        }
    }

    fn observe(&self) -> Vec<Observation> {
        let observe = |(&address, nomination): (&IpAddr, &Nomination)| Observation {
            address,
            services: nomination.services.clone(),
            stance: self.stance(address),
            link: self
                .plans
                .values()
                .find(|plan| plan.wishes.contains_key(&address))
                .map(|plan| plan.link.name.clone()),
            node: self.node.clone(),
            answerer: self.outcome.answerers.get(&address).cloned().unwrap_or(Answerer::Nobody),
        };
        self.nominations.addresses.iter().map(observe).collect()
    }
}
