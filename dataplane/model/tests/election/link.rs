//! A simulated link: nodes with agents and kernels, a router, and frames that are delayed or lost.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use nodeweir_model::Mac;
use nodeweir_model::floating::timing::TICK;
use nodeweir_model::floating::{Action, Answerer, Election, Heard, Willingness, Wishes};

pub const GRACE: Duration = Duration::from_secs(20);
const ROUTER: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 255, 254));
const STEP: Duration = Duration::from_millis(5);

pub fn address(number: usize) -> IpAddr {
    Ipv4Addr::from_bits(0x0a00_0001 + number as u32).into()
}

pub fn mac(machine: usize) -> Mac {
    Mac([2, 0, 0, 0, 0, machine as u8])
}

#[derive(Default)]
pub struct Machine {
    pub agent: Option<Election>,
    pub willingness: Option<Willingness>,
    pub entries: BTreeSet<IpAddr>,
    /// It has the addresses in `entries` as its own, and heeds no eviction.
    pub is_foreign: bool,
    /// Machines hear only their own side. The router is on side 0.
    pub side: u8,
    evicted: BTreeSet<IpAddr>,
    inbox: Vec<(Duration, Heard)>,
    next_tick: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Router {
    Quiet,
    /// It keeps sending ARP requests.
    Chatty,
    /// The nodes' routes name it all the same.
    Missing,
}

pub struct Link {
    pub machines: Vec<Machine>,
    pub addresses: Vec<IpAddr>,
    pub now: Duration,
    /// The share of frames that each receiver misses.
    pub loss: f64,
    pub longest_delay: Duration,
    pub router: Router,
    /// Where the router sends each address.
    pub cache: BTreeMap<IpAddr, usize>,
    /// What the agents have sent. An advertisement counts once for each 40 claims, as a frame holds more.
    pub frames: usize,
    random: fastrand::Rng,
}

impl Link {
    pub fn new(seed: u64, nodes: usize, addresses: usize) -> Self {
        Self::with_router(Router::Quiet, seed, nodes, addresses)
    }

    /// Returns once the first elections are over.
    pub fn with_router(router: Router, seed: u64, nodes: usize, addresses: usize) -> Self {
        let mut this = Self {
            machines: (0..nodes)
                .map(|_| Machine { willingness: Some(Willingness::Preferred), ..Machine::default() })
                .collect(),
            addresses: (0..addresses).map(address).collect(),
            now: Duration::from_secs(1_800_000_000),
            loss: 0.0,
            longest_delay: Duration::from_millis(10),
            router,
            cache: BTreeMap::new(),
            frames: 0,
            random: fastrand::Rng::with_seed(seed),
        };
        (0..nodes).for_each(|node| this.start_agent(node));
        this.run(7000);
        this
    }

    pub fn start_agent(&mut self, node: usize) {
        let machine = &mut self.machines[node];
        machine.agent = Some(Election::new(self.now, mac(node), GRACE, machine.entries.clone()));
        machine.evicted.clear();
        machine.inbox.clear();
        machine.next_tick = self.now + TICK.mul_f64(self.random.f64());
        self.set_willingness(node, self.machines[node].willingness);
    }

    pub fn set_willingness(&mut self, node: usize, willingness: Option<Willingness>) {
        let wishes: Wishes = self.addresses.iter().map(|&address| (address, willingness)).collect();
        self.machines[node].willingness = willingness;
        if let Some(agent) = &mut self.machines[node].agent {
            agent.set_wishes(&wishes, Some(ROUTER));
        }
    }

    pub fn crash(&mut self, node: usize) {
        self.machines[node].agent = None;
        self.machines[node].entries.clear();
    }

    /// The machines on the router's side that answer.
    pub fn answering(&self, address: IpAddr) -> Vec<usize> {
        self.answering_on(0, address)
    }

    fn answering_on(&self, side: u8, address: IpAddr) -> Vec<usize> {
        let answers = |it: &Machine| it.side == side && it.entries.contains(&address) && !it.evicted.contains(&address);
        (0..self.machines.len()).filter(|&machine| answers(&self.machines[machine])).collect()
    }

    /// As the node's agent sees it.
    pub fn answerer(&self, node: usize, address: IpAddr) -> Answerer {
        self.machines[node].agent.as_ref().unwrap().answerers().find(|it| it.0 == address).unwrap().1
    }

    /// Each address's one holder.
    #[track_caller]
    pub fn holders(&self) -> Vec<usize> {
        let holder = |&address: &IpAddr| match self.answering(address)[..] {
            [one] => one,
            ref others => panic!("{others:?} answer for {address}"),
        };
        self.addresses.iter().map(holder).collect()
    }

    #[track_caller]
    pub fn is_served(&self) {
        assert_eq!(Vec::from_iter(self.cache.values().copied()), self.holders(), "the router's cache");
    }

    pub fn run(&mut self, milliseconds: u64) {
        self.run_while_checking(milliseconds, |_| ());
    }

    pub fn run_while_checking(&mut self, milliseconds: u64, check: impl Fn(&Self)) {
        let end = self.now + Duration::from_millis(milliseconds);
        while self.now < end {
            self.now += STEP;
            (0..self.machines.len()).for_each(|node| self.tick(node));
            check(self);
        }
    }

    fn tick(&mut self, node: usize) {
        let now = self.now;
        if self.router == Router::Chatty && self.machines[node].side == 0 {
            self.send(node, Heard::Answer { from: mac(255), address: ROUTER });
        }
        let Machine { agent: Some(agent), inbox, next_tick, .. } = &mut self.machines[node] else { return };
        if now < *next_tick {
            return;
        }
        *next_tick = now + TICK;
        for (_, heard) in inbox.extract_if(.., |(arrival, _)| *arrival <= now) {
            agent.hear(now, heard);
        }
        for action in agent.tick(now) {
            self.act(node, action);
        }
    }

    fn act(&mut self, node: usize, action: Action) {
        let side = self.machines[node].side;
        self.frames += match &action {
            Action::StartAnswering(_) | Action::StopAnswering(_) => 0,
            Action::Advertise(claims) => claims.len().div_ceil(40).max(1),
            _ => 1,
        };
        match action {
            Action::StartAnswering(address) => {
                self.machines[node].entries.insert(address);
                self.machines[node].evicted.clear();
            }
            Action::StopAnswering(address) => _ = self.machines[node].entries.remove(&address),
            Action::Probe(ROUTER) if side == 0 && self.router != Router::Missing => {
                self.send(node, Heard::Answer { from: mac(255), address: ROUTER })
            }
            Action::Probe(address) => {
                for other in self.answering_on(side, address).into_iter().filter(|&other| other != node) {
                    self.send(node, Heard::Answer { from: mac(other), address });
                }
            }
            Action::ProbeMachine { address, machine } => {
                if self.answering_on(side, address).contains(&usize::from(machine.0[5])) {
                    self.send(node, Heard::Answer { from: machine, address });
                }
            }
            Action::Announce(address) => {
                if side == 0 {
                    self.cache.insert(address, node);
                }
                self.broadcast(node, &Heard::Answer { from: mac(node), address });
            }
            Action::Evict { address, node: to } => {
                let other = usize::from(to.0[5]);
                let machine = &mut self.machines[other];
                if machine.side == side && !machine.is_foreign && machine.entries.contains(&address) {
                    machine.evicted.insert(address);
                    self.send(other, Heard::Eviction(address));
                }
            }
            Action::Advertise(claims) => {
                self.broadcast(node, &Heard::Advertisement { from: mac(node), node: node.to_string().into(), claims });
            }
        }
    }

    fn broadcast(&mut self, from: usize, heard: &Heard) {
        for to in 0..self.machines.len() {
            if to != from && self.machines[to].side == self.machines[from].side {
                self.send(to, heard.clone());
            }
        }
    }

    fn send(&mut self, to: usize, heard: Heard) {
        let arrival = self.now + self.longest_delay.mul_f64(self.random.f64());
        if self.machines[to].agent.is_some() && self.random.f64() >= self.loss {
            self.machines[to].inbox.push((arrival, heard));
        }
    }
}
