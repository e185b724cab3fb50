//! Brings the plugin's leases to the enforcer. It has its own thread, so that no policy waits for the lease store.

use std::collections::HashMap;
use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::Result;
use nodeweir_cni::store::Store;
use nodeweir_link::Netlink;
use nodeweir_model::policy::Lease;
use nodeweir_model::services::Name;

use super::Enforcer;
use crate::worker::{Progress, Reconciler, Worker};

pub struct Leases {
    state_dir: PathBuf,
    netlink: Netlink,
    enforcer: Worker<Enforcer>,
}

impl Leases {
    pub fn new(state_dir: PathBuf, enforcer: Worker<Enforcer>) -> Result<Self> {
        Ok(Self { state_dir, netlink: Netlink::open()?, enforcer })
    }

    /// Of pods that have a link, and that the runtime has named.
    fn read(&mut self) -> Result<HashMap<IpAddr, Lease>> {
        let (stored, mut leases) = (Store::open_soon(&self.state_dir, &mut self.netlink)?.leases()?, HashMap::new());
        for lease in stored {
            if let (Some(namespace), Some(name)) = (lease.pod.namespace, lease.pod.name)
                && self.netlink.link(&lease.link)?.is_some()
            {
                let (pod, uid) = (Name::new(&namespace, &name), lease.pod.uid.map(Into::into));
                leases.insert(lease.address, Lease { pod, uid });
            }
        }
        Ok(leases)
    }
}

impl Reconciler for Leases {
    const NAME: &str = "leases";

    fn sync(&mut self) -> Result<Progress> {
        let leases = self.read().map_err(|error| format!("{error:#}"));
        let outcome = leases.as_ref().map(|_| Progress::DONE).map_err(|fault| anyhow::anyhow!("{fault}"));
        self.enforcer.tell(|enforcer| enforcer.set_leases(leases));
        outcome
    }
}
