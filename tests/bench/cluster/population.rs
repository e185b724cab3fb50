//! A real API server with many Nodes and pods, which have the size and the shape that real ones have.

use std::fs;
use std::net::Ipv4Addr;
use std::thread;
use std::time::Duration;

use nodeweir_lab::*;
use nodeweir_model::Digest;

use crate::fleet::in_parallel;

const AUDIT_POLICY: &str = "/run/lab/audit-policy";
const AUDIT_LOG: &str = "/run/lab/audit-log";
const API_FLAGS: &[&str] = &["--audit-policy-file=/run/lab/audit-policy", "--audit-log-path=/run/lab/audit-log"];
const IMAGES: u32 = 24;

#[derive(Clone, Copy)]
pub struct Size {
    pub nodes: u32,
    pub pods: u32,
    pub namespaces: u32,
}

pub struct Population {
    pub cluster: Cluster,
    pub size: Size,
}

/// What agents have sent since the last count.
#[derive(Default)]
pub struct Requests {
    pub watches: u64,
    pub others: u64,
}

impl Population {
    pub fn create(size: Size) -> Self {
        let this = Self { cluster: Cluster::start(), size };
        let agents = json!({"level": "Metadata", "users": ["system:serviceaccount:kube-system:nodeweir"]});
        let stages = ["ResponseStarted", "ResponseComplete"];
        let policy =
            json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": stages, "rules": [agents]});
        fs::write(AUDIT_POLICY, policy.to_string()).unwrap();
        this.cluster.api.restart_with(&this.cluster, API_FLAGS);
        in_parallel("namespaces", size.namespaces, |number| this.cluster.namespace(&format!("n{number}"), json!({})));
        in_parallel("Nodes", size.nodes, |number| this.create_node(number));
        in_parallel("pods", size.pods, |number| this.create_pod(number));
        let bytes = |path: &str| this.cluster.api.get(path).to_string().len();
        eprintln!("in JSON a Node has {} bytes, and a pod {}", bytes("/api/v1/nodes/node0"), bytes(&this.pod_path(0)));
        this
    }

    fn post(&self, path: &str, manager: &str, object: &Value) {
        self.cluster
            .api
            .send("POST", &format!("{path}?fieldManager={manager}"), "application/json", &object.to_string())
            .unwrap();
    }

    fn patch(&self, path: &str, manager: &str, patch: Value) {
        self.cluster.api.patch(&format!("{path}?fieldManager={manager}"), patch);
    }

    /// No agent runs there, so it has no digest of its addresses, which is the dearer case.
    fn create_node(&self, number: u32) {
        let name = format!("node{number}");
        let labels = json!({
            "kubernetes.io/hostname": name, "kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64",
            "node.kubernetes.io/instance-type": "large", "topology.kubernetes.io/zone": format!("zone-{}", number % 3),
        });
        let address = node_address(number);
        let addresses = json!([{"type": "InternalIP", "address": address}, {"type": "Hostname", "address": name}]);
        let capacity = json!({"cpu": "16", "memory": "65011712Ki", "pods": "110", "ephemeral-storage": "104845292Ki"});
        let system = json!({"machineID": random_hex(32), "systemUUID": random_hex(32), "bootID": random_hex(32)});
        let status =
            json!({"addresses": addresses, "capacity": capacity, "conditions": conditions(0), "nodeInfo": system});
        self.post("/api/v1/nodes", "kubelet", &json!({"metadata": {"name": name, "labels": labels}, "status": status}));

        let path = format!("/api/v1/nodes/{name}");
        let range = format!("{}/24", pod_range(number));
        self.patch(&path, "kube-controller-manager", json!({"spec": {"podCIDR": range, "podCIDRs": [range]}}));
        let annotations = json!({"nodeweir.io/on-link": "172.16.0.0/12", "nodeweir.io/settings": "encryption=none"});
        self.patch(&format!("{path}/status"), "nodeweir", json!({"metadata": {"annotations": annotations}}));
        // Nodes have different images out of a thousand, so that little of a list repeats.
        let image = |_| {
            let image = fastrand::u64(..1000);
            let mut random = fastrand::Rng::with_seed(image);
            let digest: String = (0..64).map(|_| random.digit(16)).collect();
            let repository = format!("registry.example/team{}/application{image}", image % 20);
            json!({"names": [format!("{repository}@sha256:{digest}"), format!("{repository}:v1.{image}")], "sizeBytes": random.u32(..)})
        };
        let status = json!({"images": Vec::from_iter((0..IMAGES).map(image)), "conditions": conditions(1)});
        self.patch(&format!("{path}/status"), "kubelet", json!({"status": status}));
    }

    /// Gives the first Nodes the digest that their agents would publish.
    pub fn mark_as_published(&self, count: u32) {
        for number in 0..count {
            let digest = Digest::of(&format_args!("{},{}/24", node_address(number), pod_range(number))).to_string();
            let annotations = json!({"nodeweir.io/address-digest": digest});
            let path = format!("/api/v1/nodes/node{number}/status");
            self.patch(&path, "nodeweir", json!({"metadata": {"annotations": annotations}}));
        }
    }

    pub fn heartbeat(&self, node: u32, second: u32) {
        self.patch(
            &format!("/api/v1/nodes/node{node}/status"),
            "kubelet",
            json!({"status": {"conditions": conditions(second)}}),
        );
    }

    fn pod_path(&self, number: u32) -> String {
        format!("/api/v1/namespaces/n{}/pods/pod{number}", number % self.size.namespaces)
    }

    fn create_pod(&self, number: u32) {
        let Size { nodes, namespaces, .. } = self.size;
        let app = format!("app{}", number / namespaces % 10);
        let variable = |at| json!({"name": format!("SETTING_{at}"), "value": format!("{app}-{}", random_hex(8))});
        let probe = json!({"httpGet": {"path": "/healthz", "port": "http"}});
        let container = json!({
            "name": "main", "image": format!("registry.example/team/{app}:v1"), "env": Vec::from_iter((0..10).map(variable)),
            "ports": [{"name": "http", "containerPort": PORT}], "readinessProbe": probe, "livenessProbe": probe,
            "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": "256Mi"}},
        });
        let metadata =
            json!({"name": format!("pod{number}"), "labels": {"app": app, "pod-template-hash": "5d4f8c7b96"}});
        let spec = json!({"nodeName": format!("node{}", number % nodes), "containers": [container]});
        let path = self.pod_path(number);
        self.post(
            path.rsplit_once('/').unwrap().0,
            "kube-controller-manager",
            &json!({"metadata": metadata, "spec": spec}),
        );

        let address = Ipv4Addr::from_bits(pod_range(number % nodes).to_bits() + 2 + number / nodes);
        let condition = |kind| json!({"type": kind, "status": "True", "lastTransitionTime": "2030-01-01T00:00:00Z"});
        let running = json!({
            "name": "main", "ready": true, "restartCount": 0, "image": container["image"],
            "imageID": format!("registry.example/team/{app}@sha256:{}", random_hex(64)),
            "containerID": format!("containerd://{}", random_hex(64)), "state": {"running": {"startedAt": "2030-01-01T00:00:00Z"}},
        });
        let conditions =
            ["PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled"].map(condition);
        let status = json!({
            "phase": "Running", "podIP": address, "podIPs": [{"ip": address}], "conditions": conditions, "containerStatuses": [running],
        });
        self.patch(&format!("{path}/status"), "kubelet", json!({"status": status}));
    }

    /// A change that no policy cares about, as most are.
    pub fn change_pod(&self, number: u32) {
        self.patch(
            &format!("{}/status", self.pod_path(number)),
            "kubelet",
            json!({"status": {"message": random_hex(8)}}),
        );
    }

    /// Waits until the API server has finished with earlier work.
    pub fn settle(&self, busiest: Duration) {
        within(Duration::from_mins(10), || {
            let before = self.cluster.api.cpu();
            thread::sleep(Duration::from_secs(1));
            Some(self.cluster.api.cpu() - before).filter(|cpu| *cpu < busiest).ok_or("the API server is busy")
        });
    }

    /// From the server's audit log.
    pub fn take_requests(&self) -> Requests {
        let log = fs::read_to_string(AUDIT_LOG).unwrap_or_default();
        fs::write(AUDIT_LOG, "").unwrap();
        let (watches, others): (Vec<_>, Vec<_>) = log.lines().partition(|line| line.contains(r#""verb":"watch""#));
        Requests { watches: watches.len() as u64, others: others.len() as u64 }
    }
}

fn node_address(node: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(0xac10_0001 + node)
}

fn pod_range(node: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(0x0a80_0000 + (node << 8))
}

fn random_hex(length: usize) -> String {
    (0..length).map(|_| fastrand::digit(16)).collect()
}

fn conditions(second: u32) -> Value {
    let time = format!("2030-01-01T00:{:02}:{:02}Z", second / 60, second % 60);
    let condition = |(kind, status, reason): (&str, &str, &str)| {
        let message = format!("kubelet reports {reason}");
        json!({"type": kind, "status": status, "reason": reason, "message": message, "lastHeartbeatTime": time})
    };
    let all = [
        ("MemoryPressure", "False", "KubeletHasSufficientMemory"),
        ("DiskPressure", "False", "KubeletHasNoDiskPressure"),
        ("PIDPressure", "False", "KubeletHasSufficientPID"),
        ("Ready", "True", "KubeletReady"),
    ];
    json!(all.map(condition))
}

/// The stock manifest's features.
pub const FLAGS: &[&str] = &["--pod-network", "--fast-path", "--network-policy", "--dra"];

pub fn is_ready(node: &Node) -> bool {
    node.health("/readyz").is_some_and(|reply| reply.status == 200)
}

/// The bytes on the node's uplink, both ways.
pub fn uplink_bytes(node: &Node) -> u64 {
    let link: Value = serde_json::from_str(&node.sh("ip -json -stats link show dev eth0")).unwrap();
    ["rx", "tx"].iter().map(|way| link[0]["stats64"][way]["bytes"].as_u64().unwrap()).sum()
}

/// For all pods of the namespace `n0`.
pub fn set_policy(cluster: &Cluster, from: Value) {
    cluster.api.apply(&policy::policy("n0", "admit", json!({"podSelector": {}, "ingress": [{"from": [from]}]})));
}
