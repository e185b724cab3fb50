//! The directory of the cluster's Nodes.
//!
//! A Node changes with each heartbeat, and most of it is its images. So after the first list we watch only metadata,
//! and read a whole Node when there is cause to think that its addresses or ranges have changed.

mod feed;
mod reads;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use ipnet::IpNet;
use nodeweir_model::pod_network::Peer;
use nodeweir_model::services::Name;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::timeout;

pub(super) use self::feed::READS;
use self::feed::{Feed, KeptLabels};
use super::api::{Api, Detail, NewestVersion, Node, queries};
use super::directory::{Directory, ObjectChange};
use super::facts::Facts;
use super::watches::Watches;
use crate::runtime::Runtime;

/// The most Nodes whose condition one question reads, and how long it waits for them.
const MOST_CONDITIONS: usize = 32;
const CONDITION_DEADLINE: Duration = Duration::from_secs(3);

pub type NodeChange = ObjectChange<Arc<Node>>;

impl NodeChange {
    /// Whether this part of the Node has changed.
    pub fn affects<P: PartialEq>(&self, part: impl Fn(&Node) -> &P) -> bool {
        self.old.as_deref().map(&part) != self.new.as_deref().map(&part)
    }
}

#[derive(Clone)]
pub struct NamedNode {
    pub name: String,
    pub object: Arc<Node>,
}

/// What an address is to a Node, with the Node's name.
pub enum AddressOwner {
    Node(String),
    PodsOf(String),
}

/// It is empty unless a feature follows it.
#[derive(Clone)]
pub struct Nodes {
    pub(super) directory: Directory<Arc<Node>>,
    detail: watch::Sender<Detail>,
    api: Api,
    tasks: Handle,
}

impl Nodes {
    pub(super) fn new(own_name: &str, facts: &Facts, api: &Api, watches: &Watches, runtime: &Runtime) -> Self {
        // Labels are most of a Node's size here, and only selectors read them.
        let labels = if facts.pod_isolation.is_published() { KeptLabels::All } else { KeptLabels::None };
        let (detail, watched_detail) = watch::channel(Detail::Metadata);
        let newest = NewestVersion::default();
        let query = queries::nodes().watched_in(watched_detail).not_older_than(newest.clone());
        let own_node = queries::own_node(own_name);
        let feed_api = api.clone();
        let watches = watches.clone();
        let scope = runtime.scope.clone();
        let health = runtime.health.clone();
        let directory = Directory::fed_by(query.name, move |directory| {
            let feed = Feed::new(directory, labels);
            scope.task(feed.clone().keep_reading(feed_api, newest, health));
            let own_feed = feed.clone();
            watches.subscribe(&scope, query, move |update| feed.apply(update));
            watches.subscribe(&scope, own_node, move |update| own_feed.apply_own(update));
        });
        Self { directory, detail, api: api.clone(), tasks: Handle::current() }
    }

    /// With whole Nodes, every change of an address arrives at once, even if no agent tells of it.
    pub fn set_detail(&self, detail: Detail) {
        self.detail.send_if_modified(|old| std::mem::replace(old, detail) != detail);
    }

    /// Those of these Nodes that are not Ready. It asks the API server for the first few, and blocks.
    pub fn down_among<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> BTreeSet<&'a str> {
        let is_down = async |(position, name): (usize, &'a str)| {
            let mut node = self.get(name);
            if position < MOST_CONDITIONS
                && let Ok(Ok(mut found)) = timeout(CONDITION_DEADLINE, queries::node_named(name).list(&self.api)).await
            {
                node = found.pop().map(|(_, (_, node))| Arc::new(node));
            }
            node.is_none_or(|node| node.is_down).then_some(name)
        };
        let distinct: BTreeSet<&str> = names.into_iter().collect();
        self.tasks.block_on(join_all(distinct.into_iter().enumerate().map(is_down))).into_iter().flatten().collect()
    }

    pub fn count(&self) -> usize {
        self.directory.read(|nodes| nodes.len())
    }

    /// Of two Nodes with one address or range, the newer has it, unless only the older has had an agent.
    pub fn owners_of(&self, addresses: &BTreeSet<IpAddr>) -> BTreeMap<IpAddr, AddressOwner> {
        let mut found = Vec::new();
        self.directory.read(|nodes| {
            for (name, node) in nodes {
                let rank = || (node.peer.on_link.is_some(), node.peer.created, name.clone());
                let in_ranges =
                    node.peer.pod_ranges.iter().flat_map(|it| addresses.range(it.network()..=it.broadcast()));
                found.extend(in_ranges.map(|&ip| (rank(), ip, AddressOwner::PodsOf(name.name().into()))));
                let own = node.addresses.iter().filter(|ip| addresses.contains(ip));
                found.extend(own.map(|&ip| (rank(), ip, AddressOwner::Node(name.name().into()))));
            }
        });
        found.sort_by(|one, other| one.0.cmp(&other.0));
        found.into_iter().map(|(_, ip, owner)| (ip, owner)).collect()
    }

    pub fn get(&self, name: &str) -> Option<Arc<Node>> {
        self.directory.read(|nodes| nodes.get(&Name::new("", name)).cloned())
    }

    /// The names of the first `count` wanted Nodes that follow `name`, in a ring of all names.
    pub fn next_after(&self, name: &str, count: usize, is_wanted: impl Fn(&Node) -> bool) -> Vec<String> {
        let start = Name::new("", name);
        self.directory.read(|nodes| {
            let wanted = nodes.iter().filter(|(name, node)| **name != start && is_wanted(node));
            let mut ring = Vec::from_iter(wanted.map(|(name, _)| (*name < start, name)));
            if ring.len() > count {
                ring.select_nth_unstable(count);
            }
            ring.iter().take(count).map(|(_, name)| name.name().into()).collect()
        })
    }

    /// Oldest first. Of two Nodes with one address or range, the newer has replaced the other.
    pub fn all(&self) -> Vec<NamedNode> {
        let named = |(name, node): (&Name, &Arc<Node>)| NamedNode { name: name.name().into(), object: node.clone() };
        let mut all: Vec<NamedNode> = self.directory.read(|nodes| nodes.iter().map(named).collect());
        all.sort_by(|one, other| (one.object.peer.created, &one.name).cmp(&(other.object.peer.created, &other.name)));
        all
    }

    /// By the Nodes' names.
    pub fn peers(&self) -> BTreeMap<String, Peer> {
        self.all().into_iter().map(|NamedNode { name, object }| (name, object.peer.clone())).collect()
    }

    /// The `podCIDRs` of all Nodes.
    pub fn pod_ranges(&self) -> Vec<IpNet> {
        self.directory.read(|nodes| nodes.values().flat_map(|node| node.peer.pod_ranges.iter().copied()).collect())
    }
}
