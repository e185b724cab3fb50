//! `nodeweir status`: what the agent is doing.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;

use anyhow::Result;
use ipnet::IpNet;
use k8s_openapi::jiff::Timestamp;
use nodeweir_cni::store::Store;
use nodeweir_link::{Netlink, Target};
use serde::{Deserialize, Serialize};

use super::{Place, Question, aligned};
use crate::dra::{Attachment, Prepared};
use crate::features::Features;
use crate::observe::FeatureState;
use crate::{dns, pod_network};

#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  kubectl -n kube-system exec daemonset/nodeweir -- nodeweir status
  nodeweir status --output json | jq .leases")]
pub struct Arguments {
    #[command(flatten)]
    place: Place,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    version: String,
    node: String,
    features: BTreeMap<String, FeatureState>,
    #[serde(default)]
    refused: Vec<Refused>,
    leases: Vec<Lease>,
    /// Why `leases` is empty, if the store cannot be read.
    leases_error: Option<String>,
    routes: Vec<Route>,
    dns: Vec<dns::Path>,
    claims: Vec<ClaimedNic>,
}

#[derive(Debug, Deserialize, Serialize)]
struct Refused {
    kind: String,
    name: String,
    cause: String,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Lease {
    pub address: IpAddr,
    pub pod: Option<String>,
    link: String,
}

#[derive(Debug, Deserialize, Serialize)]
struct Route {
    range: IpNet,
    /// `None` for this node's own range.
    link: Option<String>,
    gateway: Option<IpAddr>,
}

#[derive(Debug, Deserialize, Serialize)]
struct ClaimedNic {
    claim: String,
    pod: String,
    device: String,
    interface: String,
    addresses: Vec<IpNet>,
    attached: bool,
}

pub fn run(Arguments { place }: Arguments) -> Result<()> {
    place.output.print(&nodeweir_cni::agent::ask(&place.state_dir, &Question::Status)?, text)
}

pub async fn answer(features: &Features) -> Result<Status, String> {
    let nics = |claim: Prepared| {
        let nic = |it: &Attachment| ClaimedNic {
            claim: format!("{}/{}", claim.namespace, claim.name),
            pod: claim.pod_name.clone(),
            device: it.device.link.clone(),
            interface: it.name.clone(),
            addresses: it.addresses.clone(),
            attached: claim.attached,
        };
        claim.attachments.iter().map(nic).collect::<Vec<_>>()
    };
    let refused = features.agent.health.refused().into_iter().flat_map(|(kind, refused)| {
        refused.some.into_iter().map(|it| Refused { kind: kind.into(), name: it.object.to_string(), cause: it.cause })
    });
    let leases = features.leases().await;
    Ok(Status {
        version: env!("CARGO_PKG_VERSION").into(),
        node: features.agent.options.node_name.clone(),
        features: features.agent.health.features().into_iter().map(|(name, state)| (name.into(), state)).collect(),
        refused: refused.collect(),
        leases_error: leases.as_ref().err().cloned(),
        leases: leases.unwrap_or_default(),
        routes: crate::worker::blocking(routes).await?,
        dns: features.dns.iter().flat_map(|dns| dns.paths()).collect(),
        claims: features.dra.iter().flat_map(|dra| dra.claims()).flat_map(nics).collect(),
    })
}

pub fn leases(state_dir: &Path) -> Result<Vec<Lease>> {
    let mut stored = Store::open_soon(state_dir, &mut Netlink::open()?)?.leases()?;
    stored.sort_by_key(|lease| lease.address);
    let pod = |pod: nodeweir_cni::store::Pod| Some(format!("{}/{}", pod.namespace?, pod.name?));
    Ok(stored.into_iter().map(|it| Lease { address: it.address, pod: pod(it.pod), link: it.link }).collect())
}

fn routes() -> Result<Vec<Route>> {
    let mut netlink = Netlink::open()?;
    let names: BTreeMap<_, _> = netlink.links()?.into_iter().map(|link| (link.index, link.name)).collect();
    let route = |route: nodeweir_link::Route| Route {
        range: route.destination,
        link: route.target.link().and_then(|index| names.get(&index)).cloned(),
        gateway: if let Target::Gateway { address, .. } = route.target { Some(address) } else { None },
    };
    Ok(netlink.routes()?.into_iter().filter(|route| route.protocol == pod_network::ROUTE_PROTOCOL).map(route).collect())
}

fn section<const N: usize>(heads: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = [heads.map(String::from)].into_iter().chain(rows).collect();
    if rows.len() == 1 { String::new() } else { format!("\n{}", aligned(0, rows)) }
}

fn text(status: &Status) -> String {
    let ago = |time: Timestamp| format!("{} s ago", Timestamp::now().duration_since(time).as_secs());
    let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".into());
    let feature = |(name, it): (&String, &FeatureState)| {
        let error =
            it.last_error.as_ref().zip(it.last_error_time).map(|(error, time)| format!("{}: {error}", ago(time)));
        [name.clone(), format!("{:?}", it.state), or_dash(it.last_sync.map(ago)), or_dash(error)]
    };
    let route = |it: &Route| {
        [
            it.range.to_string(),
            it.link.clone().unwrap_or("this node".into()),
            or_dash(it.gateway.map(|ip| ip.to_string())),
        ]
    };
    let dns = |it: &dns::Path| {
        let now = if it.uses_cache { "the cache" } else { "the cluster DNS" };
        [it.cache.to_string(), now.into(), it.queries_to_cache.to_string(), it.queries_to_cluster.to_string()]
    };
    let nic = |it: &ClaimedNic| {
        let (addresses, state) = (
            it.addresses.iter().map(IpNet::to_string).collect::<Vec<_>>(),
            if it.attached { "attached" } else { "prepared" },
        );
        [it.claim.clone(), it.pod.clone(), it.device.clone(), it.interface.clone(), state.into(), addresses.join(" ")]
    };
    [
        format!("nodeweir {} on Node {}\n", status.version, status.node),
        section(["FEATURE", "STATE", "LAST SYNC", "LAST ERROR"], status.features.iter().map(feature)),
        section(
            ["REFUSED", "NAME", "CAUSE"],
            status.refused.iter().map(|it| [it.kind.clone(), it.name.clone(), it.cause.clone()]),
        ),
        section(["THE LEASES CANNOT BE READ"], status.leases_error.iter().map(|error| [error.clone()])),
        section(
            ["LEASE", "POD", "LINK"],
            status.leases.iter().map(|it| [it.address.to_string(), or_dash(it.pod.clone()), it.link.clone()]),
        ),
        section(["POD RANGE", "LINK", "GATEWAY"], status.routes.iter().map(route)),
        section(["DNS CACHE", "QUERIES GO TO", "TO CACHE", "TO CLUSTER"], status.dns.iter().map(dns)),
        section(["CLAIM", "POD", "DEVICE", "INTERFACE", "STATE", "ADDRESSES"], status.claims.iter().map(nic)),
    ]
    .concat()
}
