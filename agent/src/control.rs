//! The agent's socket, on which the plugin asks for rules and the commands for reports. Only root may connect.

use std::io;
use std::path::Path;
use std::sync::Arc;

use nodeweir_cni::agent::{Request, socket_path};
use serde::Deserialize;
use serde_json::to_string;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use crate::commands::{Question, doctor, explain, status};
use crate::features::Features;
use crate::net;

const MAX_REQUEST: u64 = 64 * 1024;

#[derive(Deserialize)]
#[serde(untagged)]
enum Message {
    Plugin(Request),
    Command(Question),
}

pub fn serve(state_dir: &Path, features: Arc<Features>) -> anyhow::Result<()> {
    net::serve_unix(&socket_path(state_dir), move |stream| converse(stream, features.clone()))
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
