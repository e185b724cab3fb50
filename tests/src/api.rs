//! etcd, kube-apiserver and a client for it. `NODEWEIR_API_SERVER` gives the path of another kube-apiserver.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use ureq::http::Request;

use crate::wait::poll;
use crate::{Lab, Process, cache, eventually, run};

const ADMIN: &str = "admin";
const TOKENS: &str = "admin,admin,admin,system:masters
nodeweir,system:serviceaccount:kube-system:nodeweir,nodeweir
controller,system:serviceaccount:kube-system:nodeweir-controller,controller
kube-proxy,system:kube-proxy,kube-proxy
nobody,nobody,nobody
";

/// The names that kube-apiserver would put into a certificate of its own.
const NAMES: &str = "subjectAltName=IP:192.168.10.1,IP:10.96.0.1,IP:127.0.0.1,DNS:localhost,DNS:kubernetes,\
    DNS:kubernetes.default,DNS:kubernetes.default.svc";

/// What no test uses, and the admission plugins that would wait for it. Together they are a fifth of a start.
const UNUSED: [&str; 4] = [
    "--runtime-config=autoscaling/v1=false,autoscaling/v2=false,batch/v1=false,certificates.k8s.io/v1=false,\
     node.k8s.io/v1=false,policy/v1=false,storage.k8s.io/v1=false",
    "--disable-admission-plugins=DefaultStorageClass,PersistentVolumeClaimResize,RuntimeClass",
    "--enable-priority-and-fairness=false",
    "--profiling=false",
];

/// Many servers run at once, so Go's spare threads and frequent collections only take time from other tests.
const GO_SETTINGS: [(&str, &str); 2] = [("GOMAXPROCS", "1"), ("GOGC", "200")];

/// A start takes two seconds of CPU, and others may go first.
const START_PATIENCE: Duration = Duration::from_mins(2);

static IS_TRIMMED: AtomicBool = AtomicBool::new(true);

/// What one process of the server has used so far.
pub struct Usage {
    pub process: u32,
    pub cpu: Duration,
    /// Resident now, in KiB.
    pub memory: u64,
}

pub struct Api {
    client: ureq::Agent,
    server: Mutex<Option<Process>>,
    more_flags: Mutex<&'static [&'static str]>,
    _etcd: Process,
}

impl Api {
    pub const URL: &str = "https://192.168.10.1:6443";
    /// It signs itself, so a client can take it as the authority.
    pub const CERTIFICATE: &str = "/run/lab/certificate";

    /// From now on this process starts servers as a cluster runs them, which a benchmark needs.
    pub fn use_stock_settings() {
        IS_TRIMMED.store(false, Relaxed);
    }

    pub fn start(lab: &Lab, more_flags: &'static [&'static str]) -> Self {
        fs::write("/run/lab/tokens", TOKENS).unwrap();
        let etcd = Self::etcd(lab);
        Self::make_key_and_certificate();
        #[expect(deprecated, reason = "the agent uses ring, and a workspace build must not give it a second provider")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let tls = ureq::tls::TlsConfig::builder().disable_verification(true).build();
        let client = ureq::Agent::config_builder().tls_config(tls).proxy(None).http_status_as_error(false).build();
        let api = Self { client: client.into(), server: Mutex::default(), more_flags: more_flags.into(), _etcd: etcd };
        // Starts are half of the cluster tier's CPU time. They yield to the tests that are waiting for packets.
        let server = api.server(lab);
        server.set_niceness(5);
        api.wait();
        server.set_niceness(0);
        *api.server.lock().unwrap() = Some(server);
        api
    }

    /// Left to itself, the server would spend a sixth of its start on two RSA keys.
    fn make_key_and_certificate() {
        run(Command::new("openssl").args("ecparam -name prime256v1 -genkey -noout -out /run/lab/key".split(' ')));
        let request = "req -x509 -key /run/lab/key -subj /CN=lab -addext basicConstraints=CA:FALSE";
        run(Command::new("openssl").args(request.split(' ')).args(["-addext", NAMES, "-out", Self::CERTIFICATE]));
    }

    fn etcd(lab: &Lab) -> Process {
        let mut command = lab.router.command("etcd");
        // A lone member waits for an election before it leads.
        command.args(["--data-dir=/run/lab/etcd", "--election-timeout=500"]);
        if IS_TRIMMED.load(Relaxed) {
            // On tmpfs it would reserve 128 MB for its log, which the kernel has to clear.
            lab.router.sh("mount --mkdir -t ramfs -o mode=700 etcd /run/lab/etcd");
            command.envs(GO_SETTINGS);
        }
        lab.router.spawn("etcd", &mut command)
    }

    fn server(&self, lab: &Lab) -> Process {
        let flags = "--etcd-servers=http://127.0.0.1:2379 --advertise-address=192.168.10.1 \
            --tls-cert-file=/run/lab/certificate --tls-private-key-file=/run/lab/key \
            --token-auth-file=/run/lab/tokens --authorization-mode=RBAC --service-account-issuer=lab \
            --service-account-key-file=/run/lab/key --service-account-signing-key-file=/run/lab/key \
            --service-cluster-ip-range=10.96.0.0/14,fd00:96::/108 --disable-admission-plugins=ServiceAccount \
            --allow-privileged";
        let other = std::env::var_os("NODEWEIR_API_SERVER");
        let mut command = lab.router.command(other.map_or_else(|| cache("kind/k8s/bin/kube-apiserver"), PathBuf::from));
        command.args(flags.split(' '));
        if IS_TRIMMED.load(Relaxed) {
            command.args(UNUSED).envs(GO_SETTINGS);
        }
        lab.router.spawn("api", command.args(*self.more_flags.lock().unwrap()))
    }

    fn wait(&self) {
        let paths = ["/readyz", "/api/v1/namespaces/default/services/kubernetes"];
        let pauses = Duration::from_millis(100)..Duration::from_millis(200);
        poll(START_PATIENCE, pauses, || paths.iter().try_for_each(|path| self.send("GET", path, "", "").map(drop)));
    }

    /// Kills the server, does `meanwhile`, and starts it again.
    pub fn restart(&self, lab: &Lab, meanwhile: impl FnOnce()) {
        *self.server.lock().unwrap() = None;
        meanwhile();
        *self.server.lock().unwrap() = Some(self.server(lab));
        self.wait();
    }

    pub fn restart_with(&self, lab: &Lab, more_flags: &'static [&'static str]) {
        self.restart(lab, || *self.more_flags.lock().unwrap() = more_flags);
    }

    pub fn cpu(&self) -> Duration {
        self.server.lock().unwrap().as_ref().unwrap().cpu()
    }

    /// `None` while no server runs.
    pub fn usage(&self) -> Option<Usage> {
        let server = self.server.lock().unwrap();
        server.as_ref().map(|it| Usage { process: it.id(), cpu: it.cpu(), memory: it.memory("VmRSS") })
    }

    pub fn signal(&self, signal: Signal) {
        self.server.lock().unwrap().as_ref().unwrap().signal(signal);
    }

    /// For one of the users in [`TOKENS`], whose token is in a file of its own.
    pub fn kubeconfig(user: &str, server: &str) -> PathBuf {
        let path = PathBuf::from(format!("/run/lab/{user}-{}.kubeconfig", fastrand::u32(..)));
        fs::write(path.with_extension("token"), user).unwrap();
        let kubeconfig = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "lab",
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
            "clusters": [{"name": "lab", "cluster": {"server": server, "insecure-skip-tls-verify": true}}],
            "users": [{"name": "lab", "user": {"tokenFile": path.with_extension("token")}}],
        });
        fs::write(&path, kubeconfig.to_string()).unwrap();
        path
    }

    pub fn send(&self, method: &str, path: &str, content_type: &str, body: &str) -> Result<Value, String> {
        let request = Request::builder().method(method).uri(format!("{}{path}", Self::URL));
        let request = request.header("Authorization", format!("Bearer {ADMIN}")).header("Content-Type", content_type);
        let mut response = self.client.run(request.body(body).unwrap()).map_err(|error| error.to_string())?;
        let text = response.body_mut().with_config().limit(u64::MAX).read_to_string().map_err(|e| e.to_string())?;
        if response.status().is_success() { Ok(serde_json::from_str(&text).unwrap_or_default()) } else { Err(text) }
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.send("GET", path, "", "").unwrap()
    }

    /// Waits for an Event about an object in `default`, with `text` in its note. The API server adds others at random.
    #[track_caller]
    pub fn has_event(&self, (kind, name): (&str, &str), reason: &str, text: &str) {
        let about = format!("regarding.kind={kind},regarding.name={name}");
        let path = format!("/apis/events.k8s.io/v1/namespaces/default/events?fieldSelector={about}");
        let is_wanted = |event: &Value| event["reason"] == reason && event["note"].as_str().unwrap().contains(text);
        eventually(&format!("{kind} {name} has the Event {reason} with {text:?}"), || {
            self.get(&path)["items"].as_array().unwrap().iter().any(is_wanted)
        });
    }

    /// Creates the object or makes it so, with its status if it has one. Returns what is stored.
    #[track_caller]
    pub fn apply(&self, object: &Value) -> Value {
        let path = Self::path(object);
        let mut object = object.clone();
        // Sent apart, since an apply refuses a Node with two addresses of one type.
        let status = object.as_object_mut().unwrap().remove("status");
        let url = format!("{path}?fieldManager=lab&force=true");
        let stored = self.send("PATCH", &url, "application/apply-patch+yaml", &object.to_string()).unwrap();
        status.map_or(stored, |status| self.patch(&format!("{path}/status"), json!({"status": status})))
    }

    /// Creates or replaces an object, with none of the bookkeeping that makes a large one too large to apply.
    #[track_caller]
    pub fn put(&self, object: &Value) -> Value {
        let path = Self::path(object);
        let body = object.to_string();
        let create = |_| self.send("POST", path.rsplit_once('/').unwrap().0, "application/json", &body);
        self.send("PUT", &path, "application/json", &body).or_else(create).unwrap()
    }

    /// A JSON merge patch.
    #[track_caller]
    pub fn patch(&self, path: &str, patch: Value) -> Value {
        self.send("PATCH", path, "application/merge-patch+json", &patch.to_string()).unwrap()
    }

    #[track_caller]
    pub fn delete(&self, path: &str) {
        self.send("DELETE", &format!("{path}?gracePeriodSeconds=0"), "", "").unwrap();
    }

    /// An object is in a namespace only if it says so.
    pub fn path(object: &Value) -> String {
        let text = |pointer| object.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
        let version = text("/apiVersion");
        let kind = text("/kind").to_lowercase();
        let plural =
            kind.strip_suffix('y').map_or(format!("{kind}s"), |stem| format!("{stem}ies")).replace("sss", "sses");
        let plural = plural.replace("multinetwork", "multi-network");
        let namespace = match text("/metadata/namespace") {
            "" => String::new(),
            namespace => format!("/namespaces/{namespace}"),
        };
        format!(
            "/{}/{version}{namespace}/{plural}/{}",
            if version == "v1" { "api" } else { "apis" },
            text("/metadata/name")
        )
    }
}
