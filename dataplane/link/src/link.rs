use std::net::IpAddr;

use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::RouteNetlinkMessage::{self, DelLink, GetLink, NewLink, SetLink};
use netlink_packet_route::link::{
    InfoData, InfoIpVlan, InfoKind, InfoMacVlan, InfoVeth, InfoVlan, InfoVxlan, IpVlanMode, LinkAttribute, LinkFlags,
    LinkInfo, LinkLayerType, LinkMessage, MacVlanMode, State,
};
use nodeweir_model::nic::OffloadSizes;

use crate::error::optional;
use crate::{Bridge, Error, Mac, Namespace, Netlink, Vxlan};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub alias: String,
    pub mac: Mac,
    pub mtu: u32,
    pub max_mtu: Option<u32>,
    pub up: bool,
    pub carrier: bool,
    /// It is up and can send.
    pub running: bool,
    /// The index of a veth's other end, or of the link that this one is stacked on, in that link's namespace.
    pub peer: Option<u32>,
    pub peer_is_elsewhere: bool,
    /// As `ip link add` names it; empty for hardware.
    pub kind: String,
    pub is_ethernet: bool,
    /// The bridge, bond or VRF that it is part of.
    pub controller: Option<u32>,
    pub vxlan: Option<Vxlan>,
    pub vlan: Option<u16>,
    pub bridge: Option<Bridge>,
    /// The kernel will not move it to another namespace. Only Linux 6.15 and later say so.
    pub is_immovable: bool,
    pub offload_sizes: OffloadSizes,
}

#[derive(Clone, Copy, Debug)]
pub enum Child {
    Macvlan,
    Ipvlan,
    Vlan(u16),
}

/// What to change, in one request.
#[derive(Clone, Copy, Default)]
pub struct Edit<'a> {
    pub namespace: Option<&'a Namespace>,
    pub name: Option<&'a str>,
    pub mac: Option<Mac>,
    pub mtu: Option<u32>,
}

impl Edit<'_> {
    fn message(self) -> LinkMessage {
        let mut message = LinkMessage::default();
        if let Some(namespace) = self.namespace {
            message.attributes.push(LinkAttribute::NetNsFd(namespace.descriptor()));
        }
        if let Some(name) = self.name {
            message.attributes.push(LinkAttribute::IfName(name.into()));
        }
        if let Some(mac) = self.mac {
            message.attributes.push(LinkAttribute::Address(mac.0.into()));
        }
        if let Some(mtu) = self.mtu {
            message.attributes.push(LinkAttribute::Mtu(mtu));
        }
        message
    }
}

impl Link {
    pub(crate) fn read(message: LinkMessage) -> Self {
        let mut link = Self {
            index: message.header.index,
            up: message.header.flags.contains(LinkFlags::Up),
            carrier: message.header.flags.contains(LinkFlags::LowerUp),
            is_ethernet: message.header.link_layer_type == LinkLayerType::Ether,
            ..Self::default()
        };
        for attribute in message.attributes {
            match attribute {
                LinkAttribute::IfName(name) => link.name = name,
                LinkAttribute::IfAlias(alias) => link.alias = alias,
                LinkAttribute::Address(mac) => link.mac = Mac(mac.try_into().unwrap_or_default()),
                LinkAttribute::Mtu(mtu) => link.mtu = mtu,
                LinkAttribute::MaxMtu(most @ 1..) => link.max_mtu = Some(most),
                LinkAttribute::OperState(state) => link.running = state == State::Up,
                LinkAttribute::Link(peer) => link.peer = Some(peer),
                LinkAttribute::LinkNetNsId(_) => link.peer_is_elsewhere = true,
                LinkAttribute::Controller(index) => link.controller = Some(index),
                LinkAttribute::NetnsImmutable(is_immovable) => link.is_immovable = is_immovable,
                LinkAttribute::GsoMaxSize(size) => link.offload_sizes.gso = Some(size),
                LinkAttribute::GroMaxSize(size) => link.offload_sizes.gro = Some(size),
                LinkAttribute::GsoIpv4MaxSize(size) => link.offload_sizes.gso_ipv4 = Some(size),
                LinkAttribute::GroIpv4MaxSize(size) => link.offload_sizes.gro_ipv4 = Some(size),
                LinkAttribute::LinkInfo(infos) => {
                    if let Some(LinkInfo::Kind(kind)) = infos.first() {
                        link.kind = kind.to_string();
                    }
                    link.bridge = infos.iter().find_map(Bridge::read);
                    link.vlan = infos.iter().find_map(read_vlan);
                    link.vxlan = infos.into_iter().find_map(read_vxlan);
                }
                _ => {}
            }
        }
        link
    }
}

fn read_vlan(info: &LinkInfo) -> Option<u16> {
    let LinkInfo::Data(InfoData::Vlan(settings)) = info else { return None };
    settings.iter().find_map(|setting| if let InfoVlan::Id(id) = setting { Some(*id) } else { None })
}

fn read_vxlan(info: LinkInfo) -> Option<Vxlan> {
    let LinkInfo::Data(InfoData::Vxlan(settings)) = info else { return None };
    let mut vxlan = Vxlan::default();
    for setting in settings {
        match setting {
            InfoVxlan::Id(id) => vxlan.id = id,
            InfoVxlan::Port(port) => vxlan.port = port,
            InfoVxlan::Local(ip) => vxlan.local = Some(ip.into()),
            InfoVxlan::Local6(ip) => vxlan.local = Some(ip.into()),
            _ => {}
        }
    }
    Some(vxlan)
}

impl Netlink {
    pub fn link(&mut self, name: &str) -> Result<Option<Link>, Error> {
        let answers = optional(self.ask(format_args!("read link {name}"), GetLink(named(name, [])), 0))?;
        Ok(answers.and_then(|answers| read(answers).next()))
    }

    pub fn link_at(&mut self, index: u32) -> Result<Option<Link>, Error> {
        let mut request = LinkMessage::default();
        request.header.index = index;
        let answers = optional(self.ask(format_args!("read link {index}"), GetLink(request), 0))?;
        Ok(answers.and_then(|answers| read(answers).next()))
    }

    pub fn links(&mut self) -> Result<Vec<Link>, Error> {
        Ok(read(self.dump("list links", GetLink(LinkMessage::default()))?).collect())
    }

    /// Creates both ends in one step, the second inside `namespace`.
    pub fn create_veth(
        &mut self,
        name: &str,
        mac: Mac,
        mtu: u32,
        peer: &str,
        namespace: &Namespace,
    ) -> Result<Link, Error> {
        // One queue, as by default the kernel allocates one for each CPU.
        let shared = [LinkAttribute::Mtu(mtu), LinkAttribute::NumTxQueues(1), LinkAttribute::NumRxQueues(1)];
        let peer = named(peer, shared.iter().cloned().chain([LinkAttribute::NetNsFd(namespace.descriptor())]));
        let info = vec![LinkInfo::Kind(InfoKind::Veth), LinkInfo::Data(InfoData::Veth(InfoVeth::Peer(peer)))];
        self.create(name, info, shared.into_iter().chain([LinkAttribute::Address(mac.0.into())]))
    }

    pub fn create_vxlan(&mut self, name: &str, mac: Mac, Vxlan { id, port, local }: Vxlan) -> Result<Link, Error> {
        let mut settings = vec![InfoVxlan::Id(id), InfoVxlan::Port(port), InfoVxlan::Learning(false)];
        match local {
            Some(IpAddr::V4(ip)) => settings.push(InfoVxlan::Local(ip)),
            Some(IpAddr::V6(ip)) => settings.push(InfoVxlan::Local6(ip)),
            None => {}
        }
        let info = vec![LinkInfo::Kind(InfoKind::Vxlan), LinkInfo::Data(InfoData::Vxlan(settings))];
        self.create(name, info, [LinkAttribute::Address(mac.0.into())])
    }

    pub fn create_child(&mut self, child: Child, parent: &Link, settings: Edit) -> Result<(), Error> {
        let (kind, data) = match child {
            Child::Macvlan => (InfoKind::MacVlan, InfoData::MacVlan(vec![InfoMacVlan::Mode(MacVlanMode::Bridge)])),
            Child::Ipvlan => (InfoKind::IpVlan, InfoData::IpVlan(vec![InfoIpVlan::Mode(IpVlanMode::L2)])),
            Child::Vlan(id) => (InfoKind::Vlan, InfoData::Vlan(vec![InfoVlan::Id(id)])),
        };
        let operation = format!("create a {kind} child of {}", parent.name);
        let mut request = settings.message();
        let info = LinkAttribute::LinkInfo(vec![LinkInfo::Kind(kind), LinkInfo::Data(data)]);
        request.attributes.extend([LinkAttribute::Link(parent.index), info]);
        self.ask(operation, NewLink(request), NLM_F_CREATE | NLM_F_EXCL).map(drop)
    }

    /// A link that changes its namespace goes down, and loses its addresses and routes.
    pub fn edit(&mut self, link: &Link, edit: Edit) -> Result<(), Error> {
        let mut request = edit.message();
        request.header.index = link.index;
        self.ask(format_args!("change link {}", link.name), SetLink(request), 0).map(drop)
    }

    pub fn create_ifb(&mut self, name: &str, mtu: u32) -> Result<Link, Error> {
        self.create(name, vec![LinkInfo::Kind(InfoKind::Ifb)], [LinkAttribute::Mtu(mtu)])
    }

    pub(crate) fn create_wireguard(&mut self, name: &str) -> Result<Link, Error> {
        self.create(name, vec![LinkInfo::Kind(InfoKind::Wireguard)], [])
    }

    fn create(
        &mut self,
        name: &str,
        info: Vec<LinkInfo>,
        more: impl IntoIterator<Item = LinkAttribute>,
    ) -> Result<Link, Error> {
        let request = named(name, more.into_iter().chain([LinkAttribute::LinkInfo(info)]));
        self.ask(format_args!("create link {name}"), NewLink(request), NLM_F_CREATE | NLM_F_EXCL)?;
        self.existing_link(name)
    }

    pub fn existing_link(&mut self, name: &str) -> Result<Link, Error> {
        let missing =
            || Error::during(format_args!("read link {name}"))(std::io::Error::from_raw_os_error(libc::ENODEV));
        self.link(name)?.ok_or_else(missing)
    }

    pub fn set_up(&mut self, name: &str) -> Result<(), Error> {
        let mut request = named(name, []);
        request.header.flags = LinkFlags::Up;
        request.header.change_mask = LinkFlags::Up;
        self.ask(format_args!("bring up link {name}"), SetLink(request), 0).map(drop)
    }

    pub fn set_down(&mut self, name: &str) -> Result<(), Error> {
        let mut request = named(name, []);
        request.header.change_mask = LinkFlags::Up;
        self.ask(format_args!("take down link {name}"), SetLink(request), 0).map(drop)
    }

    pub fn set_mtu(&mut self, name: &str, mtu: u32) -> Result<(), Error> {
        self.ask(format_args!("set the MTU of {name} to {mtu}"), SetLink(named(name, [LinkAttribute::Mtu(mtu)])), 0)
            .map(drop)
    }

    /// An older kernel ignores the sizes that it lacks.
    pub fn set_offload_sizes(&mut self, name: &str, sizes: OffloadSizes) -> Result<(), Error> {
        let attributes = [
            sizes.gso.map(LinkAttribute::GsoMaxSize),
            sizes.gro.map(LinkAttribute::GroMaxSize),
            sizes.gso_ipv4.map(LinkAttribute::GsoIpv4MaxSize),
            sizes.gro_ipv4.map(LinkAttribute::GroIpv4MaxSize),
        ];
        let request = SetLink(named(name, attributes.into_iter().flatten()));
        self.ask(format_args!("set the offload sizes of {name}"), request, 0).map(drop)
    }

    pub fn set_alias(&mut self, name: &str, alias: String) -> Result<(), Error> {
        self.ask(format_args!("set the alias of {name}"), SetLink(named(name, [LinkAttribute::IfAlias(alias)])), 0)
            .map(drop)
    }

    /// Succeeds if the link is already gone.
    pub fn delete_link(&mut self, name: &str) -> Result<(), Error> {
        optional(self.ask(format_args!("delete link {name}"), DelLink(named(name, [])), 0)).map(drop)
    }
}

pub(crate) fn named(name: &str, more: impl IntoIterator<Item = LinkAttribute>) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.attributes.push(LinkAttribute::IfName(name.to_owned()));
    message.attributes.extend(more);
    message
}

fn read(answers: Vec<RouteNetlinkMessage>) -> impl Iterator<Item = Link> {
    answers.into_iter().filter_map(|answer| if let NewLink(link) = answer { Some(Link::read(link)) } else { None })
}
