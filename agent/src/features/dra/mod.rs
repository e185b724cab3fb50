//! A DRA driver for secondary NICs.
//!
//! When the kubelet asks us to prepare a claim, we plan its devices and store the plan. When the runtime then reports
//! the pod's sandbox through NRI, we carry out the plan in that sandbox.

mod api;
mod attach;
mod claim;
mod driver;
mod inventory;
mod kubelet;
mod lifecycle;
mod nri;
mod parameters;
mod plan;
mod publisher;
mod state;
mod status;
mod store;

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use nodeweir_kernel::bpf::{self, Hook};

use self::api::Client;
use self::attach::Attacher;
use self::kubelet::Plugin;
use self::lifecycle::Lifecycle;
use self::store::Store;
use crate::declaration::examination::{Assessment, fault, ok};
use crate::declaration::{Cleanup, Declaration, Examination, Feature, Running, Section, WhenOff};
use crate::options::{Flags, Folders, Options, Switch};
use crate::runtime::Runtime;
use crate::sources::Sources;
use crate::sources::api::objects::ResourceSlice;

#[derive(clap::Args)]
#[command(next_help_heading = "Secondary NICs")]
pub struct Dra {
    /// Offer the node's spare NICs to ResourceClaims
    #[arg(long, switch = false)]
    dra: bool,
    /// Offer only links whose names match one of these, such as 'ens*'
    #[arg(long, value_name = "GLOB,...", value_delimiter = ',')]
    dra_links: Vec<glob::Pattern>,
    /// The kubelet's root, at the same path as on the node
    #[arg(long, value_name = "DIR", default_value = "/var/lib/kubelet")]
    kubelet_dir: PathBuf,
    /// Where the container runtime serves NRI
    #[arg(long, value_name = "FILE", default_value = "/var/run/nri/nri.sock")]
    nri_socket: PathBuf,
}

impl Feature for Dra {
    fn declaration(&self) -> Declaration {
        Declaration {
            name: "dra",
            tables: &[],
            openings: &[],
            drops: None,
            pins: Some(claim::PINS),
            status_keys: &["claims"],
            when_off: WhenOff::Keep,
            is_essential: false,
        }
    }

    fn is_on(&self, _: &Flags) -> bool {
        self.dra
    }

    fn start(&self, options: &Options, runtime: &Runtime, sources: &mut Sources) -> Result<Box<dyn Running>> {
        let (folders, node_name) = (options.flags.folders.clone(), &options.node_name);
        // Go on without eBPF: each claim then fails with the reason, but we still offer and return devices.
        if let Err(error) = bpf::prepare(&folders.bpf_dir) {
            tracing::warn!("{error}");
        }
        let (store, client) = (
            Store::open(&folders.state_dir)?,
            Client { client: sources.api.client.clone(), node_name: node_name.clone() },
        );
        for part in [driver::NAME, publisher::NAME, nri::NAME, kubelet::NAME] {
            runtime.health.add_prerequisite(part, api::own_slices(node_name).name);
        }
        let publisher = publisher::start(client.clone(), runtime, sources)?;
        let attacher = Attacher { folders: folders.clone(), hook: options.flags.bpf_hook() };
        let (driver, snapshot) =
            driver::start(node_name, attacher, store, self.dra_links.clone(), publisher, runtime, sources)?;
        let claims = Lifecycle::new(client, driver, snapshot.clone());
        tokio::spawn(nri::serve(self.nri_socket.clone(), claims.clone(), runtime.health.clone()));
        let plugin = Arc::new(Plugin {
            claims,
            kubelet_dir: self.kubelet_dir.clone(),
            node_name: node_name.clone(),
            health: runtime.health.clone(),
        });
        kubelet::serve(&plugin)?;
        runtime.metrics.on_scrape(move || {
            let claims = snapshot.borrow().claims.clone();
            status::samples(&claims, &folders.bpf_dir)
        });
        Ok(Box::new(Started { plugin }))
    }

    fn examine(&self, options: &Options, examination: &mut Examination) {
        examination.must_list(api::own_slices(&options.node_name));
        examination.must_list(api::leases());
        examination.check_if_served::<ResourceSlice>("nri", || nri_listens(&self.nri_socket));
    }

    fn clean_up(&self, cleanup: &mut Cleanup) {
        let folders = cleanup.folders;
        cleanup.step(|| return_all(folders));
    }
}

fn nri_listens(path: &Path) -> Result<Assessment> {
    match UnixStream::connect(path) {
        Ok(_) => ok("the runtime listens"),
        Err(error) => fault(
            format!("nothing answers at {}: {error}", path.display()),
            r#"in containerd 1.7, set disable = false under [plugins."io.containerd.nri.v1.nri"], and restart it"#,
        ),
    }
}

/// Returns every claimed NIC to the node, and forgets the claims. No agent may be running.
fn return_all(folders: &Folders) -> Result<Vec<String>> {
    let path = Store::path(&folders.state_dir);
    if !path.exists() {
        return Ok(Vec::new());
    }
    let (attacher, store) =
        (Attacher { folders: folders.clone(), hook: Hook::best() }, Store::open(&folders.state_dir)?);
    // Collected first, so that one failure does not stop the rest.
    let outcomes: Vec<_> = store.claims().map(|it| attacher.release(it).map(|()| format!("claim {it}"))).collect();
    let returned = outcomes.into_iter().collect::<Result<_>>()?;
    let _ = std::fs::remove_dir(folders.state_dir.join("netns"));
    Ok(std::fs::remove_file(path).map(|()| returned)?)
}

struct Started {
    plugin: Arc<Plugin>,
}

#[async_trait]
impl Running for Started {
    fn status(&self) -> Result<Vec<Section>> {
        Ok(vec![Section::of(&status::nics(&self.plugin.claims.all()))?])
    }

    async fn stop(&self) {
        self.plugin.remove_sockets();
        self.plugin.claims.wind_down().await;
    }
}
