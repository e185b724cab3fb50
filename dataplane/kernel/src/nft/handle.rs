//! The process's one connection to nftables.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use nodeweir_link::netlink::{Message, Socket};
use nodeweir_model::{Concern, Family};

use super::socket::BatchSocket;
use super::subscription::{Alarm, Subscription};
use super::{Batch, Chain, Field, Holds, Rule, Set, TableId};
use crate::mutex::lock;
use crate::{Announcer, Error, netfilter};

/// The table name for dry runs: batches that the kernel validates and then discards.
pub(crate) const TRIAL: &str = "nodeweir-trial";

#[derive(Clone)]
pub struct Nftables(Arc<SharedState>);

struct SharedState {
    writer: Mutex<Writer>,
    /// A socket of its own, so that no read waits for a commit.
    reader: Mutex<Socket>,
    locks_tables: AtomicBool,
    can_log: OnceLock<bool>,
    can_hash: OnceLock<bool>,
    announcer: Announcer,
}

struct Writer {
    /// It owns the locked tables.
    socket: BatchSocket,
    subscription: Option<Subscription>,
    /// The number of rules that we gave each base chain of each table.
    hooks: HashMap<TableId, HashMap<String, usize>>,
}

impl Nftables {
    pub fn open() -> Result<Self, Error> {
        let mut socket = BatchSocket::open()?;
        socket.generation()?;
        let writer = Mutex::new(Writer { socket, subscription: None, hooks: HashMap::new() });
        let reader = Mutex::new(netfilter::socket()?);
        Ok(Self(Arc::new(SharedState {
            writer,
            reader,
            locks_tables: AtomicBool::new(false),
            can_log: OnceLock::new(),
            can_hash: OnceLock::new(),
            announcer: Announcer::default(),
        })))
    }

    /// `action` gets the concerns of each commit that has any: ours, and with a [monitor](Self::monitor) other programs'.
    /// Only the first action that is given counts.
    pub fn after_commit(&self, action: impl Fn(&[Concern]) + Send + Sync + 'static) {
        self.0.announcer.listen(action);
    }

    /// Takes other changes to the same action.
    pub fn announcer(&self) -> &Announcer {
        &self.0.announcer
    }

    pub(super) fn subscribe(&self, alarm: Alarm) -> Result<Subscription, Error> {
        let mut writer = lock(&self.0.writer);
        let subscription = Subscription::new(writer.socket.port(), alarm);
        let subscription = subscription.map_err(Error::during("subscribe to nftables events"))?;
        writer.subscription = Some(subscription.clone());
        Ok(subscription)
    }

    /// From now on, only this connection can change the tables that it loads, for as long as it is open. Says whether
    /// the kernel can do that, as Linux 6.9 and later can. A table that was made without a lock gets one only if it is
    /// [installed](Self::install).
    pub fn lock_tables(&self) -> bool {
        let mut batch = Batch::new(TableId { family: Family::V4, name: TRIAL });
        batch.add_locked_table();
        self.0.locks_tables.store(self.dry_run(batch).is_ok(), Relaxed);
        self.locks_tables()
    }

    pub fn locks_tables(&self) -> bool {
        self.0.locks_tables.load(Relaxed)
    }

    /// Whether the kernel can send packets to an nflog group, and limit their rate.
    pub fn can_log(&self) -> bool {
        *self.0.can_log.get_or_init(|| {
            let mut batch = Batch::new(TableId { family: Family::V4, name: TRIAL });
            let meter = Set::new("meter", &[Field::Link], Holds::Records);
            batch.add_table();
            batch.add_set(&meter);
            batch.add_chains(&[Chain::plain("log", [Rule::new(Family::V4).exceeds(&meter, 1, 1).log(1, "trial")])]);
            self.dry_run(batch).is_ok()
        })
    }

    /// Whether the kernel has `nft_hash`.
    pub(crate) fn can_hash(&self) -> bool {
        *self.0.can_hash.get_or_init(|| {
            let hash = Rule::new(Family::V4).scratch_hash(&[Field::Source], 1, 2);
            self.try_chains(Family::V4, &[Chain::plain("hash", [hash])]).is_ok()
        })
    }

    pub(crate) fn commit(&self, batch: Batch) -> Result<(), Error> {
        let concerns = batch.concerns();
        let outcome = self.send(batch);
        // After an error we cannot tell what the kernel has done, or whether we have missed events.
        self.announcer().announce(if outcome.is_ok() { &concerns } else { &[Concern::Everything] });
        outcome
    }

    fn send(&self, mut batch: Batch) -> Result<(), Error> {
        if batch.is_empty() {
            return Ok(());
        }
        let table = batch.table;
        let is_bulk = batch.is_bulk();
        let is_of_ip = batch.family == netfilter::family_number(table.family);
        let bytes = batch.finish();
        let mut writer = lock(&self.0.writer);
        let Writer { socket, subscription, hooks } = &mut *writer;
        let (outcome, missed_events) = match subscription {
            // While anyone subscribes to events, a commit is several times slower and takes a buffer for each element.
            Some(subscription) if is_bulk => {
                let before = socket.generation()?;
                // The generation rises before a commit's events are sent. Our empty batch waits until they have been.
                socket
                    .transact(Batch::new(table).finish())
                    .map_err(|error| Error::during("reach nftables")(error.cause))?;
                let outcome = subscription.unobserved(|| socket.transact(bytes))?;
                let ours = u32::from(outcome.is_ok());
                (outcome, socket.generation()?.wrapping_sub(before) > ours)
            }
            _ => (socket.transact(bytes), false),
        };
        if outcome.is_ok() && is_of_ip {
            batch.note_hooks(hooks.entry(table).or_default());
        }
        drop(writer);
        if missed_events {
            self.note_missed_events();
        }
        outcome.map_err(|error| Error::during(batch.describe(error.sequence))(error.cause))
    }

    /// Any flow may be concerned. Raises the alarm for each of our tables that was deleted, flushed or made dormant.
    /// Reloading them all instead could loop for ever beside a program that commits often.
    pub(super) fn note_missed_events(&self) {
        self.announcer().announce(&[Concern::Everything]);
        let writer = lock(&self.0.writer);
        let damaged = writer.hooks.iter().filter(|&(&table, hooks)| !hooks.is_empty() && !self.has_hooks(table, hooks));
        let damaged: Vec<_> = damaged.map(|it| it.0.name).collect();
        let subscription = writer.subscription.clone();
        drop(writer);
        if let Some(subscription) = subscription {
            for table in damaged {
                subscription.raise(table);
            }
        }
    }

    /// Whether the table is there, with as many rules in each base chain as we gave it.
    pub(crate) fn is_whole(&self, table: TableId) -> bool {
        lock(&self.0.writer).hooks.get(&table).is_some_and(|hooks| self.has_hooks(table, hooks))
    }

    fn has_hooks(&self, table: TableId, hooks: &HashMap<String, usize>) -> bool {
        self.is_awake(table).unwrap_or(false)
            && hooks.iter().all(|(chain, rules)| self.count_rules(table, chain).is_ok_and(|found| found == *rules))
    }

    /// Reports what the kernel would refuse, and changes nothing.
    pub(crate) fn dry_run(&self, batch: Batch) -> Result<(), Error> {
        let outcome = lock(&self.0.writer).socket.transact(batch.unfinished());
        outcome.map_err(|error| Error::during(batch.describe(error.sequence))(error.cause))
    }

    /// Says whether the kernel would take these chains, and changes nothing.
    pub(crate) fn try_chains(&self, family: Family, chains: &[Chain]) -> Result<(), Error> {
        let mut batch = Batch::new(TableId { family, name: TRIAL });
        batch.add_table();
        batch.add_chains(chains);
        self.dry_run(batch)
    }

    pub(super) fn ask(&self, request: &[u8], each: impl FnMut(Message)) -> std::io::Result<()> {
        lock(&self.0.reader).ask(request, each)
    }
}
