//! The process's one connection to nftables.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use nodeweir_model::Family;

use super::monitor::Subscription;
use super::{Batch, Chain, Holds, Interference, Monitor, Set, Table, kind};
use crate::Error;
use crate::message::{self, Message};
use crate::socket::Socket;

/// A listener makes the kernel up to three times slower, which matters for batches above this size.
const LARGE_BATCH: usize = 256 * 1024;

#[derive(Clone)]
pub struct Nftables(Arc<Mutex<Connection>>);

struct Connection {
    socket: Socket,
    subscription: Option<Subscription>,
    /// The last unobserved commit had company, so the next one is observed.
    wary: bool,
}

impl Nftables {
    pub fn open() -> Result<Self, Error> {
        let mut socket = Socket::open()?;
        generation(&mut socket)?;
        Ok(Self(Arc::new(Mutex::new(Connection { socket, subscription: None, wary: false }))))
    }

    /// Starts to watch what other programs write. `alarm` is called from any thread.
    pub fn monitor(&self, alarm: impl Fn(Interference) + Send + Sync + 'static) -> Result<Monitor, Error> {
        let mut connection = self.lock();
        let subscription = Subscription::new(connection.socket.port(), Arc::new(alarm));
        let subscription = subscription.map_err(Error::during("subscribe to nftables events"))?;
        connection.subscription = Some(subscription.clone());
        Ok(Monitor(subscription))
    }

    pub(crate) fn commit(&self, mut batch: Batch) -> Result<(), Error> {
        if batch.is_empty() {
            return Ok(());
        }
        let table = batch.table;
        let bytes = batch.finish();
        let Connection { socket, subscription, wary } = &mut *self.lock();
        let outcome = match subscription {
            Some(subscription) if bytes.len() > LARGE_BATCH && !std::mem::take(wary) => {
                let before = generation(socket)?;
                // A commit is counted before its events are sent. An empty one of ours waits for those.
                socket
                    .transact(Batch::new(table).finish())
                    .map_err(|(_, cause)| Error::during("reach nftables")(cause))?;
                let outcome = subscription.unobserved(|| socket.transact(bytes))?;
                *wary = generation(socket)?.wrapping_sub(before) > u32::from(outcome.is_ok());
                if *wary {
                    subscription.raise(Interference::Unknown);
                }
                outcome
            }
            _ => socket.transact(bytes),
        };
        outcome.map_err(|(sequence, cause)| Error::during(batch.describe(sequence))(cause))
    }

    /// Makes the table hold these sets and chains and what `fill` adds, in one transaction.
    ///
    /// Base chains stay hooked and records stay, so that no packet notices. Other chains are left
    /// empty, since older kernels cannot delete them yet; their names are returned.
    pub(crate) fn replace(
        &self,
        table: Table,
        sets: &[Set],
        chains: &[Chain],
        mut fill: impl FnMut(&mut Batch),
    ) -> Result<Vec<String>, Error> {
        let mut write = |mut batch: Batch| {
            sets.iter().for_each(|set| batch.add_set(set));
            batch.add_chains(chains);
            fill(&mut batch);
            self.commit(batch)
        };
        let mut leftovers = self.names(table, libc::NFT_MSG_GETCHAIN, 3)?;
        let wanted: std::collections::HashSet<_> = chains.iter().map(|chain| &chain.name).collect();
        leftovers.retain(|name| !wanted.contains(name));

        let mut batch = Batch::new(table);
        batch.add_table();
        batch.flush_rules();
        let holds_records = |name: &str| sets.iter().any(|s| s.name == name && s.holds == Holds::Records);
        let old_sets = self.names(table, libc::NFT_MSG_GETSET, 2)?;
        // Anonymous sets, whose names start with two underscores, go with their rules.
        old_sets
            .iter()
            .filter(|set| !holds_records(set) && !set.starts_with("__"))
            .for_each(|set| batch.delete_set(set));
        if write(batch).is_ok() {
            return Ok(leftovers);
        }

        // Something in the table cannot be changed in place, such as a chain on another hook.
        let mut batch = Batch::new(table);
        batch.delete_table();
        batch.add_table();
        write(batch).map(|()| Vec::new())
    }

    /// Reports what the kernel would refuse, and changes nothing.
    pub(crate) fn rehearse(&self, batch: Batch) -> Result<(), Error> {
        let outcome = self.lock().socket.transact(batch.unfinished());
        outcome.map_err(|(sequence, cause)| Error::during(batch.describe(sequence))(cause))
    }

    /// Says whether there was such a table.
    pub fn remove(&self, family: Family, name: &'static str) -> Result<bool, Error> {
        let (table, mut batch) = (Table { family, name }, Batch::new(Table { family, name }));
        let exists = self.exists(table)?;
        if exists {
            batch.delete_table();
        }
        self.commit(batch).map(|()| exists)
    }

    pub(super) fn ask(&self, request: &[u8], each: impl FnMut(Message)) -> std::io::Result<()> {
        self.lock().socket.ask(request, each)
    }

    fn lock(&self) -> MutexGuard<'_, Connection> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Counts the commits of all programs.
fn generation(socket: &mut Socket) -> Result<u32, Error> {
    let mut generation = 0;
    let request = message::request(kind(libc::NFT_MSG_GETGEN), 0, libc::NLM_F_ACK, &[]);
    socket
        .ask(&request, |answer| generation = answer.attributes().array(1).map_or(0, u32::from_be_bytes))
        .map_err(Error::during("reach nftables"))?;
    Ok(generation)
}
