//! Holds back the sandbox of a pod with claimed NICs until they are inside, whether or not an agent runs.
//!
//! The agent keeps a marker file for each such pod. It holds the id of the sandbox that has the NICs, or is empty.

use std::fs;
use std::path::{Path, PathBuf};

use crate::agent::{self, Request, Sandbox};
use crate::error::Error;
use crate::protocol::Environment;

pub fn markers(state_dir: &Path) -> PathBuf {
    state_dir.join("claimed")
}

pub fn marker_name(pod_uid: &str) -> String {
    format!("pod-{}", pod_uid.replace('/', "_"))
}

/// A pod without a marker passes, and the agent is not asked.
pub(crate) fn wait_for(environment: &Environment, state_dir: &Path) -> Result<(), Error> {
    let pod = environment.pod();
    let pod_uid = pod.uid.unwrap_or_default();
    let marker = markers(state_dir).join(marker_name(&pod_uid));
    if !marker.exists() {
        return Ok(());
    }
    let id = environment.attachment()?.container_id;
    let network = Some(environment.container_network()?.path.into());
    let request = Request::AttachNics(Sandbox {
        id: id.clone(),
        namespace: pod.namespace.unwrap_or_default(),
        pod_name: pod.name.unwrap_or_default(),
        pod_uid,
        network,
    });
    agent::ask::<()>(state_dir, &request).map_err(Error::Nics)?;
    match fs::read_to_string(marker) {
        Ok(sandbox) if sandbox == id => Ok(()),
        _ => Err(Error::Nics(agent::Error::Refused(
            "the agent has not attached them; check that it runs with --dra (the chart's dra.enabled)".into(),
        ))),
    }
}
