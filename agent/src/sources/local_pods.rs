//! The one registry of the pods that our plugin has attached. It reads the lease store on a worker of its own, so
//! that no feature waits for that store's lock.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow};
use nodeweir_cni::store::{HostPort, Store};
use nodeweir_link::{Change, Netlink};
use nodeweir_model::POD_LINK_PREFIX;
use nodeweir_model::directory::LeaseHolder;
use nodeweir_model::services::Name;

use super::past_connections::PastConnections;
use crate::runtime::known_links::KnownLinks;
use crate::runtime::{Due, Inputs, Progress, Reconciler, Runtime, Scope, Subscribers, Worker};

const NAME: &str = "leases";

#[derive(Clone, Debug, Default)]
pub struct LocalPod {
    /// The index of the node's end of its veth, or `None` if the pod has vanished without a DEL.
    pub link_index: Option<u32>,
    pub addresses: Vec<IpAddr>,
    /// `None` if the runtime did not name the pod, or if its leases were rebuilt.
    pub holder: Option<LeaseHolder>,
    /// Its leases were rebuilt from its link after the database was lost.
    pub is_rebuilt: bool,
}

#[derive(Debug, Default)]
pub struct Snapshot {
    /// By the name of their link.
    pub pods: BTreeMap<String, LocalPod>,
    /// The hostPorts of the pods that still have a link, oldest first.
    pub host_ports: Vec<HostPort>,
    /// The addresses that were freed last, and that no pod has.
    pub freed: Vec<IpAddr>,
}

impl Snapshot {
    pub fn live_pods(&self) -> impl Iterator<Item = (&str, &LocalPod)> {
        self.pods.iter().filter(|(_, pod)| pod.link_index.is_some()).map(|(link, pod)| (&**link, pod))
    }

    /// Each address of a live pod, with the index of its link.
    pub fn addresses_with_links(&self) -> BTreeSet<(IpAddr, u32)> {
        let pods = self.pods.values().filter_map(|pod| Some((&pod.addresses, pod.link_index?)));
        pods.flat_map(|(addresses, link)| addresses.iter().map(move |&ip| (ip, link))).collect()
    }

    /// The live pods that the runtime has named.
    pub fn named_pods(&self) -> impl Iterator<Item = (&Name, &LocalPod)> {
        self.live_pods().filter_map(|(_, pod)| Some((&pod.holder.as_ref()?.pod, pod)))
    }
}

/// A snapshot, or why the store cannot be read.
pub type Reading = Result<Arc<Snapshot>, String>;

#[derive(Clone)]
pub struct LocalPods {
    pub past_connections: PastConnections,
    registry: Worker<Registry>,
    subscribers: Subscribers<Reading>,
}

impl LocalPods {
    pub(super) fn start(runtime: &Runtime, state_dir: &Path) -> Result<Self> {
        let (registry, pending) = runtime.worker(NAME);
        let subscribers = Subscribers::default();
        pending.start(Registry {
            state_dir: state_dir.into(),
            netlink: Netlink::open()?,
            links: KnownLinks::open(runtime.sync_period)?,
            subscribers: subscribers.clone(),
            snapshot: Arc::default(),
            lost_host_ports: Vec::new(),
        })?;
        Ok(Self {
            past_connections: PastConnections::open(runtime.nftables.announcer().clone())?,
            registry,
            subscribers,
        })
    }

    pub(super) fn follow<R: Reconciler>(&self, scope: &Scope, worker: &Worker<R>, set: fn(&mut R, Reading) -> Due) {
        let worker = worker.clone();
        worker.set_input(NAME, Inputs::Incomplete);
        self.subscribers.add(scope, move |reading| {
            worker.tell(move |reconciler| set(reconciler, reading));
            worker.set_input(NAME, Inputs::Current);
        });
        self.registry.tell(|_| Due::NOW);
    }

    /// Reads the store now. Every follower gets that reading before any message that is sent after this returns.
    pub async fn refresh(&self) -> Result<Arc<Snapshot>> {
        self.registry.synced().await?;
        Ok(self.latest().await)
    }

    /// The last snapshot, which lags a new pod by some milliseconds.
    pub async fn latest(&self) -> Arc<Snapshot> {
        self.registry.ask(|registry| registry.snapshot.clone()).await
    }

    /// As [`latest`](Self::latest), from any thread but the async one.
    pub fn latest_blocking(&self) -> Result<Arc<Snapshot>> {
        self.registry.ask_blocking(|registry| registry.snapshot.clone())
    }

    /// Stores again the hostPorts that were lost with the database.
    pub fn restore_host_ports(&self, ports: Vec<HostPort>) {
        self.registry.tell(|registry| {
            registry.lost_host_ports = ports;
            Due::NOW
        });
    }

    pub(super) fn link_changed(&self, change: &Change) {
        // A pod's link is down when it has just been made, and when it is being deleted.
        let comes_or_goes = matches!(change, Change::Link(link) if link.name.starts_with(POD_LINK_PREFIX) && !link.up);
        if comes_or_goes || matches!(change, Change::Unknown) {
            self.registry.tell(|_| Due::SOON);
        }
    }
}

pub struct Registry {
    state_dir: PathBuf,
    netlink: Netlink,
    links: KnownLinks,
    subscribers: Subscribers<Reading>,
    snapshot: Arc<Snapshot>,
    lost_host_ports: Vec<HostPort>,
}

impl Registry {
    fn read(&mut self) -> Result<Arc<Snapshot>> {
        let mut store = Store::open_soon(&self.state_dir, &mut self.netlink)?;
        if !self.lost_host_ports.is_empty() {
            // The newest row owns a port, so restoring an old row would take the port from a pod that has it by now.
            let mut stored = store.host_ports()?;
            stored.retain(|port| self.netlink.link(&port.link).is_ok_and(|link| link.is_some()));
            self.lost_host_ports.retain(|port| stored.iter().all(|it| it.frontend != port.frontend));
            store.restore_host_ports(&self.lost_host_ports)?;
            self.lost_host_ports.clear();
        }
        let leases = store.leases()?;
        let mut host_ports = store.host_ports()?;
        let freed = store.freed()?;
        drop(store);

        let mut pods = BTreeMap::<_, LocalPod>::new();
        for lease in leases {
            let pod = pods.entry(lease.link).or_default();
            let stored = lease.pod;
            let name = stored.namespace.zip(stored.name).map(|(namespace, name)| Name::new(&namespace, &name));
            pod.holder = name.map(|pod| LeaseHolder { pod, uid: stored.uid.map(Into::into) });
            pod.is_rebuilt = lease.is_rebuilt;
            pod.addresses.push(lease.address);
        }
        // After the store, since an ADD makes its link before it gives up the store's lock.
        let extent = self.links.refresh(&mut self.netlink)?;
        self.links.finish(extent, []);
        for (link, pod) in &mut pods {
            pod.link_index = self.links.index_of(link);
        }
        host_ports.retain(|port| pods.get(&port.link).is_some_and(|pod| pod.link_index.is_some()));
        Ok(Arc::new(Snapshot { pods, host_ports, freed }))
    }
}

impl Reconciler for Registry {
    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        let reading = self.read().map_err(|error| format!("{error:#}"));
        self.subscribers.notify(reading.clone());
        self.snapshot = reading.map_err(|problem| anyhow!(problem))?;
        Ok(Progress::DONE)
    }
}
