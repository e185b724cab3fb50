//! Hands the plan on to the next agent, which can then renew the routes before the API server answers.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use ipnet::IpNet;
use nodeweir_model::bgp::Attributes;
use serde::{Deserialize, Serialize};

use super::plan::{Plan, PlannedPeer};
use crate::runtime::Runtime;
use crate::runtime::state_file::{self, StateWriter};

pub const FILE: &str = "bgp-v1.json";
/// The file's time says when an agent last ran. Call [`Memory::keep`] this often.
pub const PERIOD: Duration = Duration::from_secs(10);

#[derive(Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Stored {
    peers: BTreeMap<String, PlannedPeer>,
    addresses: Vec<Group>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    egress_addresses: BTreeSet<IpAddr>,
    pod_ranges: Vec<IpNet>,
    node_addresses: Vec<IpAddr>,
}

#[derive(Deserialize, Serialize)]
struct Group {
    attributes: Arc<Attributes>,
    prefixes: Vec<IpNet>,
}

pub struct Memory {
    path: PathBuf,
    pub writer: StateWriter<Plan>,
    last: Option<Plan>,
}

impl Memory {
    pub fn start(state_dir: &Path, runtime: &Runtime) -> Result<Self> {
        let folder = state_dir.to_owned();
        let writer = StateWriter::start("bgp-memory", runtime, move |plan| write(&folder, plan))?;
        Ok(Self { path: state_dir.join(FILE), writer, last: None })
    }

    /// Nothing if no agent has run for `restart_time`. The routers have dropped the routes by then, and the node's
    /// rules are too stale to bring them back.
    pub fn recall(&self, restart_time: Duration) -> Plan {
        let age = fs::metadata(&self.path).and_then(|file| file.modified()).ok().and_then(|time| time.elapsed().ok());
        if age.is_some_and(|age| age < restart_time + PERIOD) { read(&self.path) } else { Plan::default() }
    }

    pub fn keep(&mut self, plan: &Plan) {
        let touch = || File::open(&self.path)?.set_modified(SystemTime::now());
        if self.last.as_ref() != Some(plan) || !plan.peers.is_empty() && touch().is_err() {
            self.last = Some(plan.clone());
            self.writer.set(plan.clone());
        }
    }
}

fn read(path: &Path) -> Plan {
    let Stored { peers, addresses, egress_addresses, pod_ranges, node_addresses } = state_file::read(path);
    let routes = addresses.iter().flat_map(|group| group.prefixes.iter().map(|&it| (it, group.attributes.clone())));
    Plan { peers, addresses: Arc::new(routes.collect()), egress_addresses, pod_ranges, node_addresses }
}

fn write(folder: &Path, plan: &Plan) -> Result<()> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (prefix, attributes) in plan.addresses.iter() {
        groups.entry(attributes.clone()).or_default().push(*prefix);
    }
    let Plan { peers, egress_addresses, pod_ranges, node_addresses, .. } = plan.clone();
    let addresses = groups.into_iter().map(|(attributes, prefixes)| Group { attributes, prefixes }).collect();
    let stored = Stored { peers, addresses, egress_addresses, pod_ranges, node_addresses };
    state_file::write(folder, FILE, Some(&stored).filter(|stored| !stored.peers.is_empty()))
}

#[test]
fn the_first_format_opens_whole() {
    let first = include_str!("version-1.json");
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(FILE);
    fs::write(&path, first).unwrap();
    let plan = read(&path);
    assert_eq!((plan.peers.len(), plan.addresses.len()), (2, 4));
    write(folder.path(), &plan).unwrap();
    let parse = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();
    assert_eq!(parse(&fs::read_to_string(path).unwrap()), parse(first));
}
