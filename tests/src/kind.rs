//! A kind cluster in the offline lab: real kubelets and containerd, with the image from `make image`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};

use crate::wait::poll;
use crate::{binary, cache, merge, output, project};

pub struct Kind {
    engine: Child,
    _turn: File,
}

impl Kind {
    /// The engines share their storage, so one runs at a time.
    pub fn turn() -> File {
        let file = File::open(cache("kind")).unwrap();
        file.lock().map(|()| file).unwrap()
    }

    /// `more` is merged into `deploy/kind/cluster.yaml`. The image is loaded, but nothing is installed.
    pub fn create(more: Value) -> Self {
        let _turn = Self::turn();
        let mut engine = Command::new(project().join("scripts/lab/with-docker"));
        engine.arg(cache("kind")).args(["sh", "-c", "echo up && cat"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut kind = Self { engine: engine.spawn().unwrap(), _turn };
        let mut lines = BufReader::new(kind.engine.stdout.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap() == "up"), "the Docker engine did not start");

        let base = serde_saphyr::from_str(&fs::read_to_string(project().join("deploy/kind/cluster.yaml")).unwrap());
        let configuration = merge(base.unwrap(), more);
        kind.sh(&format!(
            "kind create cluster --image kindest/node:v1.34.3-offline --config - <<'END'\n{configuration}\nEND
             kind load image-archive {:?}",
            binary("nodeweir-image.tar")
        ));
        kind
    }

    /// Runs beside the cluster, in the project's folder.
    pub fn try_sh(&self, script: &str) -> Result<String, String> {
        let engine = self.engine.id();
        let mut command = Command::new("nsenter");
        command.arg(format!("--target={engine}")).arg(format!("--pid=/proc/{engine}/ns/pid_for_children"));
        command.args(["--net", "--mount", "env", "-C"]).arg(project()).args(["sh", "-ec", script]).env_clear();
        command.env(
            "PATH",
            format!("{}:{}:{}", cache("kind/bin").display(), std::env::var("PATH").unwrap(), cache("bin").display()),
        );
        output(command.envs([
            ("DOCKER_HOST", "unix:///run/docker.sock"),
            ("KUBECONFIG", "/run/kubeconfig"),
            ("HOME", "/run"),
        ]))
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        match self.try_sh(script) {
            Ok(text) => text,
            Err(error) => panic!("{script:?} failed: {error}"),
        }
    }

    /// Waits until the script prints `expected`.
    #[track_caller]
    pub fn prints(&self, script: &str, expected: &str) {
        // Each run of kubectl takes a tenth of a second of CPU.
        let pauses = Duration::from_millis(300)..Duration::from_secs(1);
        poll(Duration::from_secs(75), pauses, || match self.try_sh(script) {
            Ok(text) if text == expected => Ok(()),
            other => Err(format!("{script} gives {other:?}, not {expected:?}")),
        });
    }

    pub fn apply(&self, object: &Value) {
        self.sh(&format!("kubectl apply -f - <<'END'\n{object}\nEND"));
    }

    /// Gives the node a pod network of the reference plugins.
    pub fn install_ptp(&self, node: &str, ipam: Value) {
        let network = json!({"cniVersion": "1.0.0", "name": "reference", "plugins": [{"type": "ptp", "ipam": ipam}]});
        self.sh(&format!(
            "tar -C /usr/lib/cni -c ptp host-local | docker exec -i {node} tar -C /opt/cni/bin -x
             echo '{network}' | docker exec -i {node} tee /etc/cni/net.d/10-reference.conflist"
        ));
    }

    pub fn wait_for_network(&self) {
        self.sh("kubectl wait nodes --all --for condition=Ready --timeout 3m
                 kubectl -n kube-system rollout status deployment/coredns --timeout 3m");
    }

    /// Starts a pod whose HTTP server on port 8080 answers with its name and the address that it sees.
    pub fn pod(&self, name: &str, node: &str, more: Value, in_container: Value) {
        let script = "mkdir -p /www/cgi-bin && cd /www && dd if=/dev/zero of=megabyte bs=1000 count=1000 && \
            printf '#!/bin/sh\\necho; echo $HOSTNAME $REMOTE_ADDR | sed \"s/::ffff://; s/[][]//g\"' >cgi-bin/index.cgi && \
            chmod +x cgi-bin/* && exec httpd -f -p 8080";
        let container = json!({"name": "main", "image": "busybox:offline", "command": ["sh", "-c", script]});
        // Without a request, everything else on the node would run first.
        let container = merge(container, json!({"resources": {"requests": {"cpu": "50m"}}}));
        let pod = json!({
            "apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": {"app": name}},
            "spec": {"nodeName": node, "terminationGracePeriodSeconds": 1, "containers": [merge(container, in_container)]},
        });
        self.prints("kubectl get serviceaccount default -o name", "serviceaccount/default");
        self.apply(&merge(pod, more));
    }

    /// The pod's addresses, once it runs.
    pub fn addresses(&self, pod: &str) -> Vec<String> {
        self.sh(&format!("kubectl wait pod {pod} --for condition=Ready --timeout 3m"));
        self.sh(&format!("kubectl get pod {pod} -o 'jsonpath={{.status.podIPs[*].ip}}'"))
            .split(' ')
            .map(Into::into)
            .collect()
    }

    /// Waits until `pod` gets `expected` from `http://authority/`.
    #[track_caller]
    pub fn fetches(&self, pod: &str, authority: &str, expected: &str) {
        self.prints(&format!("kubectl exec {pod} -- timeout 3 wget -qO- 'http://{authority}/'"), expected);
    }

    /// Prints what helps to understand a failure.
    pub fn report(&self) {
        let script = "kubectl get pods -A -o wide; kubectl get events | tail -n 20
            kubectl -n kube-system logs --prefix --tail 30 -l app.kubernetes.io/name=nodeweir";
        eprintln!("{}", self.try_sh(script).unwrap_or_else(|error| error));
    }
}

impl Drop for Kind {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.report();
        }
        drop(self.engine.stdin.take());
        let _ = self.engine.wait();
    }
}
