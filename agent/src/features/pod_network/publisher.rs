//! Writes to the agent's own Node: its on-link prefixes, settings and public key, a digest of its addresses, and that
//! its network is available.

use std::time::Duration;

use anyhow::Result;
use ipnet::IpNet;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams};
use nodeweir_model::pod_network::wireguard::PublicKey;
use nodeweir_model::pod_network::{NetworkSettings, SharedSettings, Underlay};
use serde_json::{Value, json};
use tokio::runtime::Handle;

use super::observations::Observations;
use crate::runtime::{Due, Inputs, Progress, Reconciler, Runtime, Worker};
use crate::sources::Sources;
use crate::sources::api::objects::{self, ADDRESS_DIGEST, NETWORK_UNAVAILABLE, ON_LINK, SETTINGS, WIREGUARD_KEY};
use crate::sources::api::{Node, call, code, queries};

/// The reason that the condition has while a cloud's route controller has made no route to the Node's pods.
const NO_CLOUD_ROUTE: &str = "NoRouteCreated";
/// The delay keeps the API server calm if another program undoes our writes.
const AFTER_A_CHANGE: Due = Due::Within(Duration::from_secs(1));

pub struct Publisher {
    nodes: kube::Api<objects::Node>,
    tasks: Handle,
    node_name: String,
    underlay: Underlay,
    node: Option<Node>,
    /// `None` until the pod network is ready.
    plan: Option<(Vec<IpNet>, SharedSettings)>,
    key: Option<PublicKey>,
    observations: Observations,
}

pub fn start(
    settings: &NetworkSettings,
    observations: Observations,
    runtime: &Runtime,
    sources: &Sources,
) -> Result<Worker<Publisher>> {
    let (worker, pending) = runtime.worker("node-status");
    sources.follow(queries::own_node(&settings.node_name), &worker, |this: &mut Publisher, _, node| {
        // Other nodes learn of a new address only by its digest.
        let digest = |node: &Option<Node>| node.as_ref().map(Node::address_digest);
        let has_moved = digest(&this.node) != digest(&node);
        this.node = node;
        if has_moved { Due::NOW } else { AFTER_A_CHANGE }
    });
    pending.start(Publisher {
        nodes: kube::Api::all(sources.api.client.clone()),
        tasks: Handle::current(),
        node_name: settings.node_name.clone(),
        underlay: settings.underlay,
        node: None,
        plan: None,
        key: None,
        observations,
    })?;
    Ok(worker)
}

impl Publisher {
    pub fn set_ready(&mut self, on_link: Vec<IpNet>, settings: SharedSettings, key: Option<PublicKey>) -> Due {
        let old = self.plan.replace((on_link, settings));
        let old_key = std::mem::replace(&mut self.key, key);
        if old_key == key && old == self.plan { Due::Never } else { Due::NOW }
    }

    /// `None` if the Node needs no change.
    fn patch(&self) -> Option<Value> {
        let node = self.node.as_ref()?;
        let digest = node.address_digest();
        let has_digest = node.published_digest.as_ref() == Some(&digest);
        let Some((on_link, settings)) = self.plan.as_ref() else {
            let is_outdated = !has_digest && node.published_digest.is_some();
            return is_outdated.then(|| json!({"metadata": {"annotations": {ADDRESS_DIGEST: digest}}}));
        };
        // With direct routes, the pods really are unreachable until the cloud has its route.
        let awaits_cloud = |reason: &str| self.underlay == Underlay::Direct && reason == NO_CLOUD_ROUTE;
        let clears_condition = node.network_unavailable.as_deref().is_some_and(|reason| !awaits_cloud(reason));
        let prefixes: Vec<_> = on_link.iter().map(IpNet::to_string).collect();
        // In one patch, so that no Node sees the settings without the key. A null removes the annotation.
        let key = self.key.map(|key| key.to_string());
        let annotations = json!({
            ON_LINK: prefixes.join(","), SETTINGS: settings.to_string(), WIREGUARD_KEY: key, ADDRESS_DIGEST: digest,
        });
        let mut patch = json!({"metadata": {"annotations": annotations}});
        if clears_condition {
            let now = format!("{:.0}", Timestamp::now());
            patch["status"]["conditions"] = json!([{
                "type": NETWORK_UNAVAILABLE, "status": "False", "reason": "NodeweirIsUp",
                "message": "nodeweir's pod network is ready", "lastHeartbeatTime": now, "lastTransitionTime": now,
            }]);
        }
        let is_current = has_digest
            && node.peer.on_link.as_ref() == Some(on_link)
            && node.settings == *settings
            && node.peer.encryption_state.key() == self.key;
        (clears_condition || !is_current).then_some(patch)
    }

    fn send(&self, patch: Value) -> Result<(), String> {
        let name = &self.node_name;
        let parameters = PatchParams::default();
        let patch = Patch::Strategic(patch);
        let outcome = self.tasks.block_on(call(self.nodes.patch_status(name, &parameters, &patch)));
        let cause = match &outcome {
            Ok(_) => return Ok(()),
            _ if code(&outcome) == Some(403) => "the agent may not patch nodes/status".into(),
            Err(error) => format!("{error:#}"),
        };
        let what = if self.key.is_some() { "key and the on-link prefixes" } else { "on-link prefixes" };
        Err(format!("cannot publish the {what} of Node {name}, or clear {NETWORK_UNAVAILABLE}: {cause}"))
    }
}

impl Reconciler for Publisher {
    const CALLS_API_SERVER: bool = true;

    /// Other Nodes choose their paths by the patch, so an agent that cannot send it is not ready.
    fn sync(&mut self, _: Inputs) -> Result<Progress> {
        let outcome = self.patch().map_or(Ok(()), |patch| self.send(patch));
        self.observations.lock().publishing_problem = outcome.clone().err();
        outcome.map_err(anyhow::Error::msg)?;
        Ok(if self.plan.is_some() { Progress::DONE } else { Progress::Waiting })
    }
}
