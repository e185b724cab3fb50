//! Each address with its gateway, for `status`, `doctor` and the metrics.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::Result;
use nodeweir_model::Family;
use nodeweir_model::egress::{EgressAddress, Liveness, MOST_LANES};
use serde::Serialize;
use tracing::warn;

use super::connections;
use super::keeper::Keeper;
use crate::declaration::Row;
use crate::declaration::examination::{Assessment, fault, ok, warning};
use crate::runtime::metrics::Sample;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    ThisNode,
    OtherNode,
    NodeWithoutAgent,
    NoGateway,
    Invalid,
}

impl State {
    pub fn is_served(self) -> bool {
        !matches!(self, Self::NoGateway | Self::Invalid)
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AddressRow {
    pub name: String,
    pub address: IpAddr,
    pub state: State,
    pub gateway: Option<String>,
    /// Those of this node that use it.
    pods: usize,
    /// Why it is not served.
    pub problem: Option<String>,
    outranked_by: Option<String>,
}

impl AddressRow {
    /// A node that has no part in the address goes by the object's status.
    pub fn of(keeper: &Keeper, object: &EgressAddress, address: IpAddr) -> Self {
        let liaison = keeper.talks.as_ref().and_then(|talks| talks.liaisons.get(&address));
        let pods = keeper.residents.users.get(&address).copied().unwrap_or(0);
        let seen = match liaison {
            Some(liaison) => liaison.known_gateway().and_then(|(end, it)| Some((keeper.cluster.name_of(end)?, it))),
            None => object.status.records[Family::of(address)]
                .as_ref()
                .filter(|record| record.address == address)
                .map(|record| (record.gateway.as_str(), if record.is_lost { Liveness::Dead } else { Liveness::Alive })),
        };
        let (state, problem) = match seen {
            _ if object.flaw.is_some() => (State::Invalid, object.flaw.clone()),
            _ if liaison.is_none() && pods > 0 => {
                (State::NoGateway, Some(format!("this node already has a part in {MOST_LANES} other addresses")))
            }
            _ if liaison.is_some() && keeper.writer.tunnel_problem.is_some() => {
                (State::NoGateway, keeper.writer.tunnel_problem.clone())
            }
            None => (State::NoGateway, Some(format!("no node is the gateway of {address}"))),
            Some((node, Liveness::Dead)) => {
                (State::NoGateway, Some(format!("Node {node}, the gateway of {address}, does not answer")))
            }
            Some((_, Liveness::WithoutAgent)) => (State::NodeWithoutAgent, None),
            Some((node, _)) if node == keeper.own.name => (State::ThisNode, None),
            Some(_) => (State::OtherNode, None),
        };
        let conflict = keeper.residents.conflicts.get(&object.name).or(object.status.conflict());
        Self {
            name: object.name.clone(),
            address,
            state,
            gateway: seen.filter(|_| state.is_served()).map(|(node, _)| node.into()),
            pods,
            problem,
            outranked_by: conflict.map(|conflict| conflict.winner.clone()),
        }
    }
}

pub struct Overview {
    pub rows: Vec<AddressRow>,
    /// The objects that have not even one readable address, each with its flaw.
    unreadable: Vec<(String, String)>,
    backstop_problem: Option<String>,
}

impl Overview {
    pub fn of(keeper: &Keeper) -> Self {
        let objects = keeper.cluster.ranking.objects();
        let addresses =
            objects.iter().flat_map(|object| object.addresses.iter().flatten().map(move |&it| (object, it)));
        let unreadable = objects.iter().filter(|object| object.addresses.iter().all(Option::is_none));
        Self {
            rows: addresses.map(|(object, address)| AddressRow::of(keeper, object, address)).collect(),
            unreadable: unreadable.map(|it| (it.name.clone(), it.flaw.clone().unwrap_or_default())).collect(),
            backstop_problem: keeper.writer.backstop.problem.clone(),
        }
    }

    pub fn assess(&self) -> Result<Assessment> {
        let in_state = |state| self.rows.iter().filter(move |row| row.state == state);
        let flawed = in_state(State::Invalid).map(|row| (row.name.clone(), row.problem.clone().unwrap_or_default()));
        if let Some((name, flaw)) = self.unreadable.iter().cloned().chain(flawed).next() {
            let detail = format!("the pods of EgressAddress {name} cannot leave: {flaw}");
            return fault(detail, "correct it with `kubectl edit egressaddress`");
        }
        if let Some(AddressRow { name, problem: Some(problem), .. }) = in_state(State::NoGateway).next() {
            let fix = "check that its nodeSelector selects a running node that has the address in a link's subnet, or \
                       a BGP session, that port 28280 is open between the pod ranges, and that this node can make \
                       VXLAN links";
            return fault(format!("the pods of EgressAddress {name} cannot leave: {problem}"), fix);
        }
        if let Some(problem) = &self.backstop_problem {
            let detail = format!("after a flush of the ruleset, pods could leave with another address: {problem}");
            return warning(detail, "let the agent load eBPF programs");
        }
        if let Some((name, winner)) = self.rows.iter().find_map(|row| Some((&row.name, row.outranked_by.as_ref()?))) {
            return ok(format!("each has a gateway, and {winner} takes some of the traffic that {name} selects"));
        }
        let held = in_state(State::ThisNode).count();
        ok(if self.rows.is_empty() {
            "the cluster has none".into()
        } else {
            format!("this node is the gateway of {held} of {}", self.rows.len())
        })
    }

    /// Only of the addresses in which this node has a part, so that a large cluster has few series.
    pub fn samples(&self) -> Vec<Sample> {
        let held =
            BTreeSet::from_iter(self.rows.iter().filter(|row| row.state == State::ThisNode).map(|it| it.address));
        let usages = connections::port_usage(&held).inspect_err(|error| warn!("{error:#}")).unwrap_or_default();
        let unserved = self.rows.iter().filter(|row| !row.state.is_served()).count() + self.unreadable.len();
        let help = "Egress addresses that have no gateway, or are invalid";
        let mut samples = vec![Sample::gauge("egress_addresses_unserved", help, unserved as u64)];
        for row in &self.rows {
            let mut add = |name, help, value| {
                samples.push(
                    Sample::gauge(name, help, value).by("name", &row.name).by("address", &row.address.to_string()),
                );
            };
            if row.pods > 0 {
                add("egress_pods", "This node's pods that use an egress address", row.pods as u64);
            }
            if let Some(usage) = usages.get(&row.address).filter(|_| row.state == State::ThisNode) {
                add("egress_connections", "Connections that leave this gateway with the address", usage.connections);
                let help = "The address's ports that are in use towards its busiest destination, of 64512";
                add("egress_ports_used", help, usage.of_busiest_destination);
            }
        }
        samples
    }
}

impl Row for AddressRow {
    const HEADINGS: &[&str] = &["EGRESS ADDRESS", "ADDRESS", "GATEWAY", "PODS HERE", "NOTE"];

    fn cells(&self) -> Vec<String> {
        let without_agent = (self.state == State::NodeWithoutAgent).then(|| "the gateway's agent is down".into());
        let outranked = self.outranked_by.as_ref().map(|winner| format!("outranked by {winner}"));
        let note = self.problem.clone().or(without_agent).or(outranked).unwrap_or_default();
        let gateway = self.gateway.clone().unwrap_or_else(|| "none".into());
        vec![self.name.clone(), self.address.to_string(), gateway, self.pods.to_string(), note]
    }
}
