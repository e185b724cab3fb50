//! The agent's Unix socket. The CNI plugin asks it for rules, and the commands ask for reports. Only root may connect.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use nodeweir_cni::agent::{Request, ShownAddress, ShownAddressesQuery, socket_path};
use nodeweir_model::directory::Identity;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tracing::{info, warn};

use crate::commands::client::Inquiry;
use crate::commands::explain::Explainer;
use crate::commands::{doctor, flows, status};
use crate::declaration::{Feature, RunningFeatures, Section};
use crate::flows::{Follower, Journal};
use crate::options::Options;
use crate::runtime::health::Health;
use crate::runtime::{Backoff, Firewall, net, threads};
use crate::sources::Sources;

const NAME: &str = "control-socket";
const PERIOD: Duration = Duration::from_millis(500);
/// How long a new pod waits for the first list of pods.
const LIST_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REQUEST: u64 = 64 * 1024;

#[derive(Deserialize)]
#[serde(untagged)]
enum Message {
    Plugin(Request),
    Inquiry(Inquiry),
    ShownAddressesQuery(ShownAddressesQuery),
}

pub struct Control {
    pub options: Arc<Options>,
    pub features: Arc<[Box<dyn Feature>]>,
    pub running: RunningFeatures,
    pub sources: Sources,
    pub journal: Arc<Journal>,
    pub health: Health,
    pub firewall: Firewall,
}

impl Control {
    pub fn start(self) {
        // Readiness needs the socket only if the CNI plugin uses it. kube-proxy's manifests mount no directory for it.
        if self.sources.local_pods.is_some() {
            self.health.expect(NAME);
        }
        tokio::spawn(Arc::new(self).keep_listening());
    }

    /// Serves the socket whenever no other agent does, and makes it again if it is lost.
    async fn keep_listening(self: Arc<Self>) {
        let path = socket_path(&self.options.flags.folders.state_dir);
        let mut backoff = Backoff::up_to(PERIOD);
        let inode = || path.metadata().ok().map(|file| file.ino());
        loop {
            let listening = match net::is_served(&path) {
                true => Err(anyhow!("another agent serves {}", path.display())),
                false => net::listen_unix(&path),
            };
            let listening = listening.map_err(|error| format!("{error:#}"));
            if self.sources.local_pods.is_some() {
                match &listening {
                    Ok(_) => self.health.record_sync(NAME, None),
                    Err(problem) => self.health.record_failure(NAME, problem.clone()),
                }
            }
            match listening {
                Ok(listener) => {
                    if backoff.reset() {
                        info!("now listening on {}", path.display());
                    }
                    let ours = inode();
                    let is_lost = async {
                        while ours.is_some() && inode() == ours {
                            tokio::time::sleep(PERIOD).await;
                        }
                    };
                    tokio::select! {
                        () = net::serve_unix(listener, |stream| self.clone().serve_client(stream)) => {}
                        () = is_lost => {}
                    }
                }
                Err(problem) if backoff.is_new(&problem) => {
                    warn!("{problem}; until that ends, nothing can ask this agent")
                }
                Err(_) => {}
            }
            backoff.wait().await;
        }
    }

    async fn serve_client(self: Arc<Self>, mut stream: UnixStream) -> io::Result<()> {
        let mut line = String::new();
        BufReader::new((&mut stream).take(MAX_REQUEST)).read_line(&mut line).await?;
        let Self { options, features, running, sources, journal, health, firewall } = &*self;
        let mut follower = None;
        let answer = match serde_json::from_str(&line) {
            _ if stream.peer_cred()?.uid() != 0 => encode::<()>(Err(anyhow!("only root may ask the agent"))),
            Ok(Message::Plugin(request)) => encode(self.serve_plugin(&request).await),
            Ok(Message::ShownAddressesQuery(question)) => encode(self.shown(&question).await),
            Ok(Message::Inquiry(Inquiry::Status)) => encode(self.status().await),
            Ok(Message::Inquiry(Inquiry::Explain(query))) => {
                let resolver = &sources.address_resolver();
                encode(Explainer { options, features, running, resolver, health }.answer(&query).await)
            }
            Ok(Message::Inquiry(Inquiry::Flows { filter, follow })) => encode(
                flows::answer(journal, &sources.address_resolver(), filter, follow).await.map(|(recent, later)| {
                    follower = later;
                    recent
                }),
            ),
            Ok(Message::Inquiry(Inquiry::Doctor)) => {
                let setup = doctor::Setup {
                    options: options.clone(),
                    features: features.clone(),
                    facts: sources.facts.clone(),
                    firewall: firewall.clone(),
                    running: running.clone(),
                };
                encode(doctor::answer(setup, sources.api.clone(), health).await)
            }
            Err(_) => encode::<()>(Err(anyhow!("the agent does not understand the request; are both of one version?"))),
        };
        stream.write_all((answer? + "\n").as_bytes()).await?;
        if let Some(follower) = follower { relay(follower, stream).await } else { Ok(()) }
    }

    async fn serve_plugin(&self, request: &Request) -> Result<()> {
        match (&self.sources.local_pods, request) {
            (Some(local_pods), _) => drop(local_pods.refresh().await?),
            (None, Request::SyncHostPorts) => bail!("the agent runs without --pod-network"),
            // The plugin may still have a configuration from a run with other features.
            (None, Request::Admit { .. }) => {}
            (None, Request::AttachNics(_)) => {}
        }
        for feature in self.running.iter() {
            feature.serve_plugin(request).await?;
        }
        Ok(())
    }

    /// Empty if no feature follows the pods, since nothing then gives an address the rights of a pod.
    async fn shown(&self, question: &ShownAddressesQuery) -> Result<Vec<ShownAddress>> {
        let pods = self.sources.pods.clone();
        let listed = tokio::time::timeout(LIST_TIMEOUT, pods.wait_for_list()).await;
        listed.ok().context("the agent has not heard of the cluster's pods from the API server yet")?;
        let shown = |(address, Identity { name, pod })| ShownAddress {
            address,
            namespace: name.namespace().into(),
            name: name.name().into(),
            uid: pod.uid.to_string(),
        };
        let ranges = question.shown_in.clone();
        threads::blocking(move || Ok(pods.listed_in(&ranges).into_iter().map(shown).collect())).await
    }

    async fn status(self: &Arc<Self>) -> Result<status::Status> {
        let this = self.clone();
        let read_sections = move || {
            let mut sections = vec![("flows", Section::of(&[this.journal.status()])?)];
            for (slot, feature) in this.features.iter().enumerate() {
                // A feature that is off still has its keys, with empty lists.
                let mut own = this.running.get(slot).map_or(Ok(Vec::new()), |it| it.status())?.into_iter();
                sections
                    .extend(feature.declaration().status_keys.iter().map(|&key| (key, own.next().unwrap_or_default())));
            }
            Ok(sections)
        };
        let sections = threads::blocking(read_sections).await?;
        Ok(status::answer(&self.options.node_name, &self.health, self.sources.local_pods.as_ref(), sections).await)
    }
}

/// Sends flows until the client hangs up.
async fn relay(mut follower: Follower, mut stream: UnixStream) -> io::Result<()> {
    loop {
        tokio::select! {
            line = follower.next() => stream.write_all((serde_json::to_string(&line)? + "\n").as_bytes()).await?,
            _ = stream.read_u8() => return Ok(()),
        }
    }
}

fn encode<T: Serialize>(answer: Result<T>) -> serde_json::Result<String> {
    serde_json::to_string(&answer.map_err(|error| format!("{error:#}")))
}
