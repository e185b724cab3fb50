//! The agent's socket, on which the plugin asks for rules and the commands for reports. Only root may connect.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use nodeweir_cni::agent::{Request, socket_path};
use serde::Deserialize;
use serde_json::to_string;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tracing::{info, warn};

use crate::agent::Agent;
use crate::commands::{Question, doctor, explain, status};
use crate::features::Features;
use crate::net;
use crate::worker::Complaint;

pub const NAME: &str = "control-socket";
const PERIOD: Duration = Duration::from_millis(500);
const MAX_REQUEST: u64 = 64 * 1024;

#[derive(Deserialize)]
#[serde(untagged)]
enum Message {
    Plugin(Request),
    Command(Question),
}

/// Serves the socket whenever no other agent does, and makes it again if it is lost. The features go on without it.
pub async fn serve(features: Arc<Features>) {
    let Agent { options, health, .. } = &*features.agent;
    let (path, mut complaint) = (socket_path(&options.flags.state_dir), Complaint::default());
    let inode = || path.metadata().ok().map(|file| file.ino());
    loop {
        let served = features.clone();
        let serving = match net::is_served(&path) {
            true => Err(anyhow!("another agent serves {}", path.display())),
            false => net::serve_unix(&path, move |stream| converse(stream, served.clone())),
        };
        let problem = serving.as_ref().err().map(|error| format!("{error:#}"));
        // kube-proxy's manifests give it no state directory, and only our commands would miss the socket.
        if options.flags.pod_network.enabled {
            health.record(NAME, serving.is_ok(), problem.clone());
        }
        match problem {
            Some(problem) if complaint.is_new(&problem) => {
                warn!("{problem}; until that ends, nothing can ask this agent")
            }
            None if complaint.clear() => info!("now listening on {}", path.display()),
            _ => {}
        }
        let ours = inode();
        tokio::time::sleep(PERIOD).await;
        if let Ok(listener) = serving {
            while inode() == ours {
                tokio::time::sleep(PERIOD).await;
            }
            listener.abort();
        }
    }
}

async fn converse(mut stream: UnixStream, features: Arc<Features>) -> io::Result<()> {
    let mut line = String::new();
    BufReader::new((&mut stream).take(MAX_REQUEST)).read_line(&mut line).await?;
    let refuse = |problem: &str| to_string(&Err::<(), _>(problem));
    let agent = &features.agent;
    let answer = match serde_json::from_str(&line) {
        _ if stream.peer_cred()?.uid() != 0 => refuse("only root may ask the agent"),
        Ok(Message::Plugin(Request::SyncHostPorts)) => to_string(&features.sync_host_ports().await),
        Ok(Message::Plugin(Request::Admit { addresses })) => to_string(&features.admit(addresses).await),
        Ok(Message::Command(Question::Status)) => to_string(&status::answer(&features).await),
        Ok(Message::Command(Question::Explain { target, from })) => {
            to_string(&explain::answer(&features, &target, from.as_deref()).await)
        }
        Ok(Message::Command(Question::Doctor)) => {
            to_string(&doctor::examine(agent.options.clone(), Ok(&agent.api)).await)
        }
        Err(_) => refuse("the agent does not understand the request; are both of one version?"),
    };
    stream.write_all((answer? + "\n").as_bytes()).await
}
