//! Makes one set of parameters from a class's and a claim's.

use serde_json::Value;

use super::fields::{Ethtool, Interface, Parameters};
use super::{limits, validation};

/// Each holds the field's name, and what is wrong with its value.
#[derive(Debug, thiserror::Error)]
pub enum ParameterError {
    #[error("the DeviceClass's parameters: {0}")]
    OfClass(String),
    #[error("the claim's parameters: {0}")]
    OfClaim(String),
    #[error("{0}")]
    Merged(String),
}

fn parse(value: &Value) -> Result<Parameters, String> {
    serde_path_to_error::deserialize(value).map_err(|error| error.to_string())
}

impl Parameters {
    /// Later entries replace what earlier ones set, and a claim's come after its class's.
    pub fn merge(of_class: &[Value], of_claim: &[Value]) -> Result<Self, ParameterError> {
        let mut merged = Self::default();
        for value in of_class {
            merged = parse(value).map_err(ParameterError::OfClass)?.over(merged);
        }
        for value in of_claim {
            let asked = parse(value).map_err(ParameterError::OfClaim)?;
            limits::permit(&merged, &asked).map_err(ParameterError::OfClaim)?;
            merged = asked.over(merged);
        }
        validation::validate(&merged).map_err(ParameterError::Merged)?;
        Ok(merged)
    }

    fn over(self, older: Self) -> Self {
        fn either<T>(new: Vec<T>, old: Vec<T>) -> Vec<T> {
            if new.is_empty() { old } else { new }
        }
        let new = self.interface;
        let old = older.interface;
        Self {
            interface: Interface {
                name: new.name.or(old.name),
                mtu: new.mtu.or(old.mtu),
                hardware_addr: new.hardware_addr.or(old.hardware_addr),
                addresses: either(new.addresses, old.addresses),
                dhcp: new.dhcp.or(old.dhcp),
                gso_max_size: new.gso_max_size.or(old.gso_max_size),
                gro_max_size: new.gro_max_size.or(old.gro_max_size),
                gso_ipv4_max_size: new.gso_ipv4_max_size.or(old.gso_ipv4_max_size),
                gro_ipv4_max_size: new.gro_ipv4_max_size.or(old.gro_ipv4_max_size),
            },
            routes: either(self.routes, older.routes),
            rules: either(self.rules, older.rules),
            neighbors: either(self.neighbors, older.neighbors),
            sysctls: older.sysctls.into_iter().chain(self.sysctls).collect(),
            ethtool: Ethtool { features: older.ethtool.features.into_iter().chain(self.ethtool.features).collect() },
            mode: self.mode.or(older.mode),
            vlan: self.vlan.or(older.vlan),
            ranges: either(self.ranges, older.ranges),
            guard: self.guard.or(older.guard),
            limit_bandwidth: self.limit_bandwidth.or(older.limit_bandwidth),
            probe: self.probe.or(older.probe),
            rdma: self.rdma.or(older.rdma),
            virtual_function: self.virtual_function.or(older.virtual_function),
            limits: self.limits.or(older.limits),
            ..self
        }
    }
}
