use std::collections::HashSet;
use std::path::Path;

use nodeweir_link::Netlink;

use crate::agent::{self, Request};
use crate::attachment::Attachment;
use crate::error::Error;
use crate::protocol::{Config, Environment};
use crate::store::Store;
use crate::wiring;

/// Needs nothing from the container's namespace, which may be gone.
pub fn del(environment: &Environment, config: &Config<()>) -> Result<(), Error> {
    detach(&config.state_dir, &mut Netlink::open()?, &environment.attachment()?.link())
}

pub fn gc(config: &Config) -> Result<(), Error> {
    let mut node = Netlink::open()?;
    let Some(valid) = config.details.valid_attachments.as_ref().or(config.details.attachments.as_ref()) else {
        // `null` does not mean that no pod is left: CRI-O sends it to every network but its default one, even to one
        // that Multus calls for every pod. So only the leases whose links are gone are freed.
        return Ok(Store::open(&config.state_dir, &mut node)?.reclaim(&mut node)?);
    };
    let valid: HashSet<_> = valid.iter().map(Attachment::link).collect();
    let links = Store::open(&config.state_dir, &mut node)?.links_in(&config.name)?;
    let mut first_error = None;
    for link in links.iter().filter(|link| !valid.contains(*link)) {
        // One failure must not stop the rest.
        if let Err(error) = detach(&config.state_dir, &mut node, link) {
            first_error.get_or_insert(error);
        }
    }
    first_error.map_or(Ok(()), Err)
}

/// The link goes first: an address is free only when no pod has it.
pub fn detach(state_dir: &Path, node: &mut Netlink, link: &str) -> Result<(), Error> {
    wiring::remove(node, link)?;
    let had_host_ports = Store::open(state_dir, node)?.release(link)?;
    if had_host_ports {
        // An agent that is down reads the database when it starts.
        let _ = agent::ask::<()>(state_dir, &Request::SyncHostPorts);
    }
    Ok(())
}
