//! CoreDNS as the cluster DNS and as a node's cache, and clients that tell which of them answers.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr};

use serde_json::json;

use crate::{Cluster, Family, Flow, Host, Pod, Process, Protocol, Service, cache, eventually_eq};

pub const FLAG: &str = "--node-local-dns=169.254.20.10,fd00::a9fe:140a";

pub fn cache_address(family: Family) -> IpAddr {
    FLAG.split(['=', ',']).nth(1 + family as usize).unwrap().parse().unwrap()
}

/// Each server answers `who.` with its role, and `big.` with that in over 3,000 bytes.
fn start(host: &Host, role: &str, bind: &str, others: &str) -> Process {
    let answer = |text: &str| format!("template IN TXT {{\n answer \"{{{{ .Name }}}} 0 IN TXT {text}\"\n }}");
    let (short, long) = (format!("by-{role}"), format!("by-{role}{}", format!(" {}", "x".repeat(250)).repeat(12)));
    let zones = [("who", answer(&short)), ("big", answer(&long)), (".", others.into())];
    let path = format!("/run/lab/Corefile-{}-{role}", host.name);
    std::fs::write(&path, zones.map(|(zone, plugins)| format!("{zone}:53 {{\n {bind}\n {plugins}\n}}\n")).concat())
        .unwrap();
    host.spawn("coredns", host.command(cache("kind/k8s/bin/coredns")).args(["-conf", &path]))
}

pub fn start_cache(node: &Host, upstream: SocketAddr) -> Process {
    let bind = format!("bind {} {}", cache_address(Family::V4), cache_address(Family::V6));
    start(node, "cache", &bind, &format!("cache\n forward . {upstream}"))
}

/// A server on the wildcard address, which is not a cache.
pub fn start_bystander(node: &Host) -> Process {
    start(node, "bystander", "", "whoami")
}

pub fn start_cluster_dns<'a>(cluster: &'a Cluster, pod: &Pod) -> (Service<'a>, Process) {
    let ports = ["TCP", "UDP"].map(|it| json!({"name": it.to_lowercase(), "protocol": it, "port": 53}));
    let object = json!({"metadata": {"namespace": "kube-system"}, "spec": {"ports": ports}});
    let answer = "template IN TXT {\n answer \"{{ .Name }} 0 IN TXT by-cluster\"\n }";
    (cluster.service("kube-dns", object, &[pod]), start(pod, "cluster", "", answer))
}

/// A TXT query for a name of one label, with `padding` bytes of EDNS padding.
pub fn query(id: u16, label: &str, padding: u16) -> Vec<u8> {
    let question = [&[1, 0, 0, 1, 0, 0, 0, 0, 0, 1, label.len() as u8], label.as_bytes(), &[0, 0, 16, 0, 1]].concat();
    let option = [&[0, 12], &padding.to_be_bytes(), &vec![0; padding.into()][..]].concat();
    [&id.to_be_bytes()[..], &question, &[0, 0, 41, 16, 0, 0, 0, 0, 0], &(padding + 4).to_be_bytes(), &option].concat()
}

/// `cache`, `cluster`, `bystander`, or `nobody`.
pub fn author(reply: &[u8]) -> &'static str {
    let text = String::from_utf8_lossy(reply);
    ["cache", "cluster", "bystander"].into_iter().find(|role| text.contains(&format!("by-{role}"))).unwrap_or("nobody")
}

impl Flow {
    /// The reply, or nothing.
    pub fn resolve(&self, label: &str, padding: u16) -> Vec<u8> {
        let (query, mut reply) = (query(fastrand::u16(..), label, padding), vec![0; 8192]);
        let framing = if self.0.r#type().unwrap() == socket2::Type::STREAM { 2 } else { 0 };
        let _ = (&self.0).write_all(&[&(query.len() as u16).to_be_bytes()[..framing], &query].concat());
        while let Ok(length @ 1..) = (&self.0).read(&mut reply) {
            if reply[framing..][..2] == query[..2] {
                return reply[framing..length].into();
            }
        }
        Vec::new()
    }

    pub fn who(&self) -> &'static str {
        author(&self.resolve("who", 0))
    }
}

impl Host {
    /// Who answers a query on a new socket.
    pub fn who(&self, protocol: Protocol, server: SocketAddr) -> &'static str {
        self.try_flow(protocol, server).map_or("nobody", |flow| flow.who())
    }

    /// Waits until `role` answers for the Service, on both protocols and families.
    #[track_caller]
    pub fn resolves_through(&self, service: &Service, role: &str) {
        let both =
            |family| [Protocol::Udp, Protocol::Tcp].map(|protocol| self.who(protocol, service.cluster_ip(family)));
        eventually_eq(|| Family::ALL.map(both), [[role; 2]; 2]);
    }
}
