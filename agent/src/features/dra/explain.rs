//! For `explain`: what leaves or enters a pod by a claimed NIC never meets the node's rules, but only the NIC's.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use anyhow::Result;
use nodeweir_model::dra::{Attachment, ClaimCondition};
use nodeweir_model::drops::FlowEvent;
use nodeweir_model::policy::{Direction, Mode};
use nodeweir_model::services::Name;
use nodeweir_model::{Family, Protocol};
use serde::Serialize;

use super::attach::in_pod;
use super::policy::Policing;
use super::snapshot::Observed;
use super::status;
use crate::declaration::explanation::{
    AddressLocation, ClientPath, ConnectionVerdict, Endpoint, Ends, FrontendReport, Journey, OtherNode, Stage, Step,
    Target,
};

pub struct Explainer {
    pub claims: Vec<Observed>,
    pub state_dir: PathBuf,
    pub policing: Option<Policing>,
}

/// A device in one of this node's pods.
#[derive(Clone, Copy)]
struct Nic<'a> {
    claim: &'a Observed,
    attachment: &'a Attachment,
    condition: &'a ClaimCondition,
}

impl Nic<'_> {
    fn pod(self) -> Name {
        Name::new(&self.claim.namespace, &self.claim.pod_name)
    }
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct EndpointDetails {
    nic_policy: Vec<NicVerdict>,
}

#[derive(Serialize)]
struct NicVerdict {
    direction: &'static str,
    interface: String,
    allowed: bool,
    reason: String,
}

/// Where a connection comes from.
struct Client<'a> {
    address: IpAddr,
    /// The NIC that has the address.
    nic: Option<Nic<'a>>,
    /// Its pod, if that is on this node.
    pod: Option<Name>,
    /// The address is the node's, or that of a pod's primary interface, so the node's rules have had their say.
    is_of_pod_network: bool,
}

impl Explainer {
    pub fn step(self) -> Step {
        Step::new(Stage::Pod, move |journey| self.take(journey))
    }

    fn take(&self, Journey { question, frontends, ends, .. }: &mut Journey) -> Result<()> {
        let mut asked = question.from.clone();
        if let Target::Address(address) = question.target {
            asked.push(address.ip());
        }
        for frontend in frontends {
            if let Some(address) = question.client(Family::of(frontend.address.ip())) {
                let client = self.client(address, ends)?;
                self.follow(&client, frontend, ends)?;
            }
            frontend.notes.extend(status::notes(&self.claims, &asked));
        }
        Ok(())
    }

    fn nics(&self) -> impl Iterator<Item = Nic<'_>> {
        let attached = self.claims.iter().filter(|claim| claim.state.is_attached());
        attached
            .flat_map(|claim| claim.devices().map(move |(attachment, condition)| Nic { claim, attachment, condition }))
    }

    fn nic_at(&self, ip: IpAddr) -> Option<Nic<'_>> {
        self.nics().find(|nic| nic.attachment.ips().contains(&ip))
    }

    /// The pod on another node whose NIC has the address.
    fn remote_holder(&self, ip: IpAddr) -> Result<Option<Name>> {
        let Some(policing) = &self.policing else { return Ok(None) };
        let is_prepared_here = self.claims.iter().flat_map(|it| &it.attachments).any(|it| it.ips().contains(&ip));
        if is_prepared_here { Ok(None) } else { policing.with_verdicts(move |verdicts| verdicts.holder_of(ip)) }
    }

    fn client(&self, address: IpAddr, ends: &mut Ends) -> Result<Client<'_>> {
        if let Some(nic) = self.nic_at(address) {
            return Ok(Client { address, nic: Some(nic), pod: Some(nic.pod()), is_of_pod_network: false });
        }
        if let Some(pod) = self.remote_holder(address)? {
            ends.pods.insert(address, pod);
            ends.locations.insert(address, AddressLocation::Elsewhere);
            return Ok(Client { address, nic: None, pod: None, is_of_pod_network: false });
        }
        let pod = ends.pods.get(&address);
        let is_of_pod_network = pod.is_some() || ends.location(address) == Some(AddressLocation::Node);
        Ok(Client { address, nic: None, pod: pod.filter(|_| ends.is_here(address)).cloned(), is_of_pod_network })
    }

    /// The NIC by which the client's own routes send a packet, and the source that it gets.
    fn way_out(&self, client: &Client, server: IpAddr) -> Result<Option<(Nic<'_>, IpAddr)>> {
        for nic in self.nics().filter(|nic| Some(nic.pod()) == client.pod) {
            let Some((mut pod, link)) = in_pod::find(&self.state_dir, nic.claim, nic.attachment) else { continue };
            // Only a socket that is bound to the NIC's address meets the rules for that source.
            let bound = client.nic.map(|_| client.address);
            if let Some(way) = pod.netlink.way_to(server, bound)?.filter(|way| way.link == link.index) {
                return Ok(Some((nic, bound.or(way.source).unwrap_or(client.address))));
            }
        }
        Ok(None)
    }

    fn follow(&self, client: &Client, frontend: &mut FrontendReport, ends: &Ends) -> Result<()> {
        let Some(protocol) = frontend.protocol() else { return Ok(()) };
        let address = frontend.address;
        // A name's frontend has no address of its own.
        if !address.ip().is_unspecified() && self.bypasses_node(client, address.ip())? {
            let heading = if frontend.is_translated() { String::new() } else { frontend.text.heading.clone() };
            let path = ClientPath::forwarded(vec![client.address.to_string()], vec![Endpoint::chosen(address, "")]);
            *frontend = FrontendReport::unclaimed(FrontendReport::DIRECT, address, protocol, vec![path]);
            frontend.text.heading = heading;
        }
        let is_translated = frontend.is_translated();
        let Some(path) = frontend.paths.first_mut().filter(|path| !path.is_detour) else { return Ok(()) };
        let mut has_changed = false;
        for endpoint in path.chosen_mut() {
            let mut details = EndpointDetails::default();
            if !is_translated && self.bypasses_node(client, endpoint.address.ip())? {
                self.depart(client, protocol, endpoint, &mut details)?;
                has_changed = true;
            }
            if endpoint.verdict == Some(ConnectionVerdict::Allowed) {
                has_changed |= self.arrive(client, protocol, endpoint, &mut details)?;
            }
            if !details.nic_policy.is_empty() {
                endpoint.details.add(&details);
            }
        }
        if has_changed {
            let is_remote = ends.pods.contains_key(&client.address) && client.pod.is_none();
            frontend.verdict = Some(match path.verdict(|it| it.verdict.unwrap_or(ConnectionVerdict::Undecided)) {
                ConnectionVerdict::Allowed if is_remote => ConnectionVerdict::Undecided,
                verdict => verdict,
            });
        }
        Ok(())
    }

    fn bypasses_node(&self, client: &Client, server: IpAddr) -> Result<bool> {
        let comes_by_wire = !client.is_of_pod_network && client.pod.is_none() && self.nic_at(server).is_some();
        let stays_in_pod = self.nic_at(server).is_some_and(|nic| Some(nic.pod()) == client.pod);
        Ok(comes_by_wire || stays_in_pod || self.way_out(client, server)?.is_some())
    }

    /// Replaces all that the node's steps have said of the endpoint.
    fn depart(
        &self,
        client: &Client,
        protocol: Protocol,
        endpoint: &mut Endpoint,
        details: &mut EndpointDetails,
    ) -> Result<()> {
        let way_out = self.way_out(client, endpoint.address.ip())?;
        let reason = match way_out {
            Some((nic, _)) => format!("the pod's routes lead to {}, past the node's rules", nic.attachment.name),
            None => "a claimed NIC has the address, so the packet never meets the node's rules".into(),
        };
        *endpoint = Endpoint::chosen(endpoint.address, reason);
        endpoint.source = Some(way_out.map_or(client.address, |(_, source)| source));
        endpoint.verdict = Some(ConnectionVerdict::Allowed);
        match way_out {
            Some((nic, _)) => self.cross(nic, Direction::Egress, protocol, endpoint, details),
            None => Ok(()),
        }
    }

    /// Returns whether the server is a claimed NIC.
    fn arrive(
        &self,
        client: &Client,
        protocol: Protocol,
        endpoint: &mut Endpoint,
        details: &mut EndpointDetails,
    ) -> Result<bool> {
        let server = endpoint.address.ip();
        if let Some(nic) = self.nic_at(server) {
            if Some(nic.pod()) != client.pod {
                self.cross(nic, Direction::Ingress, protocol, endpoint, details)?;
            }
            return Ok(true);
        }
        let Some(pod) = self.remote_holder(server)? else { return Ok(false) };
        endpoint.next = Some(OtherNode::OfPod(pod.to_string()));
        endpoint.verdict = Some(ConnectionVerdict::Undecided);
        Ok(true)
    }

    fn cross(
        &self,
        nic: Nic,
        direction: Direction,
        protocol: Protocol,
        endpoint: &mut Endpoint,
        details: &mut EndpointDetails,
    ) -> Result<()> {
        let server = endpoint.address;
        let client = SocketAddr::new(endpoint.source.unwrap_or(Family::of(server.ip()).unspecified()), 0);
        let protocol = protocol.number();
        let flow =
            FlowEvent { cause: None, protocol, client, addressed_to: server, server, link: 0, is_to_node: false };
        let id = nic.attachment.id.clone();
        let [enforced, audited] = match &self.policing {
            Some(it) => it.with_verdicts(move |it| Mode::ALL.map(|mode| it.judge(&id, direction, mode, flow)))?,
            None => [None, None],
        };
        let interface = nic.attachment.name.clone();
        let (allowed, reason) = match enforced {
            _ if matches!(nic.condition, ClaimCondition::LinkDown | ClaimCondition::NoCarrier) => {
                (false, nic.condition.to_string().to_lowercase())
            }
            Some(decision) => (decision.allowed, decision.reason.on_nic()),
            None => (true, "no MultiNetworkPolicy isolates the NIC".into()),
        };
        let label = format!("{} on {interface}", direction.name());
        if allowed {
            endpoint.add_row(format!("{label} allowed"), &reason);
        } else {
            endpoint.add_row(format!("{label} DENIED"), &reason);
            endpoint.text.denials.push(format!("{label} denied: {reason}"));
            endpoint.verdict = Some(ConnectionVerdict::Dropped);
        }
        if let Some(decision) = audited.filter(|it| allowed && !it.allowed) {
            endpoint.add_row(format!("{label} in audit"), format!("would be denied: {}", decision.reason.on_nic()));
        }
        details.nic_policy.push(NicVerdict { direction: direction.name(), interface, allowed, reason });
        Ok(())
    }
}
