//! A bystander's delays, while another tenant rewrites the largest objects that the limits allow.

use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use nodeweir_lab::policy::{app, blocks, policy};
use nodeweir_lab::*;

use crate::figure::Figure::{Kibibytes, Time};
use crate::fleet::{Fleet, in_parallel, until_reached};
use crate::policy::{add_pod, until};
use crate::report::{Column, Table};
use crate::trial::settled;

const PODS: u32 = 20_000;
const ROUNDS: u32 = 15;
const FLAGS: [&str; 1] = ["--network-policy"];

/// What the tenant writes. No two versions of its object share any rule or element.
struct Hog {
    name: &'static str,
    /// A Service's number of ports and of endpoints. A policy has none.
    slices: (u32, u32),
    version: fn(u32) -> Value,
}

const HOGS: [Hog; 9] = [
    Hog { name: "An empty policy", slices: (0, 0), version: |_| ingress(Vec::new()) },
    Hog {
        name: "A policy of 300,000 elements",
        slices: (0, 0),
        version: |version| ingress((0..15).map(|rule| json!({"from": [crowd(15 * version + rule)]})).collect()),
    },
    Hog {
        name: "A rule of 1,200 peers that each select 20,000 pods",
        slices: (0, 0),
        version: |version| ingress(vec![json!({"from": Vec::from_iter((0..1200).map(|it| crowd(version + it)))})]),
    },
    Hog {
        name: "A rule of 30,000 ipBlocks",
        slices: (0, 0),
        version: |version| ingress(vec![json!({"from": blocks(version, 30_000)})]),
    },
    Hog {
        name: "A policy of 2,000 rules and 500 sets",
        slices: (0, 0),
        version: |version| {
            let rule =
                |rule: u32| json!({"from": blocks(500 * version + rule % 500, 1), "ports": [{"port": rule + 1}]});
            ingress((0..1999).map(rule).collect())
        },
    },
    Hog {
        name: "A Service of 100 ports, 100 external IPs and 1,390 endpoints",
        slices: (100, 1390),
        version: |version| service(version, 100, 100, "None"),
    },
    Hog {
        name: "A Service of 100 ports and 495 external IPs",
        slices: (100, 0),
        version: |version| service(version, 100, 495, "None"),
    },
    Hog {
        name: "A Service of 32 ports and 2,900 endpoints, with affinity",
        slices: (32, 2900),
        version: |version| service(version, 32, 0, "ClientIP"),
    },
    Hog {
        name: "A Service of 100 ports and 32 endpoints, with maglev",
        slices: (100, 32),
        version: |version| {
            merge(
                service(version, 100, 0, "None"),
                json!({"metadata": {"annotations": {"nodeweir.io/scheduler": "maglev"}}}),
            )
        },
    },
];

fn ingress(rules: Vec<Value>) -> Value {
    policy("hog", "hog", json!({"ingress": rules}))
}

/// Selects all remote pods, and differs from every other variant.
fn crowd(variant: u32) -> Value {
    let pods = json!({"matchExpressions": [{"key": format!("k{variant}"), "operator": "DoesNotExist"}]});
    json!({"namespaceSelector": {"matchLabels": {"crowd": "yes"}}, "podSelector": pods})
}

fn ports(count: u32, number: impl Fn(u32) -> u32) -> Vec<Value> {
    (0..count).map(|port| json!({"name": format!("p{port}"), "port": number(port)})).collect()
}

fn service(version: u32, count: u32, external_ips: u32, affinity: &str) -> Value {
    let external_ips: Vec<_> = (0..external_ips).map(|host| Ipv4Addr::from_bits(0xc612_0001 + host)).collect();
    let ports = ports(count, |port| 1 + version % 500 * 100 + port);
    json!({
        "apiVersion": "v1", "kind": "Service", "metadata": {"namespace": "hog", "name": "hog"},
        "spec": {"ports": ports, "externalIPs": external_ips, "sessionAffinity": affinity},
    })
}

fn slices((count, endpoints): (u32, u32)) -> Vec<Value> {
    let endpoint = |host| json!({"addresses": [Ipv4Addr::from_bits(0x0ac0_0001 + host)], "nodeName": "backend"});
    let slice = |first: u32| {
        json!({
            "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice",
            "metadata": {"namespace": "hog", "name": format!("hog-{first}"), "labels": {"kubernetes.io/service-name": "hog"}},
            "addressType": "IPv4", "ports": ports(count, |port| 8000 + port),
            "endpoints": Vec::from_iter((first..endpoints.min(first + 1000)).map(endpoint)),
        })
    };
    (0..endpoints).step_by(1000).map(slice).collect()
}

struct Bystander<'a> {
    fleet: &'a Fleet,
    node: Node,
    client: Pod,
    server: Pod,
}

/// It takes the round, and returns how long the change took to work.
type Change<'a> = fn(&Bystander<'a>, u32) -> Duration;

impl Bystander<'_> {
    fn change_service(&self, round: u32) -> Duration {
        let started = Instant::now();
        until_reached(&self.client, round, Some(self.fleet.replace_endpoint(round)), started)
    }

    fn change_policy(&self, _: u32) -> Duration {
        let allow = |peer| {
            let spec = json!({"podSelector": app("server"), "ingress": [{"from": [{"podSelector": app(peer)}]}]});
            self.fleet.cluster.api.put(&policy("default", "server", spec));
        };
        allow("nobody");
        until(&self.client, self.server.at(V4, PORT), false, Instant::now());
        let started = Instant::now();
        allow("client");
        until(&self.client, self.server.at(V4, PORT), true, started)
    }

    fn start_pod(&self, _: u32) -> Duration {
        let api = &self.fleet.cluster.api;
        let object = pod_object(&self.node, "default/new");
        let host = Host::bare("new");
        let started = Instant::now();
        api.put(&object);
        let call = self.node.cni(&host).variable("CNI_ARGS", "K8S_POD_NAMESPACE=default;K8S_POD_NAME=new");
        call.run("ADD").unwrap();
        let elapsed = started.elapsed();
        call.run("DEL").unwrap();
        host.delete();
        api.delete(&Api::path(&object));
        elapsed
    }

    fn beside(&mut self, hog: &Hog) -> Column {
        let api = &self.fleet.cluster.api;
        let mut column = Column::new(hog.name);
        let done = AtomicBool::new(false);
        let slices = slices(hog.slices);
        slices.iter().for_each(|slice| drop(api.put(slice)));
        thread::scope(|scope| {
            scope.spawn(|| {
                for version in (0..1000).take_while(|_| !done.load(Relaxed)) {
                    api.put(&(hog.version)(version));
                    sleep(Duration::from_millis(200));
                }
            });
            let changes: [(_, Change); 3] = [
                ("Service change", Self::change_service),
                ("Policy change", Self::change_policy),
                ("Pod start", Self::start_pod),
            ];
            for (label, change) in changes {
                let time = |round| {
                    sleep(Duration::from_millis(fastrand::u64(..300)));
                    change(self, round)
                };
                column.add(label, Time((0..ROUNDS).map(time).max().unwrap()));
            }
            done.store(true, Relaxed);
        });
        settled(self.node.agent());
        assert_eq!(self.node.status()["refused"], json!([]));
        column.add("Agent's peak memory", Kibibytes(self.node.agent().memory("VmHWM")));
        let started = Instant::now();
        self.node.start(Proxy::Nodeweir, &FLAGS);
        column.add("Restart, until ready", Time(started.elapsed()));

        slices.iter().chain([&(hog.version)(0)]).for_each(|object| api.delete(&Api::path(object)));
        self.node.start(Proxy::Nodeweir, &FLAGS);
        column
    }
}

pub fn run() -> Vec<Table> {
    let fleet = Fleet::new(1000, &json!({}));
    let cluster = &fleet.cluster;
    let node = cluster.node_with("a", Proxy::Nodeweir, &FLAGS);
    node.ip(&format!("route add 10.128.0.0/10 via {}", fleet.backend.address(V4)));
    cluster.namespace("hog", json!({}));
    cluster.namespace("crowd", json!({"crowd": "yes"}));
    in_parallel("pods", PODS, |number| {
        let pod = merge(pod_object(&node, &format!("crowd/pod{number}")), json!({"spec": {"nodeName": "b"}}));
        add_pod(cluster, &pod, number);
    });
    let [client, server, _hog] =
        ["default/client", "default/server", "hog/hog"].map(|it| cluster.pod(&node, it, json!({})));
    let mut bystander = Bystander { fleet: &fleet, node, client, server };
    let rows = HOGS.each_ref().map(|hog| bystander.beside(hog));
    vec![Table::grid("tenants", "A bystander beside a tenant's largest objects", "The other tenant rewrites", rows)]
}
