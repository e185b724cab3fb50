//! Elects one controller through a Lease. That only saves work: the address leases stay right with two leaders.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ObjectMeta, PostParams};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use crate::runtime::Backoff;
use crate::sources::api::{Api, call, code};

const NAME: &str = "nodeweir-controller";
/// Another controller takes over once it has seen the Lease unchanged for this long.
const DURATION: Duration = Duration::from_secs(15);
/// A leader that has not renewed the Lease for this long stops writing.
const DEADLINE: Duration = Duration::from_secs(10);
const PERIOD: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Leadership {
    leases: kube::Api<Lease>,
    identity: String,
    /// Until when this controller may write.
    leads_until: watch::Sender<Option<Instant>>,
}

/// The Lease as it was last seen, and since when it has been so. The other controller's clock does not count.
struct Sighting {
    lease: Lease,
    since: Instant,
}

impl Leadership {
    pub fn new(api: &Api, namespace: &str, host: &str) -> Self {
        Self {
            leases: kube::Api::namespaced(api.client.clone(), namespace),
            identity: format!("{host}_{:08x}", fastrand::u32(..)),
            leads_until: watch::Sender::new(None),
        }
    }

    pub fn leads(&self) -> bool {
        self.leads_until.borrow().is_some_and(|end| Instant::now() < end)
    }

    pub async fn wait_for_lead(&self) {
        let _ = self.leads_until.subscribe().wait_for(|end| end.is_some_and(|end| Instant::now() < end)).await;
    }

    pub async fn keep_campaigning(&self) -> Infallible {
        let mut sighting = None;
        let mut problems = Backoff::of_api_server();
        loop {
            let began = Instant::now();
            let did_lead = self.leads();
            match self.campaign(&mut sighting).await {
                Ok(has_won) => {
                    problems.reset();
                    self.leads_until.send_replace(has_won.then_some(began + DEADLINE));
                }
                Err(error) if problems.is_new(&format!("{error:#}")) => warn!("{error:#}; will retry"),
                Err(_) => {}
            }
            if self.leads() != did_lead {
                info!(
                    identity = self.identity,
                    "this controller {}",
                    if did_lead { "no longer leads" } else { "leads" }
                );
            }
            sleep(PERIOD).await;
        }
    }

    async fn campaign(&self, sighting: &mut Option<Sighting>) -> Result<bool> {
        let found = call(self.leases.get_opt(NAME)).await.with_context(|| format!("cannot read Lease {NAME}"))?;
        let Some(lease) = found else {
            let metadata = ObjectMeta { name: Some(NAME.into()), ..ObjectMeta::default() };
            let lease = self.held_by_us(Lease { metadata, spec: None });
            return has_won(call(self.leases.create(&PostParams::default(), &lease)).await);
        };
        sighting.take_if(|last| last.lease.spec != lease.spec);
        let since = sighting.get_or_insert_with(|| Sighting { lease: lease.clone(), since: Instant::now() }).since;
        if holder(&lease).is_some_and(|holder| holder != self.identity) && since.elapsed() < DURATION {
            return Ok(false);
        }
        has_won(call(self.leases.replace(NAME, &PostParams::default(), &self.held_by_us(lease))).await)
    }

    fn held_by_us(&self, lease: Lease) -> Lease {
        let spec = LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: Some(DURATION.as_secs() as i32),
            renew_time: Some(MicroTime(Timestamp::now())),
            ..LeaseSpec::default()
        };
        Lease { spec: Some(spec), ..lease }
    }

    /// Spares the next leader its wait.
    pub async fn resign(&self) {
        let resign = async {
            let lease = self.leases.get(NAME).await.ok().filter(|lease| holder(lease) == Some(&self.identity))?;
            self.leases.replace(NAME, &PostParams::default(), &Lease { spec: None, ..lease }).await.ok()
        };
        let _ = timeout(PERIOD, resign).await;
    }
}

fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}

/// A conflict means that another controller was quicker.
fn has_won(written: Result<Lease>) -> Result<bool> {
    if code(&written) == Some(409) {
        return Ok(false);
    }
    written.map(|_| true).with_context(|| format!("cannot write Lease {NAME}"))
}
