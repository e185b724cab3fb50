//! The pod network's part of `status`.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::Result;
use ipnet::IpNet;
use nodeweir_link::{Netlink, Route, Target, pod_network};
use serde::Serialize;

use crate::declaration::Row;

#[derive(Serialize)]
pub struct RouteStatus {
    range: IpNet,
    /// `None` for this node's own range.
    link: Option<String>,
    gateway: Option<IpAddr>,
}

impl Row for RouteStatus {
    const HEADINGS: &[&str] = &["POD RANGE", "LINK", "GATEWAY"];

    fn cells(&self) -> Vec<String> {
        let gateway = self.gateway.map_or("-".into(), |ip| ip.to_string());
        vec![self.range.to_string(), self.link.clone().unwrap_or("this node".into()), gateway]
    }
}

pub fn routes(netlink: &mut Netlink) -> Result<Vec<RouteStatus>> {
    let names: BTreeMap<_, _> = netlink.links()?.into_iter().map(|link| (link.index, link.name)).collect();
    let status = |route: Route| RouteStatus {
        range: route.destination,
        link: route.target.link().and_then(|index| names.get(&index)).cloned(),
        gateway: if let Target::Gateway { address, .. } = route.target { Some(address) } else { None },
    };
    Ok(pod_network::our_routes(netlink)?.map(status).collect())
}
