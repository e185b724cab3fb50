//! Gives a device its addresses, and none that another machine has.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use ipnet::IpNet;
use nodeweir_link::Mac;
use nodeweir_model::dra::dhcp::Lease;
use nodeweir_model::dra::{Parameters, Prepared, Range};
use tracing::warn;

use super::api::{Client, Leased};
use super::dhcp;
use super::driver::Handle;
use crate::runtime::threads;

/// Of a range, in one call of the kubelet. The next call goes on where this one has stopped.
const MOST_TAKEN_ADDRESSES: usize = 16;
const MOST_DECLINES: usize = 3;
/// Gives the server time to note a decline.
const DECLINE_PAUSE: Duration = Duration::from_secs(1);

/// One of a stored claim's devices. Hold the claim's lock while using it.
#[derive(Clone)]
pub struct Addressing {
    pub driver: Handle,
    pub claim_uid: String,
    /// Among the claim's attachments.
    pub index: usize,
}

impl Addressing {
    /// Adds the addresses to the device's attachment in `claim`.
    pub async fn assign(&self, api: &Client, claim: &mut Prepared, parameters: &Parameters) -> Result<()> {
        let attachment = &claim.attachments[self.index];
        let pinned: Vec<IpAddr> = parameters.interface.addresses.iter().map(IpNet::addr).collect();
        for &ip in &pinned {
            api.lease(ip, claim, attachment).await?;
        }
        if let Some((ip, mac)) = self.find_holders(pinned).await?.pop_first() {
            bail!("interface.addresses: the machine {mac} has {ip} already");
        }
        for range in parameters.open_ranges() {
            let address = self.lease_from(range, api, claim).await?;
            claim.attachments[self.index].addresses.push(IpNet::new_assert(address, range.cidr.prefix_len()));
        }
        if parameters.uses_dhcp() {
            let attachment = &mut claim.attachments[self.index];
            let lease =
                self.acquire().await.with_context(|| format!("interface.dhcp: on {}", attachment.device.link))?;
            // Stored at once, so that it is released even if a later step fails.
            self.set_lease(Some(lease.clone())).await?;
            attachment.set_lease(Some(lease));
        }
        Ok(())
    }

    async fn lease_from(&self, range: &Range, api: &Client, claim: &Prepared) -> Result<IpAddr> {
        for _ in 0..MOST_TAKEN_ADDRESSES {
            let leased = api.lease_any(range, claim, &claim.attachments[self.index]).await?;
            let (Leased::Now(ip) | Leased::Earlier(ip)) = leased;
            let Some(mac) = self.find_holders(vec![ip]).await?.remove(&ip) else { return Ok(ip) };
            // Others know a named claim by its address.
            if leased == Leased::Earlier(ip) && !claim.is_generated {
                bail!("ranges: the machine {mac} has {ip}, which is this claim's");
            }
            warn!(%claim, "the machine {mac} has {ip}, which is in the range {}; trying the next", range.cidr);
            api.set_aside(ip, claim).await?;
        }
        bail!("ranges: other machines have the last {MOST_TAKEN_ADDRESSES} addresses tried in {}", range.cidr)
    }

    /// Declines each address that another machine has.
    pub async fn acquire(&self) -> Result<Lease> {
        let mut declined = Vec::new();
        while declined.len() < MOST_DECLINES {
            let lease = self.exchange(dhcp::Client::acquire).await?;
            let ip = IpAddr::from(lease.address.addr());
            let Some(mac) = self.find_holders(vec![ip]).await?.remove(&ip) else { return Ok(lease) };
            warn!(server = %lease.server, "declining {ip} from the DHCP server, since the machine {mac} has it");
            self.exchange(move |client| client.decline(&lease)).await?;
            declined.push(ip.to_string());
            tokio::time::sleep(DECLINE_PAUSE).await;
        }
        bail!("the DHCP server gives only addresses that other machines have: {}", declined.join(", "))
    }

    /// Each of the addresses that another machine has, with that machine.
    pub async fn find_holders(&self, addresses: Vec<IpAddr>) -> Result<BTreeMap<IpAddr, Mac>> {
        if addresses.is_empty() {
            return Ok(BTreeMap::new());
        }
        let Self { claim_uid, index, .. } = self.clone();
        match self.driver.worker.ask(move |driver| driver.prober(&claim_uid, index)).await? {
            Some(prober) => threads::blocking(move || prober.find_holders(addresses)).await,
            None => Ok(BTreeMap::new()),
        }
    }

    /// Runs an exchange with the DHCP server, on a thread of its own.
    pub async fn exchange<T: Send + 'static>(
        &self,
        exchange: impl FnOnce(dhcp::Client) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let Self { claim_uid, index, .. } = self.clone();
        let client = self.driver.worker.ask(move |driver| driver.dhcp_client(&claim_uid, index)).await?;
        threads::blocking(move || exchange(client)).await
    }

    pub async fn set_lease(&self, lease: Option<Lease>) -> Result<()> {
        let Self { claim_uid, index, .. } = self.clone();
        self.driver.worker.ask(move |driver| driver.set_lease(&claim_uid, index, lease)).await
    }
}
