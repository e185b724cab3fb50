//! Asks the planner what becomes of connections to a Service.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, bail, ensure};
use nodeweir_kernel::services::{Pods, Settings, causes};
use nodeweir_link::packet_path::dnat;
use nodeweir_link::{Link, Netlink, Target as Hop};
use nodeweir_model::services::{
    Client, Disposition, EndpointChoice, FrontendKind, HashInput, Name, Planner, Policy, PortPlan, Scheduler,
    ServiceRoute, Step as KernelStep,
};
use nodeweir_model::{Family, Frontend, POD_LINK_PREFIX, Protocol};
use serde::Serialize;

use super::sync::Syncer;
use super::tables::Tables;
use super::view::ClusterView;
use crate::declaration::explanation::{
    AddressLocation, ClientPath, Endpoint, ExplainKeys, FrontendReport, Journey, Outcome, Question, Stage, Step,
    Target, UnknownService,
};
use crate::runtime::Worker;

/// Bounds the size of an answer, which lists every endpoint for every frontend.
const MAX_LINES: usize = 200_000;

pub const KEYS: ExplainKeys =
    ExplainKeys { frontend_values: &["service", "affinitySeconds", "inKernel", "refusal"], ..ExplainKeys::NONE };

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct FrontendDetails {
    /// The Service that owns the frontend. After a conflict, it may not be the Service that the user asked about.
    service: Option<String>,
    affinity_seconds: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    scheduler: Option<&'static str>,
    in_kernel: Option<bool>,
    /// Why the Service's current spec was refused, so that it still has its earlier rules.
    refusal: Option<String>,
}

impl FrontendDetails {
    fn of_port(plan: &PortPlan) -> Self {
        Self {
            service: Some(plan.service.to_string()),
            affinity_seconds: plan.affinity_seconds,
            scheduler: Some(plan.scheduler.name()),
            ..Self::default()
        }
    }

    fn add_to(self, mut report: FrontendReport) -> FrontendReport {
        let heading = &mut report.text.heading;
        if let Some(service) = &self.service {
            *heading += &format!(" of Service {service}");
        }
        if let Some(name) = self.scheduler.filter(|&name| name != Scheduler::Random.name()) {
            *heading += &format!(", scheduler {name}");
        }
        if let Some(seconds) = self.affinity_seconds {
            *heading += &format!(", clients stick for {seconds} s");
        }
        if let Some(is_in_kernel) = self.in_kernel {
            *heading += if is_in_kernel { ", in the kernel" } else { ", NOT IN THE KERNEL as planned" };
        }
        if let Some(cause) = &self.refusal {
            report.text.lines_before_paths.push(format!("Refused, as {cause}. These are its last good rules."));
        }
        report.details.add(&self);
        report
    }
}

/// The one endpoint that the question's client gets, with the reason.
type Pinned = (SocketAddr, &'static str);

pub fn steps(syncer: &Worker<Syncer>) -> Vec<Step> {
    vec![
        Step::on_worker(Stage::Naming, syncer, name_frontends),
        Step::on_worker(Stage::Prerouting(dnat::SERVICES), syncer, translate),
        Step::on_worker(Stage::Prerouting(dnat::SERVICE_GUARD), syncer, guard_or_listen),
    ]
}

pub fn steps_while_off() -> Vec<Step> {
    let refuse_names = Step::new(Stage::Naming, |journey| {
        let is_named = matches!(journey.question.target, Target::Service(_));
        ensure!(!is_named, UnknownService("this agent runs with --services=false".into()));
        Ok(())
    });
    let doubt = Step::new(Stage::Routed, |Journey { frontends, ends, .. }| {
        for frontend in frontends {
            let Some(ip) = frontend.chosen().next().map(|endpoint| endpoint.address.ip()) else { continue };
            let is_routed = matches!(ends.location(ip), Some(AddressLocation::Node | AddressLocation::Elsewhere));
            if is_routed && !ends.pods.contains_key(&ip) {
                frontend.doubt =
                    Some("This agent runs with --services=false, so another proxy may translate the address.");
            }
        }
        Ok(())
    });
    vec![refuse_names, doubt]
}

fn name_frontends(syncer: &Syncer, journey: &mut Journey) -> Result<()> {
    ensure!(syncer.view.has_planned, "the agent has not listed the Services yet; see `nodeweir status`");
    let Target::Service(name) = &journey.question.target else { return Ok(()) };
    let planner = &syncer.view.planner;
    let explainer = Explainer::new(syncer, &journey.question);
    let reports = of_service(planner, name)?.into_iter().filter_map(|at| explainer.report(at, planner.route(at)?));
    let reports = reports.collect();
    journey.resolve_target(reports);
    Ok(())
}

fn translate(syncer: &Syncer, Journey { question, frontends, .. }: &mut Journey) -> Result<()> {
    let Target::Address(address) = question.target else { return Ok(()) };
    let explainer = Explainer::new(syncer, question);
    for frontend in frontends {
        let Some(protocol) = frontend.protocol() else { continue };
        let route = syncer.view.planner.route_to(Frontend::bound_to(address, protocol));
        if let Some(report) = route.and_then(|(at, route)| explainer.report(at, route)) {
            frontend.translate(report);
        }
    }
    Ok(())
}

/// What nothing has translated meets the guard of ClusterIPs, and then perhaps a listener on the loopback.
fn guard_or_listen(syncer: &Syncer, Journey { question, frontends, .. }: &mut Journey) -> Result<()> {
    let Target::Address(address) = question.target else { return Ok(()) };
    let explainer = Explainer::new(syncer, question);
    let localhost = syncer.view.options.node_port_addresses.localhost(Family::of(address.ip()));
    for frontend in frontends.iter_mut().filter(|frontend| !frontend.is_translated()) {
        let Some(protocol) = frontend.protocol() else { continue };
        if let Some(report) = explainer.guarded(address, protocol) {
            frontend.translate(report);
            continue;
        }
        let Some(route) = syncer.view.planner.route(Frontend::bound_to(address, protocol).on_node()) else { continue };
        if localhost == Some(address.ip()) && protocol != Protocol::Sctp {
            frontend.translate(explainer.localhost(address, route));
            continue;
        }
        let remark = match question.is_to_node {
            true => "it does not answer on this address; see --nodeport-addresses in the chart's extraArgs",
            false => "if another Node has this address, that Node chooses the endpoint",
        };
        frontend.notes.push(format!("The port is a NodePort of Service {}, but {remark}.", route.plan.service));
    }
    Ok(())
}

struct Explainer<'a> {
    question: &'a Question,
    view: &'a ClusterView,
    tables: &'a Tables,
}

impl<'a> Explainer<'a> {
    fn new(syncer: &'a Syncer, question: &'a Question) -> Self {
        Self { question, view: &syncer.view, tables: &syncer.tables }
    }

    /// `None` if the client has no address of the frontend's family.
    fn report(&self, frontend: Frontend, route: &ServiceRoute) -> Option<FrontendReport> {
        let refusal = self.view.planner.refusal(&route.plan.service);
        let kind = match route.kind {
            FrontendKind::ClusterIp => "ClusterIP",
            FrontendKind::NodePort => "NodePort",
            FrontendKind::LoadBalancer => "LoadBalancer",
            FrontendKind::ExternalIp => "ExternalIP",
        };
        let paths = self.paths(frontend, route)?;
        let details = FrontendDetails {
            in_kernel: Some(refusal.is_none() && self.tables.holds(frontend, route)),
            refusal: refusal.map(Into::into),
            ..FrontendDetails::of_port(&route.plan)
        };
        Some(details.add_to(self.of_port(kind, frontend.socket_address(), &route.plan, paths)))
    }

    fn of_port(&self, kind: &str, address: SocketAddr, plan: &PortPlan, paths: Vec<ClientPath>) -> FrontendReport {
        let mut notes = Vec::new();
        if let Some(cause) = self.view.planner.fallback(&plan.service) {
            notes.push(format!("The Service is served at random, as {cause}."));
        }
        if let Some(cause) = self.view.planner.refused_ip(&plan.service) {
            notes.push(format!("Not all addresses of the Service are served, as {cause}."));
        }
        if plan.scheduler == Scheduler::Maglev && !self.question.from.is_empty() && self.question.from_port.is_none() {
            notes.push("The endpoint depends on the client's port, which --from ADDRESS:PORT gives.".into());
        }
        FrontendReport { notes, ..FrontendReport::claimed(kind, address, plan.protocol, paths) }
    }

    /// For a port that a ClusterIP lacks, and for a ClusterIP that no Service has.
    fn guarded(&self, address: SocketAddr, protocol: Protocol) -> Option<FrontendReport> {
        let ip = address.ip();
        let family = Family::of(address.ip());
        let service = self.view.planner.owners(&[ip].into()).get(&ip).map(ToString::to_string);
        let is_in_range = self.view.service_ranges(family).iter().any(|range| range.contains(&ip));
        let cause = match service {
            Some(_) => causes::UNKNOWN_PORT,
            None if is_in_range && !self.question.is_to_node => causes::UNALLOCATED_ADDRESS,
            None => return None,
        };
        let path = ClientPath::stopped(self.question.clients(family), cause);
        let mut report = FrontendReport::unclaimed("ClusterIP", address, protocol, vec![path]);
        if cause == causes::UNALLOCATED_ADDRESS {
            report.notes.push("If a Service names another proxy, that proxy gets the packet first.".into());
        }
        Some(FrontendDetails { service, ..FrontendDetails::default() }.add_to(report))
    }

    fn localhost(&self, address: SocketAddr, route: &ServiceRoute) -> FrontendReport {
        let plan = &route.plan;
        let clients = vec!["this node".into()];
        let frontend = Frontend::bound_to(address, plan.protocol).on_node();
        let path = match (plan.endpoints(plan.external_policy), plan.endpoints(Policy::Cluster)) {
            (_, []) => ClientPath::stopped(clients, causes::NO_ENDPOINTS),
            // Nothing listens then, so the client is refused and not dropped.
            ([], _) => {
                ClientPath { outcome: Outcome::Rejected, ..ClientPath::stopped(clients, causes::NO_LOCAL_ENDPOINTS) }
            }
            _ => ClientPath { masqueraded: true, ..ClientPath::forwarded(clients, Vec::new()) },
        };
        let pinned = self.hashed(frontend, plan, plan.external_policy).filter(|_| plan.affinity_seconds.is_none());
        let path = ClientPath { endpoints: self.endpoints(frontend, route, plan.external_policy, pinned), ..path };
        let mut report = self.of_port("NodePort", address, plan, vec![path]);
        report.notes.push("The agent itself carries connections on the loopback, so they need it running.".into());
        FrontendDetails::of_port(plan).add_to(report)
    }

    fn endpoints(
        &self,
        frontend: Frontend,
        route: &ServiceRoute,
        policy: Policy,
        pinned: Option<Pinned>,
    ) -> Vec<Endpoint> {
        let endpoint = |it: EndpointChoice| match pinned.filter(|_| it.chosen) {
            Some((pinned, why)) if pinned == it.endpoint => {
                Endpoint::chosen(pinned, format!("{}, and {why}", it.reason))
            }
            Some(_) => Endpoint::passed_over(it.endpoint, format!("{}, but for other clients", it.reason)),
            None if it.chosen => Endpoint::chosen(it.endpoint, it.reason),
            None => Endpoint::passed_over(it.endpoint, it.reason),
        };
        self.view.planner.endpoint_choices(frontend, route, policy).into_iter().map(endpoint).collect()
    }

    fn remembered(&self, frontend: Frontend, plan: &PortPlan, policy: Policy) -> Option<Pinned> {
        let client = plan.affinity_seconds.and(self.question.client(frontend.family()))?;
        Some((self.tables.remembered(frontend, policy, client)?, "the client sticks to it"))
    }

    fn hashed(&self, frontend: Frontend, plan: &PortPlan, policy: Policy) -> Option<Pinned> {
        let port = if plan.scheduler == Scheduler::Maglev { self.question.from_port? } else { 0 };
        let connection = HashInput { client: (self.question.client(frontend.family())?, port).into(), frontend };
        Some((plan.scheduler.endpoint_for(connection, plan.endpoints(policy))?, "the client's hash selects it"))
    }

    /// `None` if the client has no address of the frontend's family.
    fn paths(&self, frontend: Frontend, route: &ServiceRoute) -> Option<Vec<ClientPath>> {
        let question = &self.question;
        let settings = &self.view.settings(frontend.family());
        let outsider = Client { ip: None, is_pod: false, is_spared: false, is_node: false };
        let pod = Client { is_pod: settings.pods.is_some(), is_spared: settings.spares_own_pods, ..outsider };
        let node = Client { is_node: true, ..outsider };
        let clients = match question.client(frontend.family()) {
            Some(ip) => vec![(ip.to_string(), classify(ip, settings))],
            None if question.from.is_empty() => {
                vec![(ClientPath::PODS.into(), pod), ("this node".into(), node), ("outside".into(), outsider)]
            }
            None => return None,
        };
        let step = KernelStep::new(frontend, route, settings.masquerade());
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
                Disposition::NoEndpoints => (ClientPath::stopped(clients, causes::NO_ENDPOINTS), Policy::Cluster),
                Disposition::NoLocalEndpoints => {
                    (ClientPath::stopped(clients, causes::NO_LOCAL_ENDPOINTS), Policy::Local)
                }
                Disposition::NotInSourceRanges => return ClientPath::stopped(clients, causes::SOURCE_RANGES),
            };
            let pinned =
                self.remembered(frontend, &route.plan, policy).or_else(|| self.hashed(frontend, &route.plan, policy));
            ClientPath { endpoints: self.endpoints(frontend, route, policy, pinned), ..path }
        };
        Some(dispositions.into_iter().map(path).collect())
    }
}

fn of_service(planner: &Planner, name: &Name) -> Result<Vec<Frontend>> {
    let frontends = planner.frontends_of(name).ok_or_else(|| {
        UnknownService(format!(
            "no Service {name} is proxied here: it does not exist, is headless or an ExternalName, or names another proxy"
        ))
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
