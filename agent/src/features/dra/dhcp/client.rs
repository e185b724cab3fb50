//! The exchanges with a DHCP server. Each blocks until it has an answer, or its time is up.

use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use dhcproto::v4::{DhcpOption, Flags, Message, MessageType, Opcode, OptionCode};
use ipnet::IpNet;
use k8s_openapi::jiff::Timestamp;
use nodeweir_link::Mac;

use super::lease::{self, Lease};
use super::wire::{Place, Wire};

/// Long enough for a server that first pings the address, and short enough for three claims in one of the kubelet's
/// calls.
const ACQUIRE_PATIENCE: Duration = Duration::from_secs(12);
const PATIENCE: Duration = Duration::from_secs(4);
const RESEND_PERIOD: Duration = Duration::from_millis(1500);

pub struct Client {
    pub wire: Wire,
    /// Tells clients apart that have one MAC, as ipvlan children do.
    pub id: String,
    /// The node's own, which a server that goes by the MAC offers to an ipvlan child.
    pub taboo: Vec<IpAddr>,
    pub cluster_ranges: Vec<IpNet>,
}

pub enum Renewal {
    Extended(Lease),
    Refused,
    Unanswered,
}

impl Client {
    pub fn acquire(mut self) -> Result<Lease> {
        let deadline = Instant::now() + ACQUIRE_PATIENCE;
        ensure!(self.wire.wait_for_carrier(deadline)?, "no DHCP server can answer, since the link has no carrier");
        let silence = || format!("no DHCP server has answered in {ACQUIRE_PATIENCE:?}");

        let discover = self.message(MessageType::Discover, Ipv4Addr::UNSPECIFIED, []);
        let (_, offer) = self.ask(&discover, None, &[MessageType::Offer], deadline)?.with_context(silence)?;
        let address = offer.yiaddr();
        let server = lease::server(&offer).context("the DHCP offer names no server")?;
        ensure!(!self.taboo.contains(&address.into()), "DHCP server {server} offers {address}, which is the node's");

        let chosen = [DhcpOption::RequestedIpAddress(address), DhcpOption::ServerIdentifier(server)];
        let mut request = self.message(MessageType::Request, Ipv4Addr::UNSPECIFIED, chosen);
        match self.request(request.set_xid(discover.xid()), None, address, deadline.max(Instant::now() + PATIENCE))? {
            Renewal::Extended(lease) => self.spare_the_cluster(lease),
            Renewal::Refused => bail!("DHCP server {server} has offered {address}, and then refused it"),
            Renewal::Unanswered => bail!(silence()),
        }
    }

    /// Or any machine on the network could draw the pod's DNS queries.
    fn spare_the_cluster(&self, mut lease: Lease) -> Result<Lease> {
        let is_inside = |net: IpNet| self.cluster_ranges.iter().any(|range| range.contains(&net));
        let Lease { server, address, .. } = lease;
        ensure!(!is_inside(address.into()), "DHCP server {server} gives {address}, which is in the cluster's ranges");
        lease.routes.retain(|route| !is_inside(route.destination));
        Ok(lease)
    }

    /// An extended lease has new times, and gives the pod the same as before.
    pub fn renew(self, lease: Lease) -> Result<Renewal> {
        let address = lease.address.addr();
        let has_address = self.wire.place == Place::HasAddress;
        let request = match has_address {
            true => self.message(MessageType::Request, address, []),
            // As a client after a reboot, since a reply to the address would not arrive.
            false => {
                self.message(MessageType::Request, Ipv4Addr::UNSPECIFIED, [DhcpOption::RequestedIpAddress(address)])
            }
        };
        let server = (has_address && Timestamp::now() < lease.rebinds).then_some((lease.next_hop, lease.server));
        Ok(match self.request(&request, server, address, Instant::now() + PATIENCE)? {
            Renewal::Extended(new) => {
                Renewal::Extended(Lease { address: lease.address, routes: lease.routes, mtu: lease.mtu, ..new })
            }
            other => other,
        })
    }

    /// A server does not answer this.
    pub fn release(mut self, lease: &Lease) -> Result<()> {
        ensure!(self.wire.wait_for_carrier(Instant::now() + PATIENCE)?, "the link has no carrier");
        let message =
            self.message(MessageType::Release, lease.address.addr(), [DhcpOption::ServerIdentifier(lease.server)]);
        let send = || self.wire.send(&message, Some((lease.next_hop, lease.server)));
        send()?;
        // The NIC has just come back to the node, and its switch may not forward for it yet.
        if self.wire.place == Place::Bare {
            std::thread::sleep(RESEND_PERIOD);
            send()?;
        }
        Ok(())
    }

    fn request(
        &self,
        request: &Message,
        server: Option<(Mac, Ipv4Addr)>,
        address: Ipv4Addr,
        deadline: Instant,
    ) -> Result<Renewal> {
        let asked = Timestamp::now();
        Ok(match self.ask(request, server, &[MessageType::Ack, MessageType::Nak], deadline)? {
            Some((sender, reply)) if reply.opts().has_msg_type(MessageType::Ack) && reply.yiaddr() == address => {
                Renewal::Extended(Lease::read(&reply, sender, asked).context("the DHCP server's answer is unusable")?)
            }
            Some(_) => Renewal::Refused,
            None => Renewal::Unanswered,
        })
    }

    /// Repeats the question until a reply of one of these `kinds` comes, from the server that it names, if any.
    fn ask(
        &self,
        question: &Message,
        server: Option<(Mac, Ipv4Addr)>,
        kinds: &[MessageType],
        deadline: Instant,
    ) -> Result<Option<(Mac, Message)>> {
        let is_answer = |reply: &Message| {
            (reply.opcode(), reply.xid()) == (Opcode::BootReply, question.xid())
                && kinds.iter().any(|&kind| reply.opts().has_msg_type(kind))
                && lease::server(question).is_none_or(|chosen| lease::server(reply) == Some(chosen))
        };
        while Instant::now() < deadline {
            self.wire.send(question, server)?;
            let resend = deadline.min(Instant::now() + RESEND_PERIOD);
            while let Some((sender, reply)) = self.wire.receive(resend)? {
                if is_answer(&reply) {
                    return Ok(Some((sender, reply)));
                }
            }
        }
        Ok(None)
    }

    fn message(&self, kind: MessageType, own: Ipv4Addr, more: impl IntoIterator<Item = DhcpOption>) -> Message {
        let none = Ipv4Addr::UNSPECIFIED;
        let mut message = Message::new(own, none, none, none, &self.wire.mac.0);
        if own.is_unspecified() {
            message.set_flags(Flags::default().set_broadcast());
        }
        let wanted = (kind != MessageType::Release).then(|| DhcpOption::ParameterRequestList(WANTED.into()));
        // Type 0 says that the rest is not a hardware address.
        let id = DhcpOption::ClientIdentifier([&[0], self.id.as_bytes()].concat());
        for option in [DhcpOption::MessageType(kind), id].into_iter().chain(wanted).chain(more) {
            message.opts_mut().insert(option);
        }
        message
    }
}

/// RFC 3442 wants the classless routes before the router.
const WANTED: [OptionCode; 6] = [
    OptionCode::SubnetMask,
    OptionCode::ClasslessStaticRoute,
    OptionCode::Router,
    OptionCode::InterfaceMtu,
    OptionCode::Renewal,
    OptionCode::Rebinding,
];
