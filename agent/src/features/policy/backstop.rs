//! Keeps the pods under policy closed while the table is missing.
//!
//! The enforcer says which links need the table. A worker of its own attaches the programs, since that is slow.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use nodeweir_kernel::bpf::{self, BackstopProgram, Hook, Need, Passage, PolicyNeeds};
use nodeweir_link::{Change, LOOPBACK, Link, Netlink, Target};
use nodeweir_model::policy::Path as PolicyPath;
use nodeweir_model::{Family, POD_LINK_PREFIX};

use crate::runtime::backstop::{self, Attachments};
use crate::runtime::{Due, Inputs, Pace, Progress, Reconciler, Runtime, Worker};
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
    own_links: HashMap<IpAddr, u32>,
    /// The links of other plugins' pods, as far as they have been looked up.
    routed_links: HashMap<IpAddr, Option<Way>>,
    /// Read only for pods behind a bridge.
    links: Option<Vec<Link>>,
    /// What the attacher has last been told.
    told: Option<BTreeSet<Need>>,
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
        let attachments = Attachments::new(backstop, hook);
        let (attacher, pending) = runtime.worker(NAME);
        let told = attacher.clone();
        sources.on_link_change(move |change| {
            if !matches!(change, Change::Address(_)) {
                // A pod's start is a burst of events, and each sync lists all links and routes.
                told.tell(|_| Due::Within(Duration::from_millis(100)));
            }
        });
        pending.start(Attacher { attachments, netlink: Netlink::open()?, needs: None })?;
        Ok(Self {
            needs,
            netlink: Netlink::open()?,
            own_links: HashMap::new(),
            routed_links: HashMap::new(),
            links: None,
            told: None,
            attacher,
        })
    }

    pub fn set_local_pods(&mut self, snapshot: &Snapshot) {
        let pods = snapshot.pods.values().filter_map(|pod| Some((&pod.addresses, pod.link_index?)));
        self.own_links = pods.flat_map(|(addresses, link)| addresses.iter().map(move |&ip| (ip, link))).collect();
    }

    /// Call when a route to this range has come or gone.
    pub fn forget_routes(&mut self, is_affected: impl Fn(IpAddr) -> bool) -> Due {
        Due::soon_if(self.routed_links.extract_if(|&ip, _| is_affected(ip)).count() > 0)
    }

    /// Call when a link has changed.
    pub fn forget_links(&mut self) -> Due {
        Due::soon_if(self.links.take().is_some())
    }

    /// `br_netfilter` can come or go at any time, and what a bridge needs depends on it.
    pub fn pace(&self) -> Pace {
        let has_bridge = self.routed_links.values().any(|way| matches!(way, Some(Way::Bridge(_))));
        if has_bridge { Pace::AgainIn(Duration::from_secs(1)) } else { Pace::Usual }
    }

    /// Call before a commit, after which the table may stamp only the packets of these.
    pub fn narrow_to(&mut self, subjects: &Subjects) -> Result<()> {
        let needs = self.needs_of(subjects)?;
        Ok(self.needs.retain(&needs)?)
    }

    /// Call after a commit, with the subjects that the table has.
    pub fn set(&mut self, subjects: &Subjects) -> Result<()> {
        let needs = self.needs_of(subjects)?;
        self.needs.set(&needs)?;
        let addresses: BTreeSet<_> = subjects.iter().map(|&(_, ip)| ip).collect();
        self.routed_links.retain(|ip, _| addresses.contains(ip));
        if self.told.as_ref() != Some(&needs) {
            self.told = Some(needs.clone());
            self.attacher.tell(|attacher| {
                attacher.needs = Some(needs);
                Due::NOW
            });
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
        if let Some(&link) = self.own_links.get(&ip) {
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

pub struct Attacher {
    attachments: Attachments,
    netlink: Netlink,
    /// `None` until the table has been written.
    needs: Option<BTreeSet<Need>>,
}

impl Reconciler for Attacher {
    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        let Some(needs) = &self.needs else { return Ok(Progress::Waiting) };
        let links = self.netlink.links()?;
        let links_with = |passage| needs.iter().filter(move |need| need.passage == passage).map(|need| need.link);
        let mut wanted: BTreeSet<_> = links_with(Passage::ToNode).map(|link| (BackstopProgram::ToNode, link)).collect();
        let to_pods = links_with(Passage::Ingress).chain(links_with(Passage::BetweenPorts));
        wanted.extend(to_pods.map(|link| (BackstopProgram::Leaving, link)));
        if links_with(Passage::Egress).next().is_some() {
            let routed = self.netlink.routed_links()?;
            let is_way_out = |link: &&Link| {
                link.index != LOOPBACK && routed.contains(&link.index) || link.name.starts_with(POD_LINK_PREFIX)
            };
            wanted.extend(links.iter().filter(is_way_out).map(|link| (BackstopProgram::Leaving, link.index)));
        }
        self.attachments.keep(&mut self.netlink, &links, &wanted).map(Progress::Done)
    }

    fn pace(&self) -> Pace {
        self.attachments.pace()
    }
}
