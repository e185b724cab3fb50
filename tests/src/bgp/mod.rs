//! Real BGP routers, and the objects that make nodes speak to them.

mod bird;
mod frr;

use std::collections::BTreeSet;
use std::fmt::Display;
use std::net::IpAddr;

use serde_json::{Value, json};

use crate::{Cluster, Family, Host, Process, eventually, eventually_eq, merge, project};

pub const PEERS: &str = "/apis/nodeweir.io/v1alpha1/bgppeers";
/// These are those of the manual's example.
pub const ROUTER_ASN: u32 = 64512;
pub const NODES_ASN: u32 = 64513;
pub const ROUTED_RANGES: [&str; 2] = ["203.0.113.0/24", "2001:db8:77::/112"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Make {
    Bird,
    Frr,
}

impl Make {
    /// BIRD, unless `NODEWEIR_ROUTER` is `frr`.
    pub fn chosen() -> Self {
        match std::env::var("NODEWEIR_ROUTER").as_deref() {
            Ok("frr") => Self::Frr,
            Ok("bird") | Err(_) => Self::Bird,
            Ok(other) => panic!("unknown router {other}"),
        }
    }
}

/// A node, as its router knows it.
#[derive(Clone)]
pub struct Neighbour {
    pub place: Place,
    pub asn: u32,
    pub password: Option<&'static str>,
    pub uses_bfd: bool,
    /// With the router's own address.
    pub multihop: Option<IpAddr>,
}

#[derive(Clone, Copy)]
pub enum Place {
    At(IpAddr),
    Unnumbered(&'static str),
}

impl Neighbour {
    pub fn at(address: IpAddr) -> Self {
        Self::new(Place::At(address))
    }

    pub fn new(place: Place) -> Self {
        Self { place, asn: NODES_ASN, password: None, uses_bfd: false, multihop: None }
    }
}

/// It installs its routes in its host's kernel, and stops when dropped.
pub struct Router {
    pub host: Host,
    make: Make,
    _daemons: Vec<Process>,
}

impl Router {
    /// It also sends every neighbour a route to 198.18.0.0/15.
    pub fn start(host: &Host, asn: u32, neighbours: &[Neighbour]) -> Self {
        Self::of_make(Make::chosen(), host, asn, neighbours)
    }

    pub fn of_make(make: Make, host: &Host, asn: u32, neighbours: &[Neighbour]) -> Self {
        let identifier = host.address(Family::V4);
        let configuration = match make {
            Make::Bird => bird::configuration(identifier, asn, neighbours),
            Make::Frr => frr::configuration(identifier, asn, neighbours),
        };
        Self::with(make, host, &configuration)
    }

    /// As the manual's example has it, for the nodes of [`Near`](crate::Subnet::Near).
    pub fn of_the_manual(host: &Host) -> Self {
        let make = Make::chosen();
        Self::with(make, host, &in_the_manual(if make == Make::Bird { "bird" } else { "frr" }))
    }

    fn with(make: Make, host: &Host, configuration: &str) -> Self {
        for family in ["ipv4", "ipv6"] {
            host.sysctl(&format!("net/{family}/fib_multipath_hash_policy"), 1);
        }
        // What a router before it has left.
        host.sh("for family in -4 -6; do for owner in bird bgp; do ip $family route flush proto $owner; done; done");
        let daemons = match make {
            Make::Bird => bird::start(host, configuration),
            Make::Frr => frr::start(host, configuration),
        };
        Self { host: host.clone(), make, _daemons: daemons }
    }

    /// The router's own words on its routes to `address`, with colons in every community.
    pub fn describe(&self, address: IpAddr) -> String {
        match self.make {
            Make::Bird => bird::describe(&self.host, address),
            Make::Frr => frr::describe(&self.host, address),
        }
    }

    /// The next hops of the kernel's route to exactly this address or range.
    pub fn next_hops(&self, destination: impl Display) -> BTreeSet<IpAddr> {
        let family = if destination.to_string().contains(':') { "-6" } else { "-4" };
        let route = self.host.sh(&format!("ip {family} route show {destination}"));
        route.split("via ").skip(1).filter_map(|rest| rest.split(' ').find_map(|word| word.parse().ok())).collect()
    }

    /// Waits until the route to each address leads to just these hosts.
    #[track_caller]
    pub fn routes(&self, addresses: impl IntoIterator<Item = IpAddr>, through: &[&Host]) {
        for address in addresses {
            let expected = BTreeSet::from_iter(through.iter().map(|host| host.address(Family::of(address))));
            eventually_eq(|| (address, self.next_hops(address)), (address, expected));
        }
    }

    /// Its log gets a line for each change of a route from now on.
    pub fn monitor(&self) -> Process {
        let monitor = self.host.spawn("monitor", self.host.command("ip").args(["-oneline", "monitor", "route"]));
        eventually("the monitor listens", || {
            self.host.ip("route add blackhole 192.0.2.255\nroute delete blackhole 192.0.2.255");
            monitor.log().contains("192.0.2.255")
        });
        monitor
    }
}

impl Cluster {
    /// A BGPPeer for the lab's router, in IPv4; `more` is merged into its spec.
    pub fn peer(&self, name: &str, more: Value) {
        let spec = json!({"peerAddress": self.router.address(Family::V4)});
        self.api.apply(&peer(name, merge(spec, more)));
    }

    pub fn set_password(&self, secret: &str, password: &str) {
        let metadata = json!({"name": secret, "namespace": "kube-system"});
        let content = json!({"password": password});
        self.api.put(&json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": content}));
    }
}

pub fn peer(name: &str, more: Value) -> Value {
    let spec = merge(json!({"myASN": NODES_ASN, "peerASN": ROUTER_ASN}), more);
    json!({"apiVersion": "nodeweir.io/v1alpha1", "kind": "BGPPeer", "metadata": {"name": name}, "spec": spec})
}

/// The page's first block in this language, with the lab's subnet.
pub fn in_the_manual(language: &str) -> String {
    let page = std::fs::read_to_string(project().join("docs/bgp.md")).unwrap();
    let block = page.split(&format!("```{language}\n")).nth(1).unwrap().split("```").next().unwrap();
    block.replace("192.168.1.", "192.168.10.")
}
