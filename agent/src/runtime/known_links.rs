//! One worker's copy of the node's links. A refresh reads only those that have changed.
//!
//! The copy has a socket of its own, so it shows every link that was made before the refresh, however far the thread
//! that delivers events lags. ADD depends on that.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use anyhow::Result;
use nodeweir_link::{Backlog, Change, Link, Netlink};
use nodeweir_model::POD_LINK_PREFIX;

use super::resync::Resync;
use super::worker::{Due, Pace};

/// A link that goes within this time after a sync may have gone during it.
const DUMP_OVERLAP: Duration = Duration::from_secs(1);

pub struct KnownLinks {
    backlog: Backlog,
    resync: Resync,
    links: BTreeMap<u32, Link>,
    indexes: HashMap<String, u32>,
    /// They stay here until a sync has dealt with them, so one that fails loses none.
    touched: BTreeSet<u32>,
    /// What the last sync has looked at.
    last_touched: BTreeSet<u32>,
    last_sync: Instant,
}

/// How much a refresh has read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    /// The worker should read again whatever else it keeps of the kernel's state.
    Everything,
    Changes,
}

impl KnownLinks {
    /// How soon to sync after an event. A pod's start is a burst of them.
    pub const DUE: Due = Due::Within(Duration::from_millis(100));

    pub fn open(sync_period: Duration) -> Result<Self> {
        Ok(Self {
            backlog: Backlog::of_links()?,
            resync: Resync::every(sync_period),
            links: BTreeMap::new(),
            indexes: HashMap::new(),
            touched: BTreeSet::new(),
            last_touched: BTreeSet::new(),
            last_sync: Instant::now(),
        })
    }

    pub fn get(&self, index: u32) -> Option<&Link> {
        self.links.get(&index)
    }

    pub fn index_of(&self, name: &str) -> Option<u32> {
        self.indexes.get(name).copied()
    }

    pub fn all(&self) -> impl ExactSizeIterator<Item = &Link> {
        self.links.values()
    }

    /// The links that this sync must look at, those that have gone included.
    pub fn touched(&self) -> BTreeSet<u32> {
        self.touched.clone()
    }

    /// Has the sync look at these links, although they may not have changed.
    pub fn touch(&mut self, links: impl IntoIterator<Item = u32>) {
        self.touched.extend(links);
    }

    pub fn touch_all(&mut self) {
        self.resync.request();
    }

    /// Begins a sync.
    pub fn refresh(&mut self, netlink: &mut Netlink) -> Result<Extent> {
        for change in self.backlog.take() {
            match change {
                Change::Link(link) => _ = self.touched.insert(link.index),
                _ => self.resync.request(),
            }
        }
        if self.resync.is_due() {
            let links = netlink.links()?;
            self.touched.extend(std::mem::take(&mut self.links).into_keys());
            self.touched.extend(links.iter().map(|link| link.index));
            self.indexes.clear();
            links.into_iter().for_each(|link| self.insert(link));
            return Ok(Extent::Everything);
        }
        let mut has_lost_link = false;
        for index in self.touched() {
            let link = netlink.link_at(index)?;
            has_lost_link |= link.is_none();
            self.remove(index);
            link.into_iter().for_each(|link| self.insert(link));
        }
        // Up to Linux 6.12, a dump of qdiscs silently skips a link if another is deleted meanwhile.
        if has_lost_link && self.last_sync.elapsed() < DUMP_OVERLAP {
            self.touched.append(&mut self.last_touched);
        }
        Ok(Extent::Changes)
    }

    /// Ends a sync that has not failed. The next one looks at the `unfinished` links again.
    pub fn finish(&mut self, extent: Extent, unfinished: impl IntoIterator<Item = u32>) {
        // The plugin sets the alias while the link is down, and the kernel sends no event for that.
        let awaits_alias = |link: &Link| link.name.starts_with(POD_LINK_PREFIX) && !link.up && link.alias.is_empty();
        self.last_touched.clone_from(&self.touched);
        self.last_sync = Instant::now();
        self.touched.retain(|index| self.links.get(index).is_some_and(awaits_alias));
        self.touched.extend(unfinished);
        if extent == Extent::Everything {
            self.resync.note_done();
        }
    }

    pub fn pace(&self) -> Pace {
        self.resync.pace()
    }

    fn insert(&mut self, link: Link) {
        self.indexes.insert(link.name.clone(), link.index);
        self.links.insert(link.index, link);
    }

    fn remove(&mut self, index: u32) {
        // Another link may have the name by now.
        if let Some(link) = self.links.remove(&index)
            && self.index_of(&link.name) == Some(index)
        {
            self.indexes.remove(&link.name);
        }
    }
}

#[test]
fn the_copy_equals_the_kernels_list_after_every_kind_of_change() {
    let lab = nodeweir_lab::Lab::enter();
    let host = lab.host("a", nodeweir_lab::Subnet::Near);
    let mut netlink = host.enter(Netlink::open).unwrap();
    let mut known = host.enter(|| KnownLinks::open(Duration::from_hours(1))).unwrap();
    let mut after = |commands: &str| {
        host.ip(commands);
        let extent = known.refresh(&mut netlink).unwrap();
        let mut links = netlink.links().unwrap();
        links.sort_by_key(|link| link.index);
        let summary = |link: &Link| (link.index, link.name.clone(), link.alias.clone(), link.mtu);
        assert_eq!(Vec::from_iter(known.all().map(summary)), Vec::from_iter(links.iter().map(summary)));
        assert_eq!(known.indexes, links.into_iter().map(|link| (link.name, link.index)).collect());
        known.finish(extent, []);
        extent
    };
    assert_eq!(after("link show"), Extent::Everything);
    for commands in [
        "link add nwp1 type veth peer name other",
        "link set nwp1 alias late",
        "link set nwp1 name third\nlink set other name nwp1\nlink set third name other",
        "link delete nwp1\nlink add nwp1 type veth peer name other",
        "link set other netns router",
        "link set nwp1 up",
    ] {
        assert_eq!(after(commands), Extent::Changes, "{commands}");
    }
    let burst = String::from_iter((1..1000).map(|step| format!("link set nwp1 mtu {}\n", 1500 + step)));
    assert_eq!(after(&(burst + "link add lost type veth peer name unheard")), Extent::Everything);
    assert_eq!(after("link delete lost"), Extent::Changes);
}
