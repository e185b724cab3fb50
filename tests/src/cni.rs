//! Calls a CNI plugin as containerd does.

use std::collections::BTreeMap;
use std::io::Write;
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use crate::{Host, binary, merge};

#[derive(Debug, PartialEq, Eq)]
pub struct Failure {
    pub code: u64,
    pub message: String,
}

#[derive(Clone)]
pub struct Call {
    node: Host,
    pub plugin: PathBuf,
    pub environment: BTreeMap<&'static str, String>,
    pub configuration: Value,
}

impl Call {
    pub fn new(node: &Host, pod: &Host, configuration: Value) -> Self {
        let name = &pod.name;
        let environment = [
            ("CNI_CONTAINERID", format!("id-{name}")),
            ("CNI_NETNS", pod.path().display().to_string()),
            ("CNI_IFNAME", "eth0".into()),
            ("CNI_PATH", "/usr/lib/cni".into()),
            (
                "CNI_ARGS",
                format!("IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME={name};K8S_POD_UID=uid-{name}"),
            ),
            ("PATH", "/usr/sbin:/usr/bin".into()),
        ];
        let call = Self {
            node: node.clone(),
            plugin: binary("nodeweir-cni"),
            environment: environment.into(),
            configuration: json!({"cniVersion": "1.1.0", "name": "nodeweir", "type": "nodeweir-cni"}),
        };
        call.with(configuration)
    }

    pub fn with(&self, more: Value) -> Self {
        Self { configuration: merge(self.configuration.clone(), more), ..self.clone() }
    }

    pub fn variable(&self, name: &'static str, value: &str) -> Self {
        let mut call = self.clone();
        call.environment.insert(name, value.into());
        call
    }

    /// Calls one of Debian's reference plugins instead.
    pub fn reference(&self, plugin: &str, configuration: Value) -> Self {
        let common = json!({"cniVersion": "1.0.0", "name": "reference", "type": plugin});
        Self {
            plugin: format!("/usr/lib/cni/{plugin}").into(),
            configuration: merge(common, configuration),
            ..self.clone()
        }
    }

    /// The plugin waits for its input.
    pub fn start(&self, command: &str) -> Child {
        let mut plugin = Command::new(&self.plugin);
        plugin.env_clear().envs(&self.environment).env("CNI_COMMAND", command);
        self.node.enter(|| plugin.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()).unwrap()
    }

    pub fn send(plugin: &mut Child, input: &[u8]) {
        // A plugin may refuse before it has read everything.
        let _ = plugin.stdin.take().unwrap().write_all(input);
    }

    pub fn finish(plugin: Child) -> Result<Value, Failure> {
        let done = plugin.wait_with_output().unwrap();
        let output = if done.stdout.is_empty() { Value::Null } else { serde_json::from_slice(&done.stdout).unwrap() };
        let failure =
            || Failure { code: output["code"].as_u64().unwrap(), message: output["msg"].as_str().unwrap().into() };
        if done.status.success() { Ok(output) } else { Err(failure()) }
    }

    pub fn run(&self, command: &str) -> Result<Value, Failure> {
        let mut plugin = self.start(command);
        Self::send(&mut plugin, self.configuration.to_string().as_bytes());
        Self::finish(plugin)
    }

    /// The addresses in the result of an ADD.
    pub fn addresses(result: &Value) -> Vec<IpAddr> {
        let address = |ip: &Value| ip["address"].as_str().unwrap().parse::<ipnet::IpNet>().unwrap().addr();
        result["ips"].as_array().unwrap().iter().map(address).collect()
    }
}
