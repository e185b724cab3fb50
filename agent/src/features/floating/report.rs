//! Who answers for each address, for `status`, `doctor`, `explain` and the metrics.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use nodeweir_model::Mac;
use nodeweir_model::floating::Answerer;
use nodeweir_model::services::Name;
use serde::Serialize;

use crate::declaration::Row;
use crate::declaration::examination::{Assessment, fault, ok, warning};
use crate::declaration::explanation::FrontendReport;
use crate::runtime::metrics::Sample;
use crate::runtime::threads::lock;
use crate::sources::facts::Stance;

pub struct Observation {
    pub address: IpAddr,
    pub services: BTreeSet<Name>,
    pub stance: Stance,
    /// `None` if no link of this node has the address in its subnet.
    pub link: Option<String>,
    /// This node's name.
    pub node: Arc<str>,
    pub answerer: Answerer,
}

/// Sorted by address.
#[derive(Clone, Default)]
pub struct Observations(Arc<Mutex<Vec<Observation>>>);

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    ThisNode,
    OtherNode,
    NodeWithoutAgent,
    OtherMachine,
    Nobody,
    OffLink,
}

impl State {
    const ALL: [Self; 6] =
        [Self::ThisNode, Self::OtherNode, Self::NodeWithoutAgent, Self::OtherMachine, Self::Nobody, Self::OffLink];

    fn name(self) -> &'static str {
        match self {
            Self::ThisNode => "this-node",
            Self::OtherNode => "other-node",
            Self::NodeWithoutAgent => "node-without-agent",
            Self::OtherMachine => "other-machine",
            Self::Nobody => "nobody",
            Self::OffLink => "off-link",
        }
    }
}

#[derive(Serialize)]
pub struct AddressRow {
    address: IpAddr,
    link: Option<String>,
    answerer: &'static str,
    node: Option<Arc<str>>,
    /// Only of another machine.
    mac: Option<Mac>,
    services: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct FrontendDetails {
    floating_address: AddressRow,
}

impl Observation {
    fn state(&self) -> State {
        match self.answerer {
            _ if self.link.is_none() => State::OffLink,
            Answerer::ThisNode => State::ThisNode,
            Answerer::Node(_) => State::OtherNode,
            Answerer::NodeWithoutAgent(_) => State::NodeWithoutAgent,
            Answerer::OtherMachine { .. } => State::OtherMachine,
            Answerer::Nobody => State::Nobody,
        }
    }

    fn row(&self) -> AddressRow {
        let node = match &self.answerer {
            Answerer::ThisNode => Some(self.node.clone()),
            Answerer::Node(name) | Answerer::NodeWithoutAgent(name) => Some(name.clone()),
            Answerer::OtherMachine { .. } | Answerer::Nobody => None,
        };
        AddressRow {
            address: self.address,
            link: self.link.clone(),
            answerer: self.state().name(),
            node,
            mac: if let Answerer::OtherMachine { mac, .. } = self.answerer { Some(mac) } else { None },
            services: self.services.iter().map(Name::to_string).collect(),
        }
    }

    fn sentence(&self) -> String {
        let Self { address, node, .. } = self;
        let Some(link) = &self.link else {
            return format!("No link of this node has {address} in its subnet, so it cannot see who answers.");
        };
        match (&self.answerer, self.stance) {
            (Answerer::ThisNode, _) => format!("Node {node}, this one, answers for {address} on {link}."),
            (Answerer::Node(name), _) => format!("Node {name} answers for {address} on {link}."),
            (Answerer::NodeWithoutAgent(name), _) => {
                format!("Node {name} answers for {address} on {link}, and its agent is down.")
            }
            (Answerer::OtherMachine { mac, .. }, _) => {
                format!("Another machine, {mac}, answers for {address} on {link}, so no node does.")
            }
            (Answerer::Nobody, Stance::Abstains(cause)) => {
                format!("No node answers for {address} on {link}. This one does not, as {cause}.")
            }
            (Answerer::Nobody, Stance::Stands(_)) => format!("No node answers for {address} on {link} yet."),
        }
    }
}

impl Observations {
    pub fn set(&self, all: Vec<Observation>) {
        *lock(&self.0) = all;
    }

    pub fn set_answerers(&self, answerers: &BTreeMap<IpAddr, Answerer>) {
        for observation in lock(&self.0).iter_mut() {
            observation.answerer = answerers.get(&observation.address).cloned().unwrap_or(Answerer::Nobody);
        }
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.0).is_empty()
    }

    pub fn rows(&self) -> Vec<AddressRow> {
        lock(&self.0).iter().map(Observation::row).collect()
    }

    pub fn explain(&self, frontend: &mut FrontendReport) {
        let all = lock(&self.0);
        if let Ok(place) = all.binary_search_by_key(&frontend.address.ip(), |it| it.address) {
            frontend.text.lines_before_paths.push(all[place].sentence());
            frontend.details.add(&FrontendDetails { floating_address: all[place].row() });
        }
    }

    pub fn assess(&self) -> Result<Assessment> {
        let all = lock(&self.0);
        let some = |is_wanted: &dyn Fn(&Observation) -> bool| {
            let found = Vec::from_iter(all.iter().filter(|it| is_wanted(it)));
            let addresses = Vec::from_iter(found.iter().take(3).map(|it| match it.answerer {
                Answerer::OtherMachine { mac, .. } => format!("{} ({mac})", it.address),
                _ => it.address.to_string(),
            }));
            let more = if found.len() > 3 { format!(" and {} more", found.len() - 3) } else { String::new() };
            (!found.is_empty()).then(|| addresses.join(", ") + &more)
        };
        if let Some(addresses) = some(&|it| it.state() == State::OtherMachine) {
            let fix = "take the address out of its AddressPool or EgressAddress, or off that machine; if it is \
                       MetalLB's speaker, stop that";
            return fault(format!("another machine answers for {addresses}"), fix);
        }
        if let Some(addresses) = some(&|it| it.state() == State::OffLink && it.stance.willingness().is_some()) {
            let fix = "give the AddressPool or EgressAddress addresses from the nodes' subnet, or a nodeSelector \
                       that leaves this node out";
            return warning(format!("no running link of this node has the subnet of {addresses}"), fix);
        }
        if let Some(addresses) = some(&|it| it.state() == State::Nobody) {
            let fix = "check the nodeSelector of the AddressPool or EgressAddress, and that a Service with the policy \
                       Local has a ready pod";
            return warning(format!("no node answers for {addresses}"), fix);
        }
        let held = all.iter().filter(|it| it.state() == State::ThisNode).count();
        ok(format!("this node answers for {held} of {}", all.len()))
    }

    pub fn samples(&self) -> Vec<Sample> {
        let all = lock(&self.0);
        let count = |state: State| {
            // Egress addresses have metrics of their own, and need no controller.
            let count = all.iter().filter(|it| it.state() == state && !it.services.is_empty()).count() as u64;
            Sample::gauge("floating_addresses", "Floating addresses, by who answers", count)
                .by("answerer", state.name())
        };
        let held = all.iter().filter(|it| it.state() == State::ThisNode).map(|it| {
            Sample::gauge("floating_address_held", "An address that this node answers for", 1)
                .by("address", &it.address.to_string())
        });
        State::ALL.into_iter().map(count).chain(held).collect()
    }
}

impl Row for AddressRow {
    const HEADINGS: &[&str] = &["FLOATING ADDRESS", "LINK", "ANSWERED BY", "SERVICES"];

    fn cells(&self) -> Vec<String> {
        let who = self.node.as_deref().map(String::from).or(self.mac.map(|mac| mac.to_string()));
        let answerer = who.map_or(self.answerer.into(), |who| format!("{who} ({})", self.answerer));
        vec![self.address.to_string(), self.link.clone().unwrap_or_default(), answerer, self.services.join(", ")]
    }
}
