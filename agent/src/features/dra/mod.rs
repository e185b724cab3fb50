//! A DRA driver for secondary NICs.
//!
//! When the kubelet asks us to prepare a claim, we plan its devices, lease their addresses, rehearse the plan and store
//! it. When our CNI plugin or NRI then reports the pod's sandbox, we carry out the plan in that sandbox.

mod addressing;
mod admission;
mod api;
mod attach;
mod carrier_watch;
mod chained_plugin;
mod checks;
mod dhcp;
mod driver;
mod explain;
mod gates;
mod inventory;
mod kubelet;
mod lease_keeper;
mod lifecycle;
mod metadata;
mod nic_facts;
mod nri;
mod policy;
mod publisher;
mod renewer;
mod snapshot;
mod status;
mod store;
mod teardown;
mod wire;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use nodeweir_cni::agent::Request;
use nodeweir_kernel::bpf;
use tokio::sync::watch;

use self::admission::Admission;
use self::api::Client;
use self::attach::in_pod;
use self::checks::ChainedPlugin;
use self::driver::Parts;
use self::explain::Explainer;
use self::inventory::Selection;
use self::kubelet::Plugin;
use self::lifecycle::Lifecycle;
use self::policy::{NicReport, Policing};
use self::snapshot::Snapshot;
use self::store::Store;
use crate::declaration::explanation::Step;
use crate::declaration::{Cleanup, Declaration, Examination, Feature, FlowsInPods, Running, Section, WhenOff};
use crate::options::{Flags, Folders, Options, Switch};
use crate::runtime::Runtime;
use crate::sources::api::objects::ResourceSlice;
use crate::sources::api::{Need, queries};
use crate::sources::facts::{ClusterDenials, Fact};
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
    /// Enforce MultiNetworkPolicy on claimed NICs
    #[arg(long, switch = false)]
    dra_policy: bool,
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
        for part in [driver::NAME, publisher::NAME, lease_keeper::NAME, policy::NAME, nri::NAME, kubelet::NAME] {
            runtime.health.add_prerequisite(part, api::own_slices(node_name).name);
        }
        let publisher = publisher::start(client.clone(), runtime, sources)?;
        // Every node would get all of the cluster's claims and leases, and most nodes have no NIC to offer.
        let (need, claims_need) = watch::channel(Need::NotYet);
        let keeper = lease_keeper::start(client.clone(), claims_need.clone(), runtime, sources)?;
        let policing = self.dra_policy.then(|| policy::start(options, claims_need.clone(), runtime, sources));
        let policing = policing.transpose()?;
        if policing.is_none() {
            let outcomes = store.claims().map(|claim| in_pod::remove_policies(&folders.state_dir, claim));
            outcomes.filter_map(Result::err).for_each(|error| tracing::warn!("{error:#}"));
        }
        let enforcer = policing.clone();
        let subscriber = Box::new(move |snapshot: &Snapshot| {
            if !snapshot.devices.is_empty() || !snapshot.claims.is_empty() {
                need.send_replace(Need::Begun);
            }
            let claims = snapshot.claims.clone();
            if let Some(enforcer) = &enforcer {
                enforcer.set_claims(claims.iter().map(|it| it.claim.clone()).collect());
            }
            let snapshot = snapshot.clone();
            publisher.tell(|publisher| publisher.set(snapshot));
            keeper.tell(|keeper| keeper.set_claims(claims));
        });
        let selection = Selection { patterns: self.dra_links.clone(), includes_uplink: self.dra_uplink };
        let parts = Parts { store, selection, policing: policing.clone(), subscriber };
        let driver = driver::start(options, parts, claims_need, runtime, sources)?;
        let events = sources.api.events.clone();
        let admission = Admission { api: client.clone(), driver: driver.clone(), events, policing: policing.clone() };
        let claims = Lifecycle::new(client, driver.clone());
        runtime.scope.task(renewer::run(claims.clone()));
        runtime.scope.task(carrier_watch::run(claims.clone(), sources.api.events.clone()));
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
        let Folders { state_dir, bpf_dir, .. } = folders;
        runtime.metrics.on_scrape(move || status::samples(&driver.claims(), &reports(&policing), &bpf_dir));
        Ok(Box::new(Started { plugin, admission, state_dir, cluster_denials: sources.facts.cluster_denials.clone() }))
    }

    fn examine(&self, options: &Options, facts: &Facts, examination: &mut Examination) {
        examination.must_list(api::own_slices(&options.node_name));
        examination.must_list(api::reservations());
        examination.must_list(api::leases());
        examination.must_list(api::claiming_pods(&options.node_name));
        examination.must_list(queries::service_ranges());
        if self.dra_policy {
            policy::examine(options, examination);
        } else {
            policy::examine_while_off(examination);
        }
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
    state_dir: PathBuf,
    cluster_denials: Fact<ClusterDenials>,
}

/// This blocks.
fn reports(policing: &Option<Policing>) -> Vec<NicReport> {
    policing.as_ref().map(Policing::reports).unwrap_or_default()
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
        Ok(vec![Section::of(&status::nics(&self.admission.driver.claims(), &reports(&self.admission.policing)))?])
    }

    fn take_flows(&self) -> FlowsInPods {
        self.admission.policing.as_ref().map(Policing::take_flows).unwrap_or_default()
    }

    fn examine(&self, examination: &mut Examination) {
        let Admission { driver, policing, .. } = &self.admission;
        let denials = self.cluster_denials.get().unwrap_or_default();
        examination.check("nic-policies", || checks::coverage(&driver.claims(), &reports(policing), &denials));
    }

    fn steps(&self) -> Vec<Step> {
        let Admission { driver, policing, .. } = &self.admission;
        vec![
            Explainer { claims: driver.claims(), state_dir: self.state_dir.clone(), policing: policing.clone() }.step(),
        ]
    }

    async fn stop(&self) {
        self.plugin.remove_sockets();
        self.plugin.claims.wind_down().await;
    }
}
