//! A node whose pods have domain names in their rules, with CoreDNS as the cluster DNS.

use std::net::{IpAddr, SocketAddr};

use nodeweir_lab::policy::{cluster_policy, everywhere, pods};
use nodeweir_lab::*;

pub const QUERIES: &str = "nodeweir_dns_forwarder_queries_total{outcome=\"answered\"}";
pub const SITES: u8 = 24;

/// Site `number` is at this address of a host outside the cluster.
pub fn site(family: Family, number: u8) -> SocketAddr {
    let text = if family == V4 { format!("192.168.10.{}", 200 + number) } else { format!("fd00:10::9:{number}") };
    SocketAddr::new(text.parse().unwrap(), PORT)
}

/// The records of a name for a site.
pub fn at(name: &str, ttl: u32, number: u8) -> String {
    dns::records(
        name,
        ttl,
        &Host { name: String::new(), addresses: Family::ALL.map(|it| site(it, number).ip()).into() },
    )
}

pub fn allow_names(names: &[&str]) -> Value {
    let egress = json!([
        {"action": "Accept", "to": [pods("dns")]},
        {"name": "names", "action": "Accept", "to": [{"domainNames": names}]},
        {"action": "Deny", "to": [everywhere()]},
    ]);
    cluster_policy("names", "Admin", 1, json!({"egress": egress}))
}

/// The pods of the namespace `default` may reach `example.org` and `*.example.com`. `free` is under no policy.
pub struct Rig {
    pub client: Pod,
    pub free: Pod,
    pub outside: Host,
    pub node: Node,
    pub dns: [SocketAddr; 2],
    pub server: Pod,
    pub coredns: Option<Process>,
    _sites: Server,
    pub cluster: Cluster,
}

impl Rig {
    pub fn new(flags: &[&str], records: &str) -> Self {
        let cluster = Cluster::with_cluster_policies();
        let node = cluster.node_with("a", Proxy::Nodeweir, &[&["--network-policy"], flags].concat());
        let outside = cluster.host("outside", Subnet::Near);
        let sites = (0..SITES).flat_map(|number| Family::ALL.map(|family| site(family, number).ip()));
        outside.ip(&sites.map(|ip| format!("address add {ip} dev eth0 preferred_lft 0\n")).collect::<String>());
        let server = cluster.pod(&node, "kube-system/dns", json!({"metadata": {"labels": {"k8s-app": "kube-dns"}}}));
        let (service, process) = dns::start_cluster_dns_with(&cluster, &server, records);
        let free = cluster.pod(&node, "kube-system/free", json!({}));
        let dns = Family::ALL.map(|it| service.cluster_ip(it));
        free.resolves_through(&service, "cluster");
        cluster.api.apply(&allow_names(&["Example.ORG.", "*.example.com"]));
        let this = Self {
            client: cluster.pod(&node, "default/client", json!({})),
            free,
            _sites: outside.serve(PORT),
            outside,
            node,
            dns,
            server,
            coredns: Some(process),
            cluster,
        };
        this.client.becomes_blocked(Tcp, site(V4, 0), (&this.free, site(V4, 0)));
        this
    }

    /// Asks over UDP and IPv4.
    #[track_caller]
    pub fn look_up(&self, name: &str, family: Family) -> Vec<IpAddr> {
        self.client.flow(Udp, self.dns[0]).look_up(name, family).unwrap()
    }

    /// The client gives up before it would send a second SYN.
    #[track_caller]
    pub fn first_packet_passes(&self, to: SocketAddr) {
        assert_eq!(self.client.ask(Tcp, to).label(), "outside", "to {to}");
    }

    #[track_caller]
    pub fn is_closed(&self, to: SocketAddr) {
        self.client.is_blocked(Tcp, to, (&self.free, to));
    }
}
