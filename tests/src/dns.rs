//! CoreDNS as the cluster DNS and as a node's cache, and clients that tell which of them answers.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr};

use hickory_proto::op::{Message, MessageType, OpCode, Query};
use hickory_proto::rr::{Name, RecordType};
use serde_json::json;

use crate::{Cluster, Family, Flow, Host, Pod, Process, Protocol, Service, cache, eventually_eq};

pub const FLAG: &str = "--node-local-dns=169.254.20.10,fd00::a9fe:140a";

pub fn cache_address(family: Family) -> IpAddr {
    FLAG.split(['=', ',']).nth(1 + family as usize).unwrap().parse().unwrap()
}

/// Each server answers `who.` with its role, `big.` with that in over 3,000 bytes, and `source.` with the asker's address.
fn start(host: &Host, role: &str, bind: &str, others: &str) -> Process {
    let answer = |text: &str| format!("template IN TXT {{\n answer \"{{{{ .Name }}}} 0 IN TXT {text}\"\n }}");
    let short = format!("by-{role}");
    let long = format!("by-{role}{}", format!(" {}", "x".repeat(250)).repeat(12));
    let source = answer("from<{{ .Remote }}>");
    let zones = [("who", answer(&short)), ("big", answer(&long)), ("source", source), (".", others.into())];
    let path = format!("/run/lab/Corefile-{}-{role}", host.name);
    std::fs::write(&path, zones.map(|(zone, plugins)| format!("{zone}:53 {{\n {bind}\n {plugins}\n}}\n")).concat())
        .unwrap();
    host.spawn("coredns", host.command(cache("kind/k8s/bin/coredns")).args(["-conf", &path]))
}

pub fn start_cache(node: &Host, upstream: SocketAddr) -> Process {
    let bind = format!("bind {} {}", cache_address(Family::V4), cache_address(Family::V6));
    start(node, "cache", &bind, &format!("cache\n forward . {upstream}"))
}

/// It answers the queries for addresses with this code, such as SERVFAIL.
pub fn start_failing_cache(node: &Host, code: &str) -> Process {
    let bind = format!("bind {} {}", cache_address(Family::V4), cache_address(Family::V6));
    start(node, "cache", &bind, &format!("template ANY ANY {{\n rcode {code}\n }}"))
}

/// A server on the wildcard address, which is not a cache.
pub fn start_bystander(node: &Host) -> Process {
    start(node, "bystander", "", "whoami")
}

pub fn start_cluster_dns<'a>(cluster: &'a Cluster, pod: &Pod) -> (Service<'a>, Process) {
    start_cluster_dns_with(cluster, pod, "")
}

/// It also answers from `records`, which are the lines of a zone file for the root.
pub fn start_cluster_dns_with<'a>(cluster: &'a Cluster, pod: &Pod, records: &str) -> (Service<'a>, Process) {
    let ports = ["TCP", "UDP"].map(|it| json!({"name": it.to_lowercase(), "protocol": it, "port": 53}));
    let object = json!({"metadata": {"namespace": "kube-system"}, "spec": {"ports": ports}});
    (cluster.service("kube-dns", object, &[pod]), start_server(pod, "cluster", records))
}

/// A server on the wildcard address. `records` are the lines of a zone file for the root.
pub fn start_server(host: &Host, role: &str, records: &str) -> Process {
    let zone = format!("/run/lab/zone-{}", host.name);
    std::fs::write(&zone, format!("$ORIGIN .\n. 0 SOA ns.test. lab.test. 1 60 60 60 0\n{records}\n")).unwrap();
    let others = format!("template IN TXT {{\n answer \"{{{{ .Name }}}} 0 IN TXT by-{role}\"\n }}\n file {zone}");
    start(host, role, "", &others)
}

/// The lines of a zone file that lead `name` to each address of `host`.
pub fn records(name: &str, ttl: u32, host: &Host) -> String {
    host.addresses
        .iter()
        .map(|ip| format!("{name}. {ttl} {} {ip}\n", if ip.is_ipv4() { "A" } else { "AAAA" }))
        .collect()
}

/// A query for the addresses of one family.
pub fn address_query(name: &str, family: Family) -> Message {
    let mut query = Message::new(fastrand::u16(..), MessageType::Query, OpCode::Query);
    let kind = if family == Family::V4 { RecordType::A } else { RecordType::AAAA };
    query.add_query(Query::query(Name::from_ascii(format!("{name}.")).unwrap(), kind));
    query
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
        self.exchange(&query(fastrand::u16(..), label, padding)).unwrap_or_default()
    }

    fn exchange(&self, query: &[u8]) -> Option<Vec<u8>> {
        let mut socket = &self.0;
        let mut reply = vec![0; 1 << 16];
        let framing = if socket.r#type().unwrap() == socket2::Type::STREAM { 2 } else { 0 };
        let _ = socket.write_all(&[&(query.len() as u16).to_be_bytes()[..framing], query].concat());
        loop {
            let length = if framing == 0 {
                socket.read(&mut reply).ok()?
            } else {
                socket.read_exact(&mut reply[..2]).ok()?;
                let length = u16::from_be_bytes([reply[0], reply[1]]).into();
                socket.read_exact(&mut reply[..length]).ok().map(|()| length)?
            };
            if reply[..2] == query[..2] {
                return Some(reply[..length].into());
            }
        }
    }

    /// The addresses in the answer, or `None` if no reply comes.
    pub fn look_up(&self, name: &str, family: Family) -> Option<Vec<IpAddr>> {
        let reply = Message::from_vec(&self.exchange(&address_query(name, family).to_vec().unwrap())?).unwrap();
        Some(reply.answers.iter().filter_map(|record| record.data.ip_addr()).collect())
    }

    pub fn who(&self) -> &'static str {
        author(&self.resolve("who", 0))
    }

    /// The address from which the server sees a query come, or `None` if it does not answer.
    pub fn seen_as(&self) -> Option<IpAddr> {
        let reply = self.resolve("source", 0);
        String::from_utf8_lossy(&reply).split_once("from<")?.1.split_once('>')?.0.parse().ok()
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
