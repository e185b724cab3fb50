//! Keeps the pods under policy closed while the table is missing.
//!
//! The enforcer says which links need the table. A worker of its own attaches the programs, since that is slow.

mod attacher;
mod ledger;

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use nodeweir_kernel::bpf::{self, BackstopProgram, Hook, Need, Passage, PolicyNeeds};
use nodeweir_kernel::policy::PolicyTable;
use nodeweir_link::{Link, Netlink, Target};
use nodeweir_model::Family;
use nodeweir_model::policy::{Path as PolicyPath, Planner};

pub use self::attacher::Attacher;
use self::ledger::{Ledger, Subject};
use crate::runtime::backstop::{self, Attachments};
use crate::runtime::{Due, Pace, Runtime, Worker};
use crate::sources::Sources;
use crate::sources::local_pods::Snapshot;

pub const NAME: &str = "policy-backstop";

type Subjects = BTreeSet<Subject>;
type SubjectNeeds = Vec<(Subject, Option<Need>)>;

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
    /// What the map holds. `None` at the start, after an error, and while a pod is behind a bridge. Each plan then
    /// writes the whole map.
    ledger: Option<Ledger>,
    /// The way to these may have changed since the last plan was written.
    moved: BTreeSet<IpAddr>,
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
            ledger: None,
            moved: BTreeSet::new(),
            revision: None,
            attacher,
        })
    }

    pub fn set_local_pods(&mut self, snapshot: &Snapshot) {
        let new = snapshot.addresses_with_links();
        self.moved.extend(self.own_links.symmetric_difference(&new).map(|&(ip, _)| ip));
        self.own_links = new;
    }

    /// Call when a route to this range has come or gone.
    pub fn forget_routes(&mut self, is_affected: impl Fn(IpAddr) -> bool) -> Due {
        let forgotten = Vec::from_iter(self.routed_links.extract_if(|&ip, _| is_affected(ip)).map(|(ip, _)| ip));
        self.moved.extend(&forgotten);
        Due::soon_if(!forgotten.is_empty())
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

    /// Call before a commit, after which the table may stamp only the packets of the plan's subjects.
    pub fn narrow_to(&mut self, planner: &Planner) -> Result<()> {
        let Some((mut ledger, wanted)) = self.changes(planner, |path, ip| planner.has_subject(path, ip))? else {
            let needs = self.needs_of(&planner.subjects().collect())?;
            return Ok(self.needs.retain(&needs)?);
        };
        for (subject, need) in wanted {
            if ledger.need_of(subject) != need {
                self.enter(&mut ledger, subject, None)?;
            }
        }
        self.ledger = Some(ledger);
        Ok(())
    }

    /// Call after a commit.
    pub fn set(&mut self, planner: &Planner, tables: &[&PolicyTable]) -> Result<()> {
        let has_subject = |path, ip| tables.iter().any(|table| table.has_subject(path, ip));
        let Some((mut ledger, wanted)) = self.changes(planner, has_subject)? else {
            return self.set_all(&tables.iter().flat_map(|table| table.subjects()).collect());
        };
        for (subject @ (_, ip), need) in wanted {
            self.enter(&mut ledger, subject, need)?;
            if !PolicyPath::ALL.into_iter().any(|path| has_subject(path, ip)) {
                self.routed_links.remove(&ip);
            }
        }
        self.ledger = Some(ledger);
        Ok(())
    }

    /// Call once the tables and [`set`](Self::set) have had all of this plan.
    pub fn note_written(&mut self, planner: &Planner) {
        self.revision = Some(planner.revision());
        self.moved.clear();
    }

    /// Takes the ledger, along with the need of each subject that may have changed. `None` if all must be worked out.
    fn changes(
        &mut self,
        planner: &Planner,
        has_subject: impl Fn(PolicyPath, IpAddr) -> bool,
    ) -> Result<Option<(Ledger, SubjectNeeds)>> {
        let replanned = self.revision.and_then(|revision| planner.replanned_since(revision));
        let (Some(ledger), Some(replanned)) = (self.ledger.take(), replanned) else { return Ok(None) };
        let mut wanted = Vec::new();
        for ip in replanned | &self.moved {
            for path in PolicyPath::ALL {
                let way = if has_subject(path, ip) { self.way_to(ip)? } else { None };
                match way {
                    Some(Way::Bridge(_)) => return Ok(None),
                    Some(Way::Link(link)) => wanted.push(((path, ip), Some(need((path, ip), link)))),
                    None => wanted.push(((path, ip), None)),
                }
            }
        }
        Ok(Some((ledger, wanted)))
    }

    /// Gives one subject this need, or none.
    fn enter(&mut self, ledger: &mut Ledger, subject: Subject, need: Option<Need>) -> Result<()> {
        if ledger.need_of(subject) == need {
            return Ok(());
        }
        if let Some(unused) = ledger.remove(subject) {
            self.needs.remove(unused)?;
            self.attacher.tell(move |attacher| attacher.remove_need(unused));
        }
        if let Some(need) = need {
            ledger.insert(subject, need);
            self.needs.add(need)?;
            self.attacher.tell(move |attacher| attacher.add_need(need));
        }
        Ok(())
    }

    fn set_all(&mut self, subjects: &Subjects) -> Result<()> {
        let needs = self.needs_of(subjects)?;
        self.needs.set(&needs)?;
        self.routed_links.retain(|&ip, _| PolicyPath::ALL.into_iter().any(|path| subjects.contains(&(path, ip))));
        self.attacher.tell(|attacher| attacher.set_needs(needs));
        if self.has_bridge() {
            return Ok(());
        }
        let mut ledger = Ledger::default();
        for &subject @ (_, ip) in subjects {
            if let Some(Way::Link(link)) = self.way_to(ip)? {
                ledger.insert(subject, need(subject, link));
            }
        }
        self.ledger = Some(ledger);
        Ok(())
    }

    fn needs_of(&mut self, subjects: &Subjects) -> Result<BTreeSet<Need>> {
        let mut needs = BTreeSet::new();
        let mut behind_bridges = BTreeSet::new();
        for &subject @ (_, ip) in subjects {
            match self.way_to(ip)? {
                Some(Way::Link(link)) => _ = needs.insert(need(subject, link)),
                Some(Way::Bridge(link)) => _ = behind_bridges.insert(need(subject, link)),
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

fn need((path, ip): Subject, link: u32) -> Need {
    Need { link, family: Family::of(ip), passage: path.into() }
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
