//! The liaisons of the addresses in which this node has a part, and what follows from them for its routes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use nodeweir_model::Family;
use nodeweir_model::egress::timing::TICK;
use nodeweir_model::egress::{Lane, Liaison, Message, Numbers, Outbox, Way, Wish};

use super::cluster::Cluster;
use super::memory::{Stored, StoredLane};
use super::pods::Residents;
use super::stance::{Incumbency, OwnNode};

/// How long a new agent has for its BGP sessions.
const START_UP: Duration = Duration::from_secs(20);
const IDLE_TICK: Duration = Duration::from_millis(250);

pub struct Talks {
    /// This node's end of the tunnel.
    pub end: IpAddr,
    pub liaisons: BTreeMap<IpAddr, Liaison>,
    pub clients: BTreeSet<IpAddr>,
    pub outbox: Outbox,
    numbers: Numbers,
    started: Instant,
    last_tick: Instant,
}

impl Talks {
    pub fn resume(end: IpAddr, Stored { lanes, clients, .. }: Stored) -> Self {
        let liaison = |(&address, lane): (&IpAddr, &StoredLane)| {
            let mut liaison = Liaison::new(address, end);
            liaison.resume(Duration::ZERO, lane.gateway?, lane.term);
            Some((address, liaison))
        };
        Self {
            end,
            liaisons: lanes.iter().filter_map(liaison).collect(),
            clients,
            outbox: Outbox::default(),
            numbers: Numbers(lanes.iter().map(|(&address, lane)| (address, lane.number)).collect()),
            started: Instant::now(),
            last_tick: Instant::now(),
        }
    }

    pub fn now(&self) -> Duration {
        self.started.elapsed()
    }

    pub fn holds(&self, address: IpAddr) -> bool {
        self.liaisons.get(&address).is_some_and(|liaison| liaison.gateway() == Some(self.end))
    }

    pub fn hear(&mut self, from: IpAddr, message: Message) {
        let now = self.now();
        let Some(address) = message.address() else { return };
        if message.is_from_client() && self.holds(address) {
            self.clients.insert(from);
        }
        match self.liaisons.get_mut(&address) {
            Some(liaison) => liaison.hear(now, from, message),
            None if matches!(message, Message::Question(_)) => {
                self.outbox.messages.push((from, Message::Denial { address }));
            }
            None => {}
        }
    }

    /// `echoes` are the nodes that have answered a ping.
    pub fn advance(&mut self, own: &OwnNode, cluster: &Cluster, residents: &Residents, echoes: &[IpAddr]) {
        let now = self.now();
        let mut wishes = self.wishes(own, cluster, residents);
        let wanted = BTreeSet::from_iter(wishes.iter().filter(|(_, wish)| !wish.is_idle()).map(|(&it, _)| it));
        // A node that has no room for an address must not become its gateway.
        self.numbers.assign(&wanted);
        for &address in self.numbers.0.keys() {
            self.liaisons.entry(address).or_insert_with(|| Liaison::new(address, self.end));
        }
        let is_tick_due = self.last_tick.elapsed() >= TICK;
        if is_tick_due {
            self.last_tick = Instant::now();
        }
        for (address, liaison) in &mut self.liaisons {
            liaison.set_wish(now, wishes.remove(address).unwrap_or(Wish::NONE));
            echoes.iter().for_each(|&node| liaison.hear_echo(node));
            if is_tick_due {
                liaison.tick(now, &mut self.outbox);
            }
            liaison.flush(now, &cluster.peers, &mut self.outbox);
        }
        self.liaisons.retain(|address, _| self.numbers.0.contains_key(address));
        let holds_any = self.liaisons.keys().any(|&address| self.holds(address));
        self.clients.retain(|client| holds_any && cluster.peers.contains(client));
    }

    fn wishes(&self, own: &OwnNode, cluster: &Cluster, residents: &Residents) -> BTreeMap<IpAddr, Wish> {
        let mut wishes = BTreeMap::new();
        for (address, object) in cluster.addresses() {
            let incumbency = match self.holds(address) {
                false => Incumbency::None,
                true if self.now() < START_UP => Incumbency::Resumed,
                true => Incumbency::Settled,
            };
            let record = object.status.records[Family::of(address)].as_ref().filter(|it| it.address == address);
            let wish = Wish {
                title: own.title(address, object, cluster, incumbency),
                is_client: residents.users.contains_key(&address),
                conflict: residents.conflicts.get(&object.name).cloned(),
                hint: record.and_then(|record| cluster.end_of(&record.gateway)),
            };
            wishes.insert(address, wish);
        }
        wishes
    }

    pub fn next_tick(&self) -> Option<Instant> {
        let pause = |liaison: &Liaison| if liaison.is_busy() { TICK } else { IDLE_TICK };
        self.liaisons.values().map(|liaison| self.last_tick + pause(liaison)).min()
    }

    pub fn lanes(&self, own: &OwnNode) -> BTreeMap<IpAddr, Lane> {
        let lane = |(&address, &number): (&IpAddr, &u8)| {
            let way = match self.liaisons.get(&address).and_then(Liaison::gateway) {
                None => Way::Nowhere,
                Some(gateway) if gateway == self.end => Way::Here(own.exit(address)),
                Some(gateway) => Way::Tunnel(gateway),
            };
            (address, Lane { number, way })
        };
        self.numbers.0.iter().map(lane).collect()
    }

    pub fn stored(&self) -> Stored {
        let lane = |(&address, &number): (&IpAddr, &u8)| {
            let liaison = self.liaisons.get(&address)?;
            Some((address, StoredLane { number, gateway: liaison.gateway(), term: liaison.term() }))
        };
        Stored {
            end: Some(self.end),
            lanes: self.numbers.0.iter().filter_map(lane).collect(),
            clients: self.clients.clone(),
        }
    }
}
