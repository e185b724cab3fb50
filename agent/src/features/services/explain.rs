//! Asks the planner what becomes of connections to a Service.

use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use nodeweir_kernel::services::{Pods, Settings};
use nodeweir_link::{Netlink, Target as Hop};
use nodeweir_model::services::{Client, Disposition, Kind, Name, Planner, Policy, ServiceRoute, Step};
use nodeweir_model::{Frontend, Protocol};

use super::facts::Facts;
use super::tables::Tables;
use crate::declaration::explanation::{ClientPath, Endpoint, FrontendReport, Outcome, Question, Target};

/// Bounds the size of an answer, which lists every endpoint for every frontend.
const MAX_LINES: usize = 200_000;

pub fn answer(question: &Question, facts: &Facts, tables: &Tables) -> Result<Vec<FrontendReport>> {
    let report = |frontend: Frontend| {
        let route = facts.planner.route(frontend)?;
        let refusal = facts.planner.refusal(&route.plan.service);
        let kind = match route.kind {
            Kind::ClusterIp => "ClusterIP",
            Kind::NodePort => "NodePort",
            Kind::LoadBalancer => "LoadBalancer",
            Kind::ExternalIp => "ExternalIP",
        };
        Some(FrontendReport {
            fast_path: None,
            domain_name: None,
            paths: paths(facts, frontend, route, question)?,
            address: frontend.socket_address(),
            protocol: frontend.protocol().name().into(),
            kind: kind.into(),
            service: Some(route.plan.service.to_string()),
            affinity_seconds: route.plan.affinity_seconds,
            in_kernel: Some(refusal.is_none() && tables.holds(frontend, route)),
            refusal: refusal.map(Into::into),
        })
    };
    Ok(frontends(facts, &question.target)?.into_iter().filter_map(report).collect())
}

fn frontends(facts: &Facts, target: &Target) -> Result<Vec<Frontend>> {
    ensure!(facts.has_planned, "the agent has not listed the Services yet; see `nodeweir status`");
    match target {
        Target::Service(name) => of_service(&facts.planner, name),
        Target::DomainName(..) => Ok(Vec::new()),
        Target::Address(address) => {
            let on_node = facts.planner.node().node_port_addresses.contains(&address.ip());
            let at = |protocol| Frontend::bound_to(*address, protocol);
            let claimed = |protocol| {
                if on_node && facts.planner.route(at(protocol)).is_none() {
                    at(protocol).on_node()
                } else {
                    at(protocol)
                }
            };
            Ok([Protocol::Tcp, Protocol::Udp, Protocol::Sctp].map(claimed).into())
        }
    }
}

fn of_service(planner: &Planner, name: &Name) -> Result<Vec<Frontend>> {
    let frontends = planner.frontends_of(name).with_context(|| {
        format!("no Service {name} is proxied here: it does not exist, is headless or an ExternalName, or names another proxy")
    })?;
    let routes = frontends.iter().filter_map(|&frontend| planner.route(frontend));
    match (planner.refusal(name), routes.map(|route| 1 + route.plan.endpoints(Policy::Cluster).len()).sum::<usize>()) {
        (Some(cause), 0) => bail!("Service {name} is refused, and has no rules: {cause}"),
        (_, lines) if lines > MAX_LINES => {
            bail!("Service {name} is too large to list; give one ADDRESS:PORT of it")
        }
        _ => Ok(frontends.to_vec()),
    }
}

/// `None` if the client has no address of the frontend's family.
fn paths(facts: &Facts, frontend: Frontend, route: &ServiceRoute, question: &Question) -> Option<Vec<ClientPath>> {
    let settings = &facts.settings(frontend.family());
    let any = |is_pod, is_node| Client { ip: None, is_pod: is_pod && settings.pods.is_some(), is_node };
    let clients = match question.client(frontend.family()) {
        Some(ip) => vec![(ip.to_string(), classify(ip, settings))],
        None if question.from.is_empty() => {
            [("pods", any(true, false)), ("this node", any(false, true)), ("outside", any(false, false))]
                .map(|it| (it.0.into(), it.1))
                .into()
        }
        None => return None,
    };
    let step = Step::new(frontend, route, settings.masquerade());
    let mut dispositions: Vec<(Vec<String>, Disposition)> = Vec::new();
    for (name, disposition) in clients.into_iter().map(|(name, client)| (name, step.disposition(route, client))) {
        match dispositions.iter_mut().find(|known| known.1 == disposition) {
            Some(known) => known.0.push(name),
            None => dispositions.push((vec![name], disposition)),
        }
    }
    let path = |(clients, disposition)| {
        let (outcome, reason, policy) = match disposition {
            Disposition::Forwarded { policy, .. } => (Outcome::Forwarded, None, Some(policy)),
            Disposition::NoEndpoints => {
                (Outcome::Rejected, Some("the Service has no usable endpoint"), Some(Policy::Cluster))
            }
            Disposition::NoLocalEndpoints => {
                (Outcome::Dropped, Some("the traffic policy is Local, and no endpoint is here"), Some(Policy::Local))
            }
            Disposition::NotInSourceRanges => {
                (Outcome::Dropped, Some("the client is outside loadBalancerSourceRanges"), None)
            }
        };
        let endpoint_choices =
            policy.into_iter().flat_map(|policy| facts.planner.endpoint_choices(frontend, route, policy));
        ClientPath {
            clients,
            outcome,
            reason: reason.map(Into::into),
            masqueraded: matches!(disposition, Disposition::Forwarded { masqueraded: true, .. }),
            endpoints: endpoint_choices.map(|it| Endpoint::new(it.endpoint, it.chosen, it.reason)).collect(),
        }
    };
    Some(dispositions.into_iter().map(path).collect())
}

fn classify(ip: IpAddr, settings: &Settings) -> Client {
    let mut netlink = Netlink::open().ok();
    let hop = netlink.as_mut().and_then(|netlink| netlink.route_to(ip, None).ok()?).map(|route| route.target);
    let is_pod = match &settings.pods {
        None => false,
        Some(Pods::Range(range)) => range.contains(&ip),
        Some(Pods::Link(name)) => {
            let link = hop.and_then(Hop::link).and_then(|index| netlink?.link_at(index).ok()?);
            link.is_some_and(|link| {
                name.strip_suffix('*').map_or(link.name == *name, |prefix| link.name.starts_with(prefix))
            })
        }
    };
    Client { ip: Some(ip), is_pod, is_node: hop == Some(Hop::Local) }
}
