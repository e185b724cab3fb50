//! Nodes, the programs that run on them, and their pods.

use std::net::{IpAddr, SocketAddr};
use std::ops::Deref;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use ipnet::IpNet;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::{Api, Call, Family, Host, PORT, Process, Proxy, Server, binary, cache, eventually, merge, within};

const FOLDERS: [&str; 4] = ["state-dir", "bpf-dir", "cni-conf-dir", "cni-bin-dir"];

pub struct Node {
    pub host: Host,
    pub ranges: Vec<IpNet>,
    pub kubeconfig: PathBuf,
    /// The `nodeweir` that the next agent and the commands run. An agent installs the plugin from beside it.
    pub program: PathBuf,
    /// Set to `None` to kill it.
    pub agent: Option<Process>,
    pub kube_proxy: Option<Process>,
    /// What is added to kube-proxy's health and metrics ports to get the agent's.
    port_offset: u16,
    keeps_mounts: bool,
}

impl Node {
    pub(crate) fn new(host: Host, number: u8) -> Self {
        let ranges = [format!("10.244.{number}.0/24"), format!("fd00:244:0:{number}::/64")];
        // The agent's own mount would end with its mount namespace.
        host.sh(&format!("mount --mkdir -t bpf bpf /run/lab/{}/bpf-dir", host.name));
        Self {
            host,
            ranges: ranges.iter().map(|range| range.parse().unwrap()).collect(),
            kubeconfig: Api::kubeconfig("nodeweir", Api::URL),
            program: binary("nodeweir"),
            agent: None,
            kube_proxy: None,
            port_offset: 0,
            keeps_mounts: false,
        }
    }

    pub fn object(&self) -> Value {
        let addresses: Vec<_> = self.addresses.iter().map(|ip| json!({"type": "InternalIP", "address": ip})).collect();
        json!({
            "apiVersion": "v1", "kind": "Node",
            "metadata": {"name": self.name, "labels": {"topology.kubernetes.io/zone": format!("zone-{}", self.name)}},
            "spec": {"podCIDRs": self.ranges, "podCIDR": self.ranges.first()},
            "status": {"addresses": addresses},
        })
    }

    pub fn gateway(&self, family: Family) -> IpAddr {
        family.ranges(&self.ranges)[0].hosts().find(|&ip| ip != family.ranges(&self.ranges)[0].network()).unwrap()
    }

    /// The name of the node's end of the pod's link.
    pub fn link_of(&self, pod: &Pod) -> String {
        self.sh(&format!("ip -o route get {} | grep -o 'nwp[0-9a-f]*'", pod.address(Family::V4)))
    }

    /// A folder of this node's own.
    pub fn folder(&self, name: &str) -> PathBuf {
        format!("/run/lab/{}/{name}", self.name).into()
    }

    /// `flags` go to the proxy. Returns when pods can be added.
    pub fn start(&mut self, proxy: Proxy, flags: &[&str]) {
        match proxy {
            Proxy::Nodeweir => {
                // On, as in the chart, unless `flags` or the environment say otherwise.
                let fast_path = std::env::var("NODEWEIR_FAST_PATH").unwrap_or("true".into());
                self.start_agent(&[&["--pod-network", &format!("--fast-path={fast_path}")], flags].concat());
            }
            Proxy::KubeProxy => {
                self.start_kube_proxy(&[&["--proxy-mode=nftables"], flags].concat());
                self.start_agent(&["--pod-network", "--services=false"]);
            }
        }
    }

    /// Replaces the agent, and waits until it is ready.
    pub fn start_agent(&mut self, flags: &[&str]) {
        self.spawn_agent(flags);
        eventually("the agent is ready", || self.health("/readyz").is_some_and(|reply| reply.status == 200));
    }

    pub fn spawn_agent(&mut self, flags: &[&str]) {
        self.agent = None;
        self.port_offset = if flags.contains(&"--services=false") { 20 } else { 0 };
        self.agent = Some(self.spawn("nodeweir", self.agent_command().args(flags)));
    }

    /// From now on the agent's mounts in its state folder outlive it, as with the chart's mount propagation.
    pub fn keep_mounts(&mut self) {
        self.sh(&format!("mkdir -p {0} && mount --bind --make-shared {0} {0}", self.folder("state-dir").display()));
        self.keeps_mounts = true;
    }

    pub fn agent_command(&self) -> Command {
        let mut command =
            if self.keeps_mounts { self.sharing_command(&self.program) } else { self.command(&self.program) };
        command.arg("agent").args(self.common_flags()).arg("--kubeconfig").arg(&self.kubeconfig);
        command.arg("--kubelet-dir").arg(self.folder("kubelet")).arg("--nri-socket").arg(self.folder("nri.sock"));
        for folder in FOLDERS {
            command.arg(format!("--{folder}")).arg(self.folder(folder));
        }
        command
    }

    /// Puts these tools first on the path of this node's programs: a recent `nft`, and iptables-legacy.
    pub fn use_fast_tools(&self) {
        let root = cache("kind/root").display().to_string();
        self.sh(&format!(
            r#"mkdir -p {0} && cd {0}
               libraries=$(echo {root}/usr/lib/*-linux-gnu)
               printf '#!/bin/sh\nexec %s --library-path %s {root}/usr/sbin/nft "$@"' "$libraries"/ld-linux* "$libraries" >nft
               chmod +x nft
               for name in iptables ip6tables; do
                 for suffix in "" -save -restore; do ln -s /usr/sbin/xtables-legacy-multi $name$suffix; done
               done"#,
            self.folder("tools").display()
        ));
    }

    pub fn kube_proxy_command(&self) -> Command {
        let mut command = self.command(cache("kind/k8s/bin/kube-proxy"));
        command.args(self.common_flags()).arg("--iptables-min-sync-period=0s");
        command.arg("--kubeconfig").arg(Api::kubeconfig("kube-proxy", Api::URL));
        command
    }

    pub fn start_kube_proxy(&mut self, flags: &[&str]) {
        self.kube_proxy = None;
        self.kube_proxy = Some(self.spawn("kube-proxy", self.kube_proxy_command().args(flags)));
        let synced = |metrics: crate::Reply| {
            metrics.body.matches("\nkubeproxy_sync_proxy_rules_last_timestamp_seconds{").count() == 2
        };
        eventually("kube-proxy has synced", || self.get(local(10249), "/metrics").is_some_and(synced));
    }

    /// The size of the conntrack table belongs to the whole machine.
    fn common_flags(&self) -> [String; 2] {
        [format!("--hostname-override={}", self.name), "--conntrack-max-per-core=0".into()]
    }

    /// One of the commands for operators, with this node's folders.
    pub fn run(&self, arguments: &str) -> Result<String, String> {
        crate::output(&mut self.operator_command(arguments))
    }

    pub fn operator_command(&self, arguments: &str) -> Command {
        let mut command = self.command(&self.program);
        let all = ["cleanup", "doctor", "agent"].iter().any(|name| arguments.starts_with(name));
        command.args(arguments.split(' '));
        for folder in &FOLDERS[..if all { 4 } else { 1 }] {
            command.arg(format!("--{folder}")).arg(self.folder(folder));
        }
        command
    }

    /// The lines of `nodeweir flows`, with these flags.
    pub fn flows(&self, flags: &str) -> Vec<Value> {
        let text = self.run(format!("flows --output json {flags}").trim_end()).unwrap();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Waits for a flow that has all the fields of `expected`.
    #[track_caller]
    pub fn records(&self, expected: Value) -> Value {
        within(Duration::from_secs(20), || {
            let flows = self.flows("");
            let found = flows.iter().find(|&flow| crate::merge(flow.clone(), expected.clone()) == *flow);
            found.cloned().ok_or_else(|| format!("no {expected} in {}", json!(flows)))
        })
    }

    /// Starts `nodeweir flows --follow`, and waits until the agent knows of it.
    pub fn follow_flows(&self, flags: &str) -> Process {
        let followers = || self.status()["flows"][0]["followers"].as_u64().unwrap();
        let before = followers();
        let process = self.spawn("flows", &mut self.operator_command(format!("flows --follow {flags}").trim_end()));
        eventually("the agent has the follower", || followers() > before);
        process
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&self.run("status --output json").unwrap()).unwrap()
    }

    /// The findings of `doctor`.
    pub fn findings(&self) -> Vec<Value> {
        // After a fault, an error follows the report.
        let text = self.run("doctor --output json").unwrap_or_else(|text| text);
        let report = serde_json::Deserializer::from_str(&text).into_iter::<Value>().next().unwrap().unwrap();
        report["checks"].as_array().unwrap().clone()
    }

    /// The finding of one check, or null if it has not run.
    pub fn finding(&self, check: &str) -> Value {
        self.findings().into_iter().find(|it| it["check"] == check).unwrap_or_default()
    }

    /// Waits until the check has this result, and these words in its detail. Returns the finding.
    #[track_caller]
    pub fn finds(&self, check: &str, result: &str, words: &[&str]) -> Value {
        let has_words = |it: &Value| words.iter().all(|word| it["detail"].as_str().unwrap().contains(word));
        crate::within(std::time::Duration::from_secs(30), || match self.finding(check) {
            it if it["result"] == result && has_words(&it) => Ok(it),
            other => Err(other),
        })
    }

    pub fn agent(&self) -> &Process {
        self.agent.as_ref().expect("a running agent")
    }

    /// As the kubelet does it.
    pub fn stop_agent(&mut self) {
        self.agent().signal(Signal::SIGTERM);
        assert!(self.agent.take().unwrap().exit().success());
    }

    pub fn health(&self, path: &str) -> Option<crate::Reply> {
        self.get(local(10256 + self.port_offset), path)
    }

    pub fn metrics(&self) -> String {
        self.get(local(10249 + self.port_offset), "/metrics").map(|reply| reply.body).unwrap_or_default()
    }

    /// The sum of the series whose text starts with `prefix`.
    pub fn metric(&self, prefix: &str) -> f64 {
        let value = |line: &str| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap();
        self.metrics().lines().filter(|line| line.starts_with(prefix)).map(value).sum()
    }

    /// The call that a runtime would make for `pod`, from what the agent has installed.
    pub fn cni(&self, pod: &Host) -> Call {
        let list = std::fs::read(self.folder("cni-conf-dir").join("05-nodeweir.conflist")).unwrap();
        let mut call = Call::new(self, pod, serde_json::from_slice::<Value>(&list).unwrap()["plugins"][0].take());
        call.plugin = self.folder("cni-bin-dir").join("nodeweir-cni");
        call
    }

    /// A pod that serves on [`PORT`].
    pub fn pod(&self, name: &str) -> Pod {
        self.pod_with(name, json!({}))
    }

    /// A pod of the reference ptp and host-local plugins.
    pub fn foreign_pod(&self, name: &str) -> Pod {
        self.reference_pod(name, "ptp", json!({}))
    }

    /// A pod on the bridge `cni0`, as flannel's are.
    pub fn bridged_pod(&self, name: &str) -> Pod {
        self.reference_pod(name, "bridge", json!({"bridge": "cni0", "isGateway": true}))
    }

    fn reference_pod(&self, name: &str, plugin: &str, settings: Value) -> Pod {
        let ranges: Vec<_> = self.ranges.iter().map(|range| json!([{"subnet": range}])).collect();
        let routes = json!([{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]);
        let ipam =
            json!({"type": "host-local", "ranges": ranges, "routes": routes, "dataDir": self.folder("host-local")});
        let configuration = merge(settings, json!({"ipam": ipam}));
        self.attach(name, |host| Call::new(self, host, json!({})).reference(plugin, configuration))
    }

    pub fn pod_with(&self, name: &str, runtime_config: Value) -> Pod {
        self.attach(name, |host| self.cni(host).with(json!({"runtimeConfig": runtime_config})))
    }

    /// A pod that `call` adds.
    pub fn attach(&self, name: &str, call: impl FnOnce(&Host) -> Call) -> Pod {
        let mut host = Host::new(name);
        let call = call(&host);
        host.addresses = Call::addresses(&call.run("ADD").unwrap());
        Pod { server: host.serve(PORT), host, node: self.name.clone(), call }
    }
}

fn local(port: u16) -> SocketAddr {
    SocketAddr::new(Family::V4.localhost(), port)
}

pub struct Pod {
    pub host: Host,
    pub node: String,
    pub call: Call,
    pub server: Server,
}

impl Pod {
    pub fn remove(self) {
        self.call.run("DEL").unwrap();
        self.host.delete();
    }

    /// This pod as a ready endpoint of both families; `more` is merged in.
    pub fn endpoint(&self, more: Value) -> Value {
        crate::merge(json!({"addresses": self.addresses, "nodeName": self.node}), more)
    }
}

impl Deref for Node {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Deref for Pod {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}
