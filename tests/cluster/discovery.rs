//! Finding the API server from the files that each distribution keeps on a node.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use nodeweir_lab::*;

use crate::drop_in::chart;

/// As client-go writes it when a kubelet has been bootstrapped.
const BOOTSTRAPPED: &str = "apiVersion: v1
clusters:
- cluster:
    certificate-authority-data: Y2E=
    server: SERVER
  name: default-cluster
contexts:
- context:
    cluster: default-cluster
    namespace: default
    user: default-auth
  name: default-context
current-context: default-context
kind: Config
preferences: {}
users:
- name: default-auth
  user:
    client-certificate: /var/lib/kubelet/pki/kubelet-client-current.pem
    client-key: /var/lib/kubelet/pki/kubelet-client-current.pem
";

/// It names a program and a certificate that the pod lacks.
const EXEC: &str = "---
apiVersion: v1
kind: Config
clusters:
  - {name: kubernetes, cluster: {certificate-authority: /etc/kubernetes/pki/ca.crt, server: 'SERVER'}}
current-context: kubelet
contexts:
  - {name: kubelet, context: {cluster: kubernetes, user: kubelet}}
users:
  - name: kubelet
    user:
      exec: {apiVersion: client.authentication.k8s.io/v1beta1, command: aws, args: [eks, get-token]}
";

const TOKEN: &str = "apiVersion: v1
kind: Config
clusters:
- {name: stale, cluster: {server: 'https://192.168.10.1:1'}}
- {name: local, cluster: {certificate-authority-data: Y2E=, server: 'SERVER'}}
contexts:
- {name: local, context: {cluster: local, user: kubelet}}
current-context: local
users:
- {name: kubelet, user: {token: kubelets-secret}}
";

/// The kubeconfig's place and shape, and whether its folder must be named in `apiServer.kubeletConfigDirs`.
const DISTRIBUTIONS: [(&str, &str, &str, bool); 10] = [
    ("kubeadm", "/etc/kubernetes/kubelet.conf", BOOTSTRAPPED, false),
    ("eks", "/var/lib/kubelet/kubeconfig", EXEC, false),
    ("bottlerocket", "/etc/kubernetes/kubelet/kubeconfig", EXEC, false),
    ("aks-and-gke", "/var/lib/kubelet/kubeconfig", BOOTSTRAPPED, false),
    ("talos", "/etc/kubernetes/kubeconfig-kubelet", BOOTSTRAPPED, false),
    ("k3s", "/var/lib/rancher/k3s/agent/kubelet.kubeconfig", BOOTSTRAPPED, true),
    ("rke2", "/var/lib/rancher/rke2/agent/kubelet.kubeconfig", BOOTSTRAPPED, true),
    ("k0s", "/var/lib/k0s/kubelet.conf", BOOTSTRAPPED, true),
    ("k0s-balanced", "/run/k0s/nllb/kubeconfig.yaml", BOOTSTRAPPED, true),
    ("microk8s", "/var/snap/microk8s/current/credentials/kubelet.config", TOKEN, true),
];

/// The chart's pod, on a node whose files are under `root`.
struct AgentPod<'a> {
    node: &'a Node,
    root: PathBuf,
    spec: Value,
}

impl<'a> AgentPod<'a> {
    fn new(node: &'a Node, name: &str, values: Value) -> Self {
        let off = json!({"enabled": false});
        let values = merge(json!({"podNetwork": off, "dns": off, "dra": off}), values);
        Self { node, root: node.folder(name), spec: pod_spec(&values) }
    }

    fn write(&self, path: &str, kubeconfig: &str) {
        let path = self.root.join(&path[1..]);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, kubeconfig.replace("SERVER", Api::URL)).unwrap();
    }

    /// Does a runtime's part: the container gets its mounts, the service account and the ClusterIP, and no other files.
    fn command(&self, container: &Value) -> Command {
        let root = self.root.display();
        let program = self.node.program.display();
        let certificate = Api::CERTIFICATE;
        let mut script = format!(
            "mount --mkdir -t tmpfs container /run/lab/container; cd /run/lab/container
             for it in usr proc sys dev; do mount --mkdir --rbind /$it $it; done; ln -s usr/lib usr/lib64 .
             touch nodeweir; mount --bind {program} nodeweir
             account=var/run/secrets/kubernetes.io/serviceaccount; mkdir -p $account; printf nodeweir >$account/token
             printf kube-system >$account/namespace; cp {certificate} $account/ca.crt\n"
        );
        for (source, target) in mounts(&self.spec, container).filter(|(source, _)| !source.ends_with(".lock")) {
            script += &format!("mkdir -p {root}{source}; mount --mkdir --bind {root}{source} .{target}\n");
        }
        let mut command = self.node.command("sh");
        command.args(["-ec", &(script + r#"exec chroot . /nodeweir "$@""#), "sh"]);
        let arguments = container["args"].as_array().unwrap().iter();
        command.args(arguments.map(|it| it.as_str().unwrap().replace("$(NODE_NAME)", &self.node.name)));
        command.env("KUBERNETES_SERVICE_PORT", "443");
        command.envs(["KUBERNETES_SERVICE_HOST", "KUBERNETES_PORT_443_TCP_ADDR"].map(|name| (name, "10.96.0.1")));
        command
    }

    /// Runs the init container, and returns its log.
    fn init(&self) -> String {
        let mut process = self.node.spawn("nodeweir", &mut self.command(&self.spec["initContainers"][0]));
        assert!(process.exit().success());
        process.log()
    }

    #[track_caller]
    fn agent_uses(&self, server: &str) -> Process {
        let mut command = self.command(&self.spec["containers"][0]);
        let agent = self.node.spawn("nodeweir", command.arg("--conntrack-max-per-core=0"));
        assert!(agent.logs("using the API server").contains(server), "in {}", self.root.display());
        eventually("the agent is ready", || self.node.health("/readyz").is_some_and(|reply| reply.status == 200));
        agent
    }
}

fn pod_spec(values: &Value) -> Value {
    chart(values).unwrap().into_iter().find(|it| it["kind"] == "DaemonSet").unwrap()["spec"]["template"]["spec"].take()
}

/// Each mount's path on the node, and in the container.
fn mounts<'a>(pod: &'a Value, container: &'a Value) -> impl Iterator<Item = (&'a str, &'a str)> {
    container["volumeMounts"].as_array().unwrap().iter().map(|mount| {
        let volume = pod["volumes"].as_array().unwrap().iter().find(|it| it["name"] == mount["name"]).unwrap();
        (volume["hostPath"]["path"].as_str().unwrap_or("/empty-dir"), mount["mountPath"].as_str().unwrap())
    })
}

#[test]
fn the_pod_finds_the_api_server_on_each_distribution() {
    let cluster = Cluster::start();
    let node = cluster.idle_node("a", Subnet::Near);
    let manual = fs::read_to_string(project().join("docs/install.md")).unwrap();
    for (name, path, kubeconfig, needs_value) in DISTRIBUTIONS {
        let folder = path.rsplit_once('/').unwrap().0;
        assert!(!needs_value || manual.contains(&format!("{{{folder}}}")), "the manual lacks {folder}");
        let values = if needs_value { json!({"apiServer": {"kubeletConfigDirs": [folder]}}) } else { json!({}) };
        let pod = AgentPod::new(&node, name, values);
        pod.write(path, kubeconfig);
        pod.init();
        pod.agent_uses(Api::URL);
    }
}

#[test]
fn the_pod_finds_the_api_server_with_unusual_folders_and_files() {
    let cluster = Cluster::start();
    let node = cluster.idle_node("a", Subnet::Near);

    // Another data folder, and a file from an editor on Windows.
    let pod = AgentPod::new(&node, "moved", json!({"apiServer": {"kubeletConfigDirs": ["/data/agent"]}}));
    pod.write("/data/agent/kubelet.kubeconfig", &format!("\u{feff}# Ours\n{TOKEN}").replace('\n', "\r\n"));
    pod.init();
    pod.agent_uses(Api::URL);

    // A damaged file stops nothing, and the address from before it is forgotten.
    pod.write("/data/agent/kubelet.kubeconfig", &TOKEN.replace("secret}}", "secret"));
    let log = pod.init();
    assert!(log.contains("/data/agent/kubelet.kubeconfig") && !log.contains("kubelets-secret"), "{log}");
    pod.agent_uses("https://10.96.0.1").logs("apiServer.kubeletConfigDirs");

    // An agent whose flags name the folders mounts them, as in the first release, and then needs no init container.
    let pod = AgentPod::new(&node, "released", json!({"extraArgs": ["--log-file=/host/var/lib/kubelet/log"]}));
    pod.write("/var/lib/kubelet/kubeconfig", EXEC);
    pod.agent_uses(Api::URL);
}

#[test]
fn the_agents_container_mounts_no_secret_of_the_node() {
    let pod = pod_spec(&json!({}));
    let others = ["/etc/kubernetes/pki/ca.key", "/var/lib/kubelet/pods", "/var/lib/kubelet/plugins/kubernetes.io"];
    for secret in DISTRIBUTIONS.map(|(_, path, ..)| path).iter().chain(&others) {
        assert_eq!(mounts(&pod, &pod["containers"][0]).find(|(source, _)| Path::new(secret).starts_with(source)), None);
    }
    let pod = pod_spec(&json!({"apiServer": {"url": Api::URL}}));
    assert!(pod["initContainers"].is_null() && !pod["volumes"].to_string().contains("kubelet-config"));
}
