//! Makes one set of parameters from a class's and a claim's.

use super::fields::{Interface, Parameters};
use super::{limits, validation};

impl Parameters {
    /// Later entries replace what earlier ones set, and a claim's come after its class's.
    pub fn merge<'a>(
        of_class: impl Iterator<Item = &'a serde_json::Value>,
        of_claim: impl Iterator<Item = &'a serde_json::Value>,
    ) -> Result<Self, String> {
        let parse = |value| serde_path_to_error::deserialize::<_, Self>(value).map_err(|error| error.to_string());
        let mut merged = Self::default();
        for value in of_class {
            merged = parse(value).map_err(|problem| format!("the DeviceClass's parameters: {problem}"))?.over(merged);
        }
        for value in of_claim {
            let asked = parse(value).and_then(|asked| limits::permit(&merged, &asked).map(|()| asked));
            merged = asked.map_err(|problem| format!("the claim's parameters: {problem}"))?.over(merged);
        }
        validation::validate(&merged).map(|()| merged)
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
            },
            routes: either(self.routes, older.routes),
            rules: either(self.rules, older.rules),
            neighbors: either(self.neighbors, older.neighbors),
            sysctls: older.sysctls.into_iter().chain(self.sysctls).collect(),
            mode: self.mode.or(older.mode),
            vlan: self.vlan.or(older.vlan),
            ranges: either(self.ranges, older.ranges),
            guard: self.guard.or(older.guard),
            limit_bandwidth: self.limit_bandwidth.or(older.limit_bandwidth),
            limits: self.limits.or(older.limits),
            ..self
        }
    }
}
