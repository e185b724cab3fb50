use anyhow::Result;
use nodeweir_link::{Namespace, Netlink};

/// A network namespace, and a socket in it.
pub struct EnteredNamespace {
    pub namespace: Namespace,
    pub netlink: Netlink,
}

impl EnteredNamespace {
    pub fn of(namespace: Namespace) -> Result<Self> {
        Ok(Self { netlink: namespace.run(Netlink::open)?, namespace })
    }
}
