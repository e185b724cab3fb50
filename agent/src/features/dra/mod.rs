//! A DRA driver for secondary NICs.
//!
//! When the kubelet asks us to prepare a claim, we plan its devices, lease their addresses, rehearse the plan and store
//! it. When our CNI plugin or NRI then reports the pod's sandbox, we carry out the plan in that sandbox.

mod admission;
mod api;
mod attach;
mod chained_plugin;
mod checks;
mod dhcp;
mod driver;
mod gates;
mod inventory;
mod kubelet;
mod lease_keeper;
mod lifecycle;
mod nic_facts;
mod nri;
mod publisher;
mod renewer;
mod snapshot;
mod status;
mod store;
mod teardown;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use nodeweir_cni::agent::Request;
use nodeweir_kernel::bpf;
use tokio::sync::watch;

use self::admission::Admission;
use self::api::Client;
use self::checks::ChainedPlugin;
use self::inventory::Selection;
use self::kubelet::Plugin;
use self::lifecycle::Lifecycle;
use self::snapshot::Snapshot;
use self::store::Store;
use crate::declaration::explanation::{Journey, Stage, Step, Target};
use crate::declaration::{Cleanup, Declaration, Examination, Feature, Running, Section, WhenOff};
use crate::options::{Flags, Options, Switch};
use crate::runtime::Runtime;
use crate::sources::api::objects::ResourceSlice;
use crate::sources::api::{Need, queries};
use crate::sources::{Facts, Sources};

#[derive(clap::Args)]
#[command(next_help_heading = "Secondary NICs")]
pub struct Dra {
    /// Offer the node's spare NICs to ResourceClaims
    #[arg(long, switch = false)]
    dra: bool,
    /// Offer only links whose names match one of these, such as 'ens*'
    #[arg(long, value_name = "GLOB,...", value_delimiter = ',')]
    dra_links: Vec<glob::Pattern>,
    /// Also offer macvlan, ipvlan and VLAN children of the node's uplink
    #[arg(long, switch = false)]
    dra_uplink: bool,
    /// Install the plugin nodeweir-nics, with which another CNI's sandboxes wait for their NICs
    #[arg(long, switch = false)]
    dra_cni_plugin: bool,
    /// The kubelet's root, at the same path as on the node
    #[arg(long, value_name = "DIR", default_value = "/var/lib/kubelet")]
    kubelet_dir: PathBuf,
    /// Where the container runtime serves NRI
    #[arg(long, value_name = "FILE", default_value = "/var/run/nri/nri.sock")]
    nri_socket: PathBuf,
}

impl Dra {
    fn chained_plugin(&self) -> ChainedPlugin {
        if self.dra_cni_plugin { ChainedPlugin::Installed } else { ChainedPlugin::NotInstalled }
    }
}

impl Feature for Dra {
    fn declaration(&self) -> Declaration {
        Declaration {
            pins: Some(attach::PINS),
            status_keys: &["claims"],
            when_off: WhenOff::Keep,
            is_essential: false,
            ..Declaration::named("dra")
        }
    }

    fn is_on(&self, _: &Flags) -> bool {
        self.dra
    }

    fn start(&self, options: &Options, runtime: &Runtime, sources: &Sources) -> Result<Box<dyn Running>> {
        let folders = options.flags.folders.clone();
        let node_name = &options.node_name;
        // Go on without eBPF: each claim then fails with the reason, but we still offer and return devices.
        if let Err(error) = bpf::prepare(&folders.bpf_dir) {
            tracing::warn!("{error}");
        }
        if self.dra_cni_plugin {
            chained_plugin::install(&folders)?;
        }
        let store = Store::open(&folders.state_dir)?;
        let client = Client { client: sources.api.client.clone(), node_name: node_name.clone() };
        for part in [driver::NAME, publisher::NAME, lease_keeper::NAME, nri::NAME, kubelet::NAME] {
            runtime.health.add_prerequisite(part, api::own_slices(node_name).name);
        }
        let publisher = publisher::start(client.clone(), runtime, sources)?;
        // Every node would get all of the cluster's claims and leases, and most nodes have no NIC to offer.
        let (need, claims_need) = watch::channel(Need::NotYet);
        let keeper = lease_keeper::start(client.clone(), claims_need.clone(), runtime, sources)?;
        let subscriber = Box::new(move |snapshot: &Snapshot| {
            if !snapshot.devices.is_empty() || !snapshot.claims.is_empty() {
                need.send_replace(Need::Begun);
            }
            let claims = snapshot.claims.clone();
            let snapshot = snapshot.clone();
            publisher.tell(|publisher| publisher.set(snapshot));
            keeper.tell(|keeper| keeper.set_claims(claims));
        });
        let selection = Selection { patterns: self.dra_links.clone(), includes_uplink: self.dra_uplink };
        let driver = driver::start(options, store, selection, subscriber, claims_need, runtime, sources)?;
        let admission = Admission { api: client.clone(), driver: driver.clone(), events: sources.api.events.clone() };
        let claims = Lifecycle::new(client, driver.clone());
        runtime.scope.task(renewer::run(claims.clone()));
        runtime.scope.task(nri::serve(
            self.nri_socket.clone(),
            claims.clone(),
            admission.clone(),
            runtime.health.clone(),
        ));
        let plugin = Arc::new(Plugin {
            claims,
            kubelet_dir: self.kubelet_dir.clone(),
            uses_cdi: folders.cdi_dir.is_some(),
            node_name: node_name.clone(),
            health: runtime.health.clone(),
        });
        kubelet::serve(&plugin, &runtime.scope)?;
        runtime.metrics.on_scrape(move || status::samples(&driver.claims(), &folders.bpf_dir));
        Ok(Box::new(Started { plugin, admission }))
    }

    fn examine(&self, options: &Options, facts: &Facts, examination: &mut Examination) {
        examination.must_list(api::own_slices(&options.node_name));
        examination.must_list(api::reservations());
        examination.must_list(api::leases());
        examination.must_list(queries::service_ranges());
        examination.check_if_served::<ResourceSlice>("nri", || checks::nri_listens(&self.nri_socket));
        examination.check_if_served::<ResourceSlice>("nic-gate", || {
            checks::gate(&options.flags, facts, self.chained_plugin())
        });
    }

    fn clean_up(&self, cleanup: &mut Cleanup) {
        teardown::run(cleanup);
    }
}

struct Started {
    plugin: Arc<Plugin>,
    admission: Admission,
}

#[async_trait]
impl Running for Started {
    async fn serve_plugin(&self, request: &Request) -> Result<()> {
        if let Request::AttachNics(sandbox) = request {
            self.admission.admit(sandbox).await?;
        }
        Ok(())
    }

    fn status(&self) -> Result<Vec<Section>> {
        Ok(vec![Section::of(&status::nics(&self.admission.driver.claims()))?])
    }

    fn steps(&self) -> Vec<Step> {
        let claims = self.admission.driver.claims();
        vec![Step::new(Stage::Link, move |Journey { question, frontends, .. }| {
            let mut ends = question.from.clone();
            if let Target::Address(address) = question.target {
                ends.push(address.ip());
            }
            for frontend in frontends {
                frontend.notes.extend(status::notes(&claims, &ends));
            }
            Ok(())
        })]
    }

    async fn stop(&self) {
        self.plugin.remove_sockets();
        self.plugin.claims.wind_down().await;
    }
}
