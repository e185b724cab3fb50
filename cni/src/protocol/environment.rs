//! The `CNI_*` variables.

use std::path::Path;

use nodeweir_link::{Namespace, Netlink};

use super::Version;
use crate::attachment::Attachment;
use crate::error::Error;
use crate::store::Pod;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    Add,
    Del,
    Check,
    Gc,
    Status,
    Version,
}

impl Command {
    pub fn since(self) -> Version {
        match self {
            Self::Add | Self::Del | Self::Version => Version::V0_3_0,
            Self::Check => Version::V0_4_0,
            Self::Gc | Self::Status => Version::V1_1_0,
        }
    }
}

/// The container's network namespace.
pub struct ContainerNetwork {
    pub path: String,
    pub namespace: Namespace,
    /// A socket inside the namespace.
    pub netlink: Netlink,
}

pub struct Environment<'a>(pub &'a dyn Fn(&str) -> Option<String>);

impl Environment<'_> {
    pub fn command(&self) -> Result<Command, Error> {
        match &*self.required("CNI_COMMAND")? {
            "ADD" => Ok(Command::Add),
            "DEL" => Ok(Command::Del),
            "CHECK" => Ok(Command::Check),
            "GC" => Ok(Command::Gc),
            "STATUS" => Ok(Command::Status),
            "VERSION" => Ok(Command::Version),
            other => Err(invalid("CNI_COMMAND", format!("{other:?} is not ADD, DEL, CHECK, GC, STATUS or VERSION"))),
        }
    }

    pub fn attachment(&self) -> Result<Attachment, Error> {
        let container_id = self.required("CNI_CONTAINERID")?;
        let ifname = self.required("CNI_IFNAME")?;
        let plain = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
        if !container_id.starts_with(|c: char| c.is_ascii_alphanumeric()) || !container_id.chars().all(plain) {
            return Err(invalid(
                "CNI_CONTAINERID",
                format!("{container_id:?} may hold only letters, digits and, after the first, _ . -"),
            ));
        }
        // The kernel would take a name with % as a pattern.
        if ifname.len() > 15
            || [".", ".."].contains(&&*ifname)
            || ifname.contains(|c: char| "/:%".contains(c) || c.is_whitespace())
        {
            return Err(invalid(
                "CNI_IFNAME",
                format!("{ifname:?} is not a link name: at most 15 bytes, without / : % or spaces"),
            ));
        }
        Ok(Attachment { container_id, ifname })
    }

    pub fn container_network(&self) -> Result<ContainerNetwork, Error> {
        let path = self.required("CNI_NETNS")?;
        let unusable = |error| invalid("CNI_NETNS", format!("is not a usable network namespace: {error}"));
        let namespace = Namespace::open(Path::new(&path)).map_err(unusable)?;
        if namespace.is_current()? {
            return Err(invalid("CNI_NETNS", format!("{path} is the node's own network namespace")));
        }
        let netlink = namespace.run(Netlink::open).map_err(unusable)?;
        Ok(ContainerNetwork { path, namespace, netlink })
    }

    pub fn pod(&self) -> Pod {
        let arguments = self.0("CNI_ARGS").unwrap_or_default();
        let find = |wanted| {
            let mut pairs = arguments.split(';').filter_map(|pair| pair.split_once('='));
            let (_, value) = pairs.find(|&(key, _)| key == wanted)?;
            Some(value.to_owned())
        };
        Pod { namespace: find("K8S_POD_NAMESPACE"), name: find("K8S_POD_NAME"), uid: find("K8S_POD_UID") }
    }

    fn required(&self, name: &'static str) -> Result<String, Error> {
        self.0(name).filter(|value| !value.is_empty()).ok_or_else(|| invalid(name, "is not set".into()))
    }
}

fn invalid(name: &'static str, problem: String) -> Error {
    Error::Environment { name, problem }
}
