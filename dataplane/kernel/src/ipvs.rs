//! Enough of IPVS to drain virtual servers and delete them. The numbers are from `ip_vs.h`.

use std::net::SocketAddr;
use std::path::Path;

use nodeweir_link::netlink::{Attributes, Bus, GenericClient, Socket, attribute, nested};
use nodeweir_model::Protocol;

use crate::Error;
use crate::netfilter;

const DELETE_SERVER: u8 = 3;
const LIST_SERVERS: u8 = 4;
const SET_REAL_SERVER: u8 = 6;
const LIST_REAL_SERVERS: u8 = 8;

// The two attributes of a command.
const SERVER: u16 = 1;
const REAL_SERVER: u16 = 2;
// Those of a virtual server.
const FAMILY: u16 = 1;
const PROTOCOL: u16 = 2;
const ADDRESS: u16 = 3;
const PORT: u16 = 4;
// Those of a real server.
const WEIGHT: u16 = 4;
const ACTIVE_CONNECTIONS: u16 = 7;
const INACTIVE_CONNECTIONS: u16 = 8;

pub struct VirtualServer {
    pub protocol: Protocol,
    pub address: SocketAddr,
    /// The attribute that names it in a request.
    identity: Vec<u8>,
}

pub struct Ipvs(GenericClient);

impl Ipvs {
    /// `None` if the module is not loaded. Asking for it would load it.
    pub fn open() -> Result<Option<Self>, Error> {
        if !Path::new("/proc/thread-self/net/ip_vs").exists() {
            return Ok(None);
        }
        let socket = Socket::open(Bus::Generic, netfilter::BUFFER_BYTES).map_err(Error::during(netfilter::OPEN))?;
        let client = GenericClient::connect(socket, "IPVS").map_err(Error::during("reach IPVS"))?;
        Ok(Some(Self(client)))
    }

    /// Leaves out those that match a firewall mark instead of an address.
    pub fn virtual_servers(&mut self) -> Result<Vec<VirtualServer>, Error> {
        let mut servers = Vec::new();
        self.ask(LIST_SERVERS, libc::NLM_F_DUMP, &[], |it| servers.extend(it.get(SERVER).and_then(read_server)))
            .map_err(Error::during("list IPVS's virtual servers"))?;
        Ok(servers)
    }

    /// Makes the server take no new connections, and counts those that it still has, closing ones included.
    pub fn quiesce(&mut self, server: &VirtualServer) -> Result<u32, Error> {
        let mut connections = 0_u32;
        let mut changes = Vec::new();
        let mut quiesce = || {
            self.ask(LIST_REAL_SERVERS, libc::NLM_F_DUMP, &server.identity, |answer| {
                let Some(real) = answer.get(REAL_SERVER) else { return };
                let number = |kind| real.array(kind).map_or(0, u32::from_ne_bytes);
                connections += number(ACTIVE_CONNECTIONS) + number(INACTIVE_CONNECTIONS);
                // Of two attributes of one kind, the later counts.
                if number(WEIGHT) > 0 {
                    changes.push([real.0, &attribute(WEIGHT, &[0; 4])].concat());
                }
            })?;
            changes.iter().try_for_each(|real| {
                let request = [&server.identity[..], &nested(REAL_SERVER, real)].concat();
                self.ask(SET_REAL_SERVER, libc::NLM_F_ACK, &request, |_| ())
            })
        };
        quiesce().map_err(Error::during(format!("drain virtual server {}", server.address)))?;
        Ok(connections)
    }

    pub fn delete(&mut self, server: &VirtualServer) -> Result<(), Error> {
        self.ask(DELETE_SERVER, libc::NLM_F_ACK, &server.identity, |_| ())
            .map_err(Error::during(format!("delete virtual server {}", server.address)))
    }

    fn ask(
        &mut self,
        command: u8,
        flags: i32,
        attributes: &[u8],
        mut each: impl FnMut(Attributes),
    ) -> std::io::Result<()> {
        self.0.ask(command, flags, attributes, |answer| each(answer.attributes()))
    }
}

fn read_server(server: Attributes) -> Option<VirtualServer> {
    let family = u16::from_ne_bytes(server.array(FAMILY)?);
    let protocol = u16::from_ne_bytes(server.array(PROTOCOL)?);
    let bytes: [u8; 16] = server.array(ADDRESS)?;
    let ip = if i32::from(family) == libc::AF_INET { (*bytes.first_chunk::<4>()?).into() } else { bytes.into() };
    let identity = server.all().filter(|&(kind, _)| kind <= PORT).flat_map(|(kind, value)| attribute(kind, value.0));
    Some(VirtualServer {
        protocol: Protocol::from_number(protocol.try_into().ok()?)?,
        address: SocketAddr::new(ip, u16::from_be_bytes(server.array(PORT)?)),
        identity: nested(SERVER, &identity.collect::<Vec<_>>()),
    })
}
