//! One interface of one container, and the names that follow from it.

use std::net::IpAddr;

use nodeweir_link::{Link, Mac};
use nodeweir_model::POD_LINK_PREFIX;
use serde::Deserialize;
use sha2::{Digest, Sha256};

const ALIAS: &str = "nodeweir";

#[derive(Clone, Debug, Deserialize)]
pub struct Attachment {
    #[serde(rename = "containerID")]
    pub container_id: String,
    pub ifname: String,
}

impl Attachment {
    /// The name of the veth's node end. DEL derives it without the database, so it must be the same in every version.
    pub fn link(&self) -> String {
        format!("{POD_LINK_PREFIX}{:.12x}", self.digest())
    }

    /// We set the MAC explicitly, because udev would replace a random one a moment later.
    pub fn mac(&self) -> Mac {
        let digest = self.digest();
        Mac([0x02, digest[6], digest[7], digest[8], digest[9], digest[10]])
    }

    fn digest(&self) -> sha2::digest::Output<Sha256> {
        Sha256::digest(format!("{}/{}", self.container_id, self.ifname))
    }
}

/// The device that queues what the pod behind `link` sends.
pub fn ifb_name(link: &str) -> String {
    link.replacen(POD_LINK_PREFIX, "nwb", 1)
}

/// The link alias that records the leased addresses, from which a lost database is rebuilt.
pub fn alias(addresses: &[IpAddr]) -> String {
    let mut words = vec![ALIAS.to_owned()];
    words.extend(addresses.iter().map(IpAddr::to_string));
    words.join(" ")
}

pub fn aliased_addresses(link: &Link) -> Vec<IpAddr> {
    if !link.name.starts_with(POD_LINK_PREFIX) {
        return Vec::new();
    }
    let words = link.alias.strip_prefix(ALIAS).unwrap_or_default();
    words.split(' ').filter_map(|word| word.parse().ok()).collect()
}

#[test]
fn every_version_derives_this_name() {
    assert_eq!(Attachment { container_id: "id".into(), ifname: "eth0".into() }.link(), "nwp3b6943bc34dc");
}
