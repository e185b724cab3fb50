//! Asks the planner what becomes of connections to a Service.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, bail, ensure};
use nodeweir_kernel::services::{Pods, Settings};
use nodeweir_link::{Link, Netlink, Target as Hop};
use nodeweir_model::drops::Cause;
use nodeweir_model::services::{
    Client, Connection, Disposition, EndpointChoice, Kind, Name, Planner, Policy, PortPlan, Scheduler, ServiceRoute,
    Step,
};
use nodeweir_model::{Family, Frontend, POD_LINK_PREFIX, Protocol};

use super::facts::Facts;
use super::tables::Tables;
use crate::declaration::explanation::{ClientPath, Endpoint, FrontendReport, Frontends, Outcome, Question, Target};

/// Bounds the size of an answer, which lists every endpoint for every frontend.
const MAX_LINES: usize = 200_000;

type Only = (SocketAddr, &'static str);

pub struct Explainer<'a> {
    pub question: Question,
    pub facts: &'a Facts,
    pub tables: &'a Tables,
}

impl Explainer<'_> {
    pub fn answer(&self, earlier: Frontends) -> Result<Frontends> {
        let planner = &self.facts.planner;
        ensure!(self.facts.has_planned, "the agent has not listed the Services yet; see `nodeweir status`");
        Ok(match &self.question.target {
            Target::Service(name) => Some(
                of_service(planner, name)?.into_iter().filter_map(|at| self.report(at, planner.route(at)?)).collect(),
            ),
            Target::DomainName(..) => earlier,
            Target::Address(address) => earlier.map(|all| all.into_iter().map(|it| self.at(*address, it)).collect()),
        })
    }

    /// Goes through what a packet meets, in the kernel's order: a Service, a hostPort, the guard, and a listener.
    fn at(&self, address: SocketAddr, mut earlier: FrontendReport) -> FrontendReport {
        let Ok(protocol) = earlier.protocol.parse() else { return earlier };
        let planner = &self.facts.planner;
        let frontend = Frontend::bound_to(address, protocol);
        if let Some(report) = planner.route_to(frontend).and_then(|(at, route)| self.report(at, route)) {
            return report;
        }
        if earlier.is_claimed {
            return earlier;
        }
        if let Some(report) = self.guarded(address, protocol) {
            return report;
        }
        let Some(route) = planner.route(frontend.on_node()) else { return earlier };
        let localhost = self.facts.options.node_port_addresses.localhost(frontend.family());
        if localhost == Some(address.ip()) && protocol != Protocol::Sctp {
            return self.localhost(address, route);
        }
        let remark = match self.question.is_to_node {
            true => "it does not answer on this address; see --nodeport-addresses",
            false => "if another Node has this address, that Node chooses the endpoint",
        };
        earlier.notes.push(format!("The port is a NodePort of Service {}, but {remark}.", route.plan.service));
        earlier
    }

    /// `None` if the client has no address of the frontend's family.
    fn report(&self, frontend: Frontend, route: &ServiceRoute) -> Option<FrontendReport> {
        let refusal = self.facts.planner.refusal(&route.plan.service);
        let kind = match route.kind {
            Kind::ClusterIp => "ClusterIP",
            Kind::NodePort => "NodePort",
            Kind::LoadBalancer => "LoadBalancer",
            Kind::ExternalIp => "ExternalIP",
        };
        let paths = self.paths(frontend, route)?;
        Some(FrontendReport {
            in_kernel: Some(refusal.is_none() && self.tables.holds(frontend, route)),
            refusal: refusal.map(Into::into),
            ..self.of_port(kind, frontend.socket_address(), &route.plan, paths)
        })
    }

    fn of_port(&self, kind: &str, address: SocketAddr, plan: &PortPlan, paths: Vec<ClientPath>) -> FrontendReport {
        let fallback = self.facts.planner.fallback(&plan.service);
        let mut notes = Vec::from_iter(fallback.map(|cause| format!("The Service is served at random, as {cause}.")));
        let refused_ips: Option<&str> = self.facts.planner.refused_ip(&plan.service);
        notes.extend(refused_ips.map(|cause| format!("Not all addresses of the Service are served, as {cause}.")));
        if plan.scheduler == Scheduler::Maglev && !self.question.from.is_empty() && self.question.from_port.is_none() {
            notes.push("The endpoint depends on the client's port, which --from ADDRESS:PORT gives.".into());
        }
        FrontendReport {
            service: Some(plan.service.to_string()),
            affinity_seconds: plan.affinity_seconds,
            scheduler: Some(plan.scheduler.to_string()),
            notes,
            ..FrontendReport::claimed(kind, address, plan.protocol, paths)
        }
    }

    /// For a port that a ClusterIP lacks, and for a ClusterIP that no Service has.
    fn guarded(&self, address: SocketAddr, protocol: Protocol) -> Option<FrontendReport> {
        let ip = address.ip();
        let family = Family::of(address.ip());
        let service = self.facts.planner.owners(&[ip].into()).get(&ip).map(ToString::to_string);
        let is_in_range = self.facts.service_ranges(family).iter().any(|range| range.contains(&ip));
        let cause = match service {
            Some(_) => Cause::UnknownPort,
            None if is_in_range && !self.question.is_to_node => Cause::UnallocatedAddress,
            None => return None,
        };
        let path = ClientPath::stopped(self.question.clients(family), cause);
        let mut report =
            FrontendReport { service, ..FrontendReport::unclaimed("ClusterIP", address, protocol, vec![path]) };
        if cause == Cause::UnallocatedAddress {
            report.notes.push("If a Service names another proxy, that proxy gets the packet first.".into());
        }
        Some(report)
    }

    fn localhost(&self, address: SocketAddr, route: &ServiceRoute) -> FrontendReport {
        let plan = &route.plan;
        let clients = vec!["this node".into()];
        let frontend = Frontend::bound_to(address, plan.protocol).on_node();
        let path = match (plan.endpoints(plan.external_policy), plan.endpoints(Policy::Cluster)) {
            (_, []) => ClientPath::stopped(clients, Cause::NoEndpoints),
            // Nothing listens then, so the client is refused and not dropped.
            ([], _) => {
                ClientPath { outcome: Outcome::Rejected, ..ClientPath::stopped(clients, Cause::NoLocalEndpoints) }
            }
            _ => ClientPath { masqueraded: true, ..ClientPath::forwarded(clients, Vec::new()) },
        };
        let only = self.hashed(frontend, plan, plan.external_policy).filter(|_| plan.affinity_seconds.is_none());
        let path = ClientPath { endpoints: self.endpoints(frontend, route, plan.external_policy, only), ..path };
        let mut report = self.of_port("NodePort", address, plan, vec![path]);
        report.notes.push("The agent itself carries connections on the loopback, so they need it running.".into());
        report
    }

    /// `only` is the one endpoint that the question's client gets, with the reason.
    fn endpoints(&self, frontend: Frontend, route: &ServiceRoute, policy: Policy, only: Option<Only>) -> Vec<Endpoint> {
        let endpoint = |it: EndpointChoice| match only.filter(|_| it.chosen) {
            Some((only, why)) if only == it.endpoint => Endpoint::new(only, true, format!("{}, and {why}", it.reason)),
            Some(_) => Endpoint::new(it.endpoint, false, format!("{}, but for other clients", it.reason)),
            None => Endpoint::new(it.endpoint, it.chosen, it.reason),
        };
        self.facts.planner.endpoint_choices(frontend, route, policy).into_iter().map(endpoint).collect()
    }

    fn remembered(&self, frontend: Frontend, plan: &PortPlan, policy: Policy) -> Option<Only> {
        let client = plan.affinity_seconds.and(self.question.client(frontend.family()))?;
        Some((self.tables.remembered(frontend, policy, client)?, "the client sticks to it"))
    }

    fn hashed(&self, frontend: Frontend, plan: &PortPlan, policy: Policy) -> Option<Only> {
        let port = if plan.scheduler == Scheduler::Maglev { self.question.from_port? } else { 0 };
        let connection = Connection { client: (self.question.client(frontend.family())?, port).into(), frontend };
        Some((plan.scheduler.endpoint_for(connection, plan.endpoints(policy))?, "the client's hash selects it"))
    }

    /// `None` if the client has no address of the frontend's family.
    fn paths(&self, frontend: Frontend, route: &ServiceRoute) -> Option<Vec<ClientPath>> {
        let question = &self.question;
        let settings = &self.facts.settings(frontend.family());
        let any = |is_pod: bool, is_node: bool| Client {
            ip: None,
            is_pod: is_pod && settings.pods.is_some(),
            is_spared: is_pod && settings.spares_own_pods,
            is_node,
        };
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
            let (path, policy) = match disposition {
                Disposition::Forwarded { policy, masqueraded } => {
                    (ClientPath { masqueraded, ..ClientPath::forwarded(clients, Vec::new()) }, policy)
                }
                Disposition::NoEndpoints => (ClientPath::stopped(clients, Cause::NoEndpoints), Policy::Cluster),
                Disposition::NoLocalEndpoints => (ClientPath::stopped(clients, Cause::NoLocalEndpoints), Policy::Local),
                Disposition::NotInSourceRanges => return ClientPath::stopped(clients, Cause::SourceRanges),
            };
            let only =
                self.remembered(frontend, &route.plan, policy).or_else(|| self.hashed(frontend, &route.plan, policy));
            ClientPath { endpoints: self.endpoints(frontend, route, policy, only), ..path }
        };
        Some(dispositions.into_iter().map(path).collect())
    }
}

fn of_service(planner: &Planner, name: &Name) -> Result<Vec<Frontend>> {
    let frontends = planner.frontends_of(name).with_context(|| {
        format!("no Service {name} is proxied here: it does not exist, is headless or an ExternalName, or names another proxy")
    })?;
    let routes = frontends.iter().filter_map(|&frontend| planner.route(frontend));
    // Each slot is read back from the kernel.
    let slots =
        |ServiceRoute { plan, .. }: &ServiceRoute| 1 + plan.scheduler.slots(plan.endpoints(Policy::Cluster).len());
    match (planner.refusal(name), routes.map(slots).sum::<usize>()) {
        (Some(cause), 0) => bail!("Service {name} is refused, and has no rules: {cause}"),
        (_, lines) if lines > MAX_LINES => {
            bail!("Service {name} is too large to list; give one ADDRESS:PORT of it")
        }
        _ => Ok(frontends.to_vec()),
    }
}

fn classify(ip: IpAddr, settings: &Settings) -> Client {
    let mut netlink = Netlink::open().ok();
    let hop = netlink.as_mut().and_then(|netlink| netlink.route_to(ip, None).ok()?).map(|route| route.target);
    let link: Option<Link> = hop.and_then(Hop::link).and_then(|index| netlink?.link_at(index).ok()?);
    let link_name: &str = link.as_ref().map_or("", |link| &link.name);
    let is_pod: bool = match &settings.pods {
        None => false,
        Some(Pods::Range(range)) => range.contains(&ip),
        Some(Pods::Link(name)) => name.strip_suffix('*').map_or(link_name == name, |it| link_name.starts_with(it)),
    };
    let is_spared: bool = settings.spares_own_pods && link_name.starts_with(POD_LINK_PREFIX);
    Client { ip: Some(ip), is_pod, is_spared, is_node: hop == Some(Hop::Local) }
}
