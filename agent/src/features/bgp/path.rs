//! The way from this node to a router, and a TCP socket for it.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};

use nodeweir_link::{Address, LOOPBACK, Netlink, sign_segments, sysctl};
use nodeweir_model::Family;
use nodeweir_model::bgp::{NextHops, Peer};
use nodeweir_model::floating::Topology;
use socket2::{Domain, Socket, Type};

use super::failure::Failure;

/// Class selector 6, with which switches put routing protocols first.
const NETWORK_CONTROL: u32 = 0xc0;

/// Link-local addresses have their link as their scope.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Path {
    pub router: SocketAddr,
    /// Without a port.
    pub own: SocketAddr,
    pub is_on_link: bool,
}

impl Path {
    /// This blocks.
    pub fn find(router: SocketAddr, source: Option<IpAddr>) -> Result<Self, Failure> {
        let source = source.unwrap_or(Family::of(router.ip()).unspecified());
        let socket = UdpSocket::bind((source, 0)).map_err(Failure::during(format!("send from {source}")))?;
        // It sends nothing, but makes the kernel choose a source.
        let own = socket.connect(router).and_then(|()| socket.local_addr());
        let mut own = own.map_err(Failure::during(format!("find a route to {}", router.ip())))?;
        own.set_port(0);
        Ok(Self { router, own, is_on_link: addresses()?.iter().any(|address| address.net.contains(&router.ip())) })
    }

    /// This blocks.
    pub fn next_hops(&self, node_addresses: &[IpAddr]) -> Result<NextHops, Failure> {
        let all = addresses()?;
        let link = self.link(&all);
        let beside = all.iter().filter(|address| Some(address.link) == link).map(|address| address.net.addr());
        // The loopback link also has addresses that every node shares, such as the DNS cache's.
        let beside = beside.filter(|address| link != Some(LOOPBACK) || node_addresses.contains(address));
        Ok(NextHops::choose(self.own.ip(), &Vec::from_iter(beside), node_addresses))
    }

    /// The router may bring clients on a link that the node's default route does not use. This blocks.
    pub fn admit_clients(&self) -> Result<(), nodeweir_link::Error> {
        let mut netlink = Netlink::open()?;
        let index = self.link(&netlink.addresses()?);
        let Topology { links, main_routes, .. } = netlink.floating_topology()?;
        let mut ways_out = main_routes.iter().filter(|route| route.destination == Family::V4.everything());
        match links.iter().find(|link| Some(link.index) == index) {
            Some(link) if ways_out.all(|route| route.link != link.index) => sysctl::loosen_reverse_path(&link.name),
            _ => Ok(()),
        }
    }

    fn link(&self, addresses: &[Address]) -> Option<u32> {
        match self.own {
            SocketAddr::V6(own) if own.scope_id() != 0 => Some(own.scope_id()),
            own => addresses.iter().find(|address| address.net.addr() == own.ip()).map(|address| address.link),
        }
    }

    /// It is bound, and not connected yet.
    pub fn tcp_socket(&self, peer: &Peer) -> Result<Socket, Failure> {
        let socket = self.socket(Type::STREAM, peer.hop_limit()).and_then(|socket| {
            socket.set_tcp_nodelay(true)?;
            socket.bind(&self.own.into()).map(|()| socket)
        });
        let socket = socket.map_err(Failure::during("open a TCP socket"))?;
        if let Some(password) = &peer.password {
            sign_segments(&socket, self.router.ip(), password.as_bytes())
                .map_err(|error| Failure::OnNode(error.to_string()))?;
        }
        Ok(socket)
    }

    pub fn socket(&self, kind: Type, hop_limit: u8) -> io::Result<Socket> {
        let socket = Socket::new(Domain::for_address(self.router), kind, None)?;
        if self.router.is_ipv4() {
            socket.set_ttl_v4(hop_limit.into())?;
            socket.set_tos_v4(NETWORK_CONTROL)?;
        } else {
            socket.set_unicast_hops_v6(hop_limit.into())?;
            socket.set_tclass_v6(NETWORK_CONTROL)?;
        }
        Ok(socket)
    }
}

fn addresses() -> Result<Vec<Address>, Failure> {
    Netlink::open().and_then(|mut netlink| netlink.addresses()).map_err(|error| Failure::OnNode(error.to_string()))
}
