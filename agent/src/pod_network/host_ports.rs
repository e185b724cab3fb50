//! Programs the hostPorts that the plugin has stored.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use nodeweir_cni::store::Store;
use nodeweir_kernel::host_ports::{HostPortTable, Mappings, TABLE};
use nodeweir_link::{Change, Netlink, sysctl};
use nodeweir_model::flows::Allowed;
use nodeweir_model::{Family, Frontend, POD_LINK_PREFIX, PerFamily, Protocol};

use crate::agent::Agent;
use crate::features::Feature;
use crate::flows::Flows;
use crate::worker::{Due, Progress, Reconciler, Worker};

pub struct HostPorts {
    agent: Arc<Agent>,
    netlink: Netlink,
    flows: Flows,
    tables: PerFamily<Option<HostPortTable>>,
    /// The links of the pods that have hostPorts.
    links: BTreeSet<String>,
    /// The mappings as of the last review of flows.
    reviewed: Option<Mappings>,
    /// UDP frontends that may have flows.
    udp: BTreeSet<Frontend>,
}

impl HostPorts {
    pub fn start(agent: &Arc<Agent>) -> Result<Worker<Self>> {
        let this = Self {
            agent: agent.clone(),
            netlink: Netlink::open()?,
            flows: Flows::start(agent)?,
            tables: PerFamily::default(),
            links: BTreeSet::new(),
            reviewed: None,
            udp: BTreeSet::new(),
        };
        Worker::start(agent, this)
    }
}

impl Feature for Worker<HostPorts> {
    fn link_change(&self, change: &Change) {
        if let Change::Link(link) = change
            && link.name.starts_with(POD_LINK_PREFIX)
            && !link.up
        {
            let name = link.name.clone();
            self.tell(move |this| Due::when(this.links.contains(&name)));
        }
    }

    fn interference(&self, table: &str) {
        if table == TABLE {
            self.tell(|this| {
                if this.reviewed.take().is_some() {
                    this.agent.repairing(TABLE);
                }
                this.tables = PerFamily::default();
                Due::SOON
            });
        }
    }
}

impl Reconciler for HostPorts {
    const NAME: &str = "host-ports";

    fn sync(&mut self) -> Result<Progress> {
        let stored = Store::open_soon(&self.agent.options.flags.state_dir, &mut self.netlink)?.host_ports()?;
        let mut mappings = Mappings::new();
        self.links.clear();
        for port in stored {
            // A row without a link is from a pod that vanished.
            if self.links.contains(&port.link) || self.netlink.link(&port.link)?.is_some() {
                mappings.insert(port.frontend, port.pod);
                self.links.insert(port.link);
            }
        }
        if self.reviewed.as_ref() == Some(&mappings) {
            return Ok(Progress::DONE);
        }

        self.reviewed = None;
        let is_udp = |frontend: &Frontend| frontend.protocol() == Protocol::Udp;
        self.udp.extend(mappings.keys().copied().filter(is_udp));
        self.flows.suspend(self.udp.iter().copied());
        for family in sysctl::families() {
            let own = mappings
                .iter()
                .filter(|(frontend, _)| frontend.family() == family)
                .map(|(&at, &pod)| (at, pod))
                .collect();
            self.tables[family] = Some(match self.tables[family].take() {
                Some(mut table) => table.update(own).map(|()| table)?,
                None => {
                    self.udp.extend(HostPortTable::installed(&self.agent.nftables, family)?.into_iter().filter(is_udp));
                    HostPortTable::load(self.agent.nftables.clone(), family, own)?
                }
            });
        }

        let mut addresses: Vec<_> = self.netlink.addresses()?.iter().map(|address| address.net.addr()).collect();
        addresses.retain(|&ip| ip != Family::V6.localhost());
        let allowed = |frontend| {
            (frontend, mappings.get(&frontend).map_or(Allowed::Untranslated, |&pod| Allowed::Endpoints([pod].into())))
        };
        self.flows.review(self.udp.iter().copied().map(allowed), &addresses);
        self.udp.retain(|frontend| mappings.contains_key(frontend));
        self.reviewed = Some(mappings);
        Ok(Progress::DONE)
    }
}
