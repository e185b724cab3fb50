//! Learns which names a pod has looked up, from copies of its DNS answers.
//!
//! The forwarder would see them too, but an audit must not change the way of a pod's queries.

mod asked_names;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nodeweir_kernel::dns_answers::{self, AnswerLog, AnswerTable};
use nodeweir_link::packet_path;
use nodeweir_model::policy::{DomainName, Planner};
use nodeweir_model::{Family, PerFamily};

use self::asked_names::AskedNames;
use super::forwarder::answer::Answer;
use crate::runtime::threads::{self, lock};
use crate::runtime::{ManagedTable, TableSpec};

/// One worker repairs this and the policy table, so a longer delay here would put off the repair of that one too.
pub const TABLE: TableSpec =
    TableSpec { repair_delay: Duration::from_millis(2), ..TableSpec::named(dns_answers::TABLE) };
/// The least time between two readings in the background, and the most answers that one takes.
const TURN: Duration = Duration::from_millis(50);
const ANSWERS_IN_A_TURN: usize = 250;

pub struct NameWatch {
    pub table: ManagedTable<AnswerTable>,
    shared: Arc<Mutex<Shared>>,
    /// Whether the kernel may have the table, perhaps since an earlier run.
    may_exist: PerFamily<bool>,
}

#[derive(Default)]
struct Shared {
    /// `None` until a pod is watched.
    log: Option<AnswerLog>,
    /// The UID of the pod at each watched address. An address can change hands, and a pod has two.
    pods: HashMap<IpAddr, Box<str>>,
    by_pod: HashMap<Box<str>, AskedNames>,
}

impl NameWatch {
    pub fn new(table: ManagedTable<AnswerTable>) -> Self {
        Self { table, shared: Arc::default(), may_exist: PerFamily::from_fn(|_| true) }
    }

    pub fn sync(&mut self, planner: &Planner) -> Result<()> {
        // `doctor` reports a kernel that cannot log.
        let watched = planner.watched_for_names().filter(|_| self.table.nftables.can_log());
        let pods: HashMap<IpAddr, Box<str>> = watched.map(|(ip, uid)| (ip, uid.into())).collect();
        let addresses = PerFamily::from_fn(|it| pods.keys().copied().filter(|&ip| it.has(ip)).collect::<BTreeSet<_>>());
        self.set_pods(pods)?;
        packet_path::families().try_for_each(|family| self.write(family, planner, &addresses[family]))
    }

    /// Reads the answers that wait. Call it before a look-up, since a connection follows its answer at once.
    pub fn catch_up(&self) {
        lock(&self.shared).read();
    }

    /// The names for which the pod at `client` has got this address, the latest first.
    pub fn names_of(&self, client: IpAddr, server: IpAddr) -> Vec<DomainName> {
        lock(&self.shared).asked_by(client).map(|asked| asked.of(server, Instant::now())).unwrap_or_default()
    }

    /// The addresses of its own family that the pod at `client` has got for this name.
    pub fn servers_of(&self, client: IpAddr, name: &DomainName) -> Vec<IpAddr> {
        let all = lock(&self.shared).asked_by(client).map(|asked| asked.servers_of(name, Instant::now()));
        all.into_iter().flatten().filter(|&server| Family::of(client).has(server)).collect()
    }

    fn set_pods(&self, pods: HashMap<IpAddr, Box<str>>) -> Result<()> {
        let shared = &mut *lock(&self.shared);
        let watched = HashSet::<_>::from_iter(pods.values());
        shared.by_pod.retain(|uid, _| watched.contains(uid));
        shared.pods = pods;
        if shared.log.is_none() && !shared.pods.is_empty() {
            let log = AnswerLog::open()?;
            let socket = log.as_fd().try_clone_to_owned()?;
            let reader = self.shared.clone();
            threads::spawn("dns-answers", move || {
                loop {
                    // After an interruption it only reads early.
                    let _ = poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
                    lock(&reader).read();
                    std::thread::sleep(TURN);
                }
            })?;
            shared.log = Some(log);
        }
        Ok(())
    }

    fn write(&mut self, family: Family, planner: &Planner, pods: &BTreeSet<IpAddr>) -> Result<()> {
        let dns = &planner.cluster_dns;
        let servers = Vec::from_iter(dns.cluster_ip(family).into_iter().chain(dns.caches[family]));
        if pods.is_empty() || servers.is_empty() {
            if self.may_exist[family] {
                self.table.remove(family)?;
                self.may_exist[family] = false;
            }
            return Ok(());
        }
        if self.table.get(family).is_some_and(|table| table.servers != servers) {
            self.table.forget(family);
        }
        self.may_exist[family] = true;
        let load = |nftables| AnswerTable::load(nftables, family, servers, pods);
        Ok(self.table.write(family, load, |table| table.update(pods))?)
    }
}

impl Shared {
    fn asked_by(&self, client: IpAddr) -> Option<&AskedNames> {
        self.by_pod.get(self.pods.get(&client)?)
    }

    fn read(&mut self) {
        let Some(log) = &mut self.log else { return };
        // A copy that is lost costs only a name.
        let _ = log.read(ANSWERS_IN_A_TURN, |client, reply| {
            if let Some(uid) = self.pods.get(&client)
                && let Some((name, servers)) = Answer::overheard(reply)
            {
                self.by_pod.entry(uid.clone()).or_default().note(&name, servers.into_iter(), Instant::now());
            }
        });
    }
}
