//! Keeps the pods under policy closed while the table is missing.
//!
//! The enforcer says which links need the table. A worker of its own attaches the programs, since that is slow.

mod attacher;

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use nodeweir_kernel::bpf::{self, BackstopProgram, Hook, Need, Passage, PolicyNeeds};
use nodeweir_link::{Link, Netlink, Target};
use nodeweir_model::Family;
use nodeweir_model::policy::{Path as PolicyPath, Planner};

pub use self::attacher::Attacher;
use crate::runtime::backstop::{self, Attachments};
use crate::runtime::{Due, Pace, Runtime, Worker};
use crate::sources::Sources;
use crate::sources::local_pods::Snapshot;

pub const NAME: &str = "policy-backstop";

/// A pod's address, and a way on which the table must see its packets.
pub type Subjects = BTreeSet<(PolicyPath, IpAddr)>;

/// How the node reaches a pod.
#[derive(Clone, Copy)]
enum Way {
    Link(u32),
    /// Other pods may be behind it too. No table tells which port a silent pod is on, so all ports share its needs.
    Bridge(u32),
}

/// The enforcer's end.
pub struct PolicyBackstop {
    needs: PolicyNeeds,
    netlink: Netlink,
    /// The links of our plugin's pods, which have no route yet when they are admitted.
    own_links: BTreeSet<(IpAddr, u32)>,
    /// The links of other plugins' pods, as far as they have been looked up.
    routed_links: HashMap<IpAddr, Option<Way>>,
    /// Read only for pods behind a bridge.
    links: Option<Vec<Link>>,
    /// The map has just the needs of these. `None` if the way to one of them may have changed.
    settled: Option<Subjects>,
    /// The last of the planner's revisions that the table and the map have had in full.
    revision: Option<u64>,
    pub attacher: Worker<Attacher>,
}

impl PolicyBackstop {
    pub fn start(hook: Hook, bpf_dir: &Path, runtime: &Runtime, sources: &Sources) -> Result<Self> {
        let pins = bpf_dir.join(PolicyNeeds::PINS);
        let was_pinned = pins.exists();
        let loaded = bpf::prepare(bpf_dir).and_then(|()| PolicyNeeds::load(bpf_dir));
        // An earlier agent's programs whose map we cannot reach would go on stopping pods that are no longer isolated.
        if loaded.is_err() || !was_pinned {
            backstop::detach_filters(BackstopProgram::OF_POLICY)?;
        }
        if loaded.is_err() {
            bpf::unpin(&pins)?;
        }
        let (backstop, needs) = loaded?;
        let attacher = attacher::start(NAME, Attachments::new(backstop, hook), runtime, sources)?;
        Ok(Self {
            needs,
            netlink: Netlink::open()?,
            own_links: BTreeSet::new(),
            routed_links: HashMap::new(),
            links: None,
            settled: None,
            revision: None,
            attacher,
        })
    }

    pub fn set_local_pods(&mut self, snapshot: &Snapshot) {
        let new = snapshot.addresses_with_links();
        let mut moved = self.own_links.symmetric_difference(&new);
        self.settled.take_if(|settled| moved.any(|&(ip, _)| is_subject(settled, ip)));
        self.own_links = new;
    }

    /// Call when a route to this range has come or gone.
    pub fn forget_routes(&mut self, is_affected: impl Fn(IpAddr) -> bool) -> Due {
        let has_forgotten = self.routed_links.extract_if(|&ip, _| is_affected(ip)).count() > 0;
        if has_forgotten {
            self.settled = None;
        }
        Due::soon_if(has_forgotten)
    }

    /// Call when a link has changed.
    pub fn forget_links(&mut self) -> Due {
        Due::soon_if(self.links.take().is_some())
    }

    /// `br_netfilter` can come or go at any time, and what a bridge needs depends on it.
    pub fn pace(&self) -> Pace {
        if self.has_bridge() { Pace::AgainIn(Duration::from_secs(1)) } else { Pace::Usual }
    }

    fn has_bridge(&self) -> bool {
        self.routed_links.values().any(|way| matches!(way, Some(Way::Bridge(_))))
    }

    /// Whether there is no need to call [`narrow_to`](Self::narrow_to) and [`set`](Self::set) for this plan.
    pub fn follows(&self, planner: &Planner) -> bool {
        self.settled.is_some() && self.revision == Some(planner.revision())
    }

    /// Call once the table and [`set`](Self::set) have had all of this plan.
    pub fn note_written(&mut self, planner: &Planner) {
        self.revision = Some(planner.revision());
    }

    /// Call before a commit, after which the table may stamp only the packets of these.
    pub fn narrow_to(&mut self, subjects: &Subjects) -> Result<()> {
        if self.settled.as_ref().is_some_and(|settled| settled.is_subset(subjects)) {
            return Ok(());
        }
        self.settled = None;
        let needs = self.needs_of(subjects)?;
        Ok(self.needs.retain(&needs)?)
    }

    /// Call after a commit, with the subjects that the table has.
    pub fn set(&mut self, subjects: &Subjects) -> Result<()> {
        if self.settled.as_ref() == Some(subjects) {
            return Ok(());
        }
        self.settled = None;
        let needs = self.needs_of(subjects)?;
        self.needs.set(&needs)?;
        self.routed_links.retain(|&ip, _| is_subject(subjects, ip));
        self.attacher.tell(|attacher| attacher.set_needs(needs));
        if !self.has_bridge() {
            self.settled = Some(subjects.clone());
        }
        Ok(())
    }

    fn needs_of(&mut self, subjects: &Subjects) -> Result<BTreeSet<Need>> {
        let mut needs = BTreeSet::new();
        let mut behind_bridges = BTreeSet::new();
        for &(path, ip) in subjects {
            let need = |link| Need { link, family: Family::of(ip), passage: path.into() };
            match self.way_to(ip)? {
                Some(Way::Link(link)) => _ = needs.insert(need(link)),
                Some(Way::Bridge(link)) => _ = behind_bridges.insert(need(link)),
                None => {}
            }
        }
        if !behind_bridges.is_empty() && self.links.is_none() {
            self.links = Some(self.netlink.links()?);
        }
        let links = self.links.as_deref().unwrap_or_default();
        needs.extend(behind_bridges.into_iter().flat_map(|need| at_bridge(need, links)));
        Ok(needs)
    }

    fn way_to(&mut self, ip: IpAddr) -> Result<Option<Way>> {
        if let Some(&(_, link)) = self.own_links.range((ip, 0)..=(ip, u32::MAX)).next() {
            return Ok(Some(Way::Link(link)));
        }
        if let Some(&way) = self.routed_links.get(&ip) {
            return Ok(way);
        }
        let link = match self.netlink.route_to(ip, None)?.map(|route| route.target) {
            Some(Target::Link(index)) => self.netlink.link_at(index)?,
            _ => None,
        };
        let way = link.and_then(|link| match &*link.kind {
            "veth" => Some(Way::Link(link.index)),
            "bridge" => Some(Way::Bridge(link.index)),
            _ => None,
        });
        self.routed_links.insert(ip, way);
        Ok(way)
    }
}

fn is_subject(subjects: &Subjects, ip: IpAddr) -> bool {
    [PolicyPath::Ingress, PolicyPath::Egress, PolicyPath::ToNode].iter().any(|&path| subjects.contains(&(path, ip)))
}

/// The needs of a bridge and its ports, for a pod behind it.
fn at_bridge(need: Need, links: &[Link]) -> Vec<Need> {
    let Some(bridge) = links.iter().find(|link| link.index == need.link).and_then(|link| link.bridge) else {
        return Vec::new();
    };
    let ports: Vec<&Link> = links.iter().filter(|link| link.controller == Some(need.link)).collect();
    let at_ports = |passage| ports.iter().map(move |port| Need { link: port.index, passage, ..need });
    // Tagged frames pass no hook, so a bridge that may carry others' VLANs cannot ask for stamps at its ports.
    let has_only_pods = !bridge.filters_vlans && ports.iter().all(|port| port.kind == "veth");
    match need.passage {
        // The bridge would take a held packet for a translated one, and no longer flood multicast.
        Passage::ToNode => Vec::new(),
        // The table never sees what passes between the ports, so that cannot need a stamp.
        _ if !bridge.calls_netfilter(need.family) => vec![need],
        Passage::Ingress if has_only_pods => at_ports(Passage::Ingress).collect(),
        // A translated packet can pass the bridge's own link before the gates have seen it.
        Passage::Ingress => Vec::new(),
        Passage::Egress if has_only_pods => at_ports(Passage::BetweenPorts).chain([need]).collect(),
        Passage::Egress | Passage::BetweenPorts => vec![need],
    }
}
