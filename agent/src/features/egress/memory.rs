//! Hands the gateways and the lanes' numbers on to the next agent, so that open connections survive.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::Path;

use anyhow::Result;
use nodeweir_cni::EGRESS_FILE;
use nodeweir_model::egress::{Claim, Message, Standing};
use serde::{Deserialize, Serialize};

use crate::runtime::Runtime;
use crate::runtime::state_file::{self, StateWriter};

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Stored {
    /// This node's end of the tunnel.
    pub end: Option<IpAddr>,
    pub lanes: BTreeMap<IpAddr, StoredLane>,
    /// The tunnel ends of the nodes that have used this one as a gateway.
    pub clients: BTreeSet<IpAddr>,
}

impl Stored {
    pub fn held(&self) -> impl Iterator<Item = (IpAddr, &StoredLane)> {
        self.lanes
            .iter()
            .filter(|(_, lane)| lane.gateway.is_some() && lane.gateway == self.end)
            .map(|(&at, it)| (at, it))
    }

    /// What a gateway answers until its lists are complete. Its kernel and its BGP routes go on meanwhile.
    pub fn answer(&self, from: IpAddr, message: &Message) -> Option<Message> {
        let Message::Question(question) = message else { return None };
        let (address, lane) = self.held().find(|&(address, _)| address == question.address)?;
        Some(Message::Claim(Claim {
            address,
            term: lane.term,
            is_news: false,
            standing: Standing::Staying,
            is_ready: self.clients.contains(&from),
            deputy: None,
            bystander: None,
        }))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct StoredLane {
    pub number: u8,
    /// Its end of the tunnel.
    pub gateway: Option<IpAddr>,
    pub term: u64,
}

/// `None` stands for a cluster without EgressAddresses, and so for no file.
pub struct Memory {
    writer: StateWriter<Option<Stored>>,
    pub last: Option<Stored>,
}

impl Memory {
    pub fn start(state_dir: &Path, runtime: &Runtime) -> Result<Self> {
        let path = state_dir.join(EGRESS_FILE);
        let folder = state_dir.to_owned();
        let write = move |stored: &Option<Stored>| state_file::write(&folder, EGRESS_FILE, stored.as_ref());
        let writer = StateWriter::start("egress-memory", runtime, write)?;
        Ok(Self { writer, last: path.exists().then(|| state_file::read(&path)) })
    }

    /// By the egress address.
    pub fn gateways(&self) -> BTreeMap<IpAddr, IpAddr> {
        let lanes = self.last.iter().flat_map(|stored| &stored.lanes);
        lanes.filter_map(|(&address, lane)| Some((address, lane.gateway?))).collect()
    }

    pub fn keep(&mut self, stored: Option<Stored>) {
        if self.last != stored {
            self.last.clone_from(&stored);
            self.writer.set(stored);
        }
    }
}

#[test]
fn the_first_format_opens_whole() {
    let first = serde_json::json!({
        "end": "10.244.1.0",
        "lanes": {"192.0.2.7": {"number": 1, "gateway": "10.244.2.0", "term": 4}},
        "clients": ["10.244.3.0"],
    });
    assert_eq!(serde_json::json!(serde_json::from_value::<Stored>(first.clone()).unwrap()), first);
}
