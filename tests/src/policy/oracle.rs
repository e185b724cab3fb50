//! A plain reading of the NetworkPolicy API, on the objects as they are written. It shares nothing with the agent.

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::Value;

use crate::Protocol;

pub struct World<'a> {
    pub namespaces: &'a [Value],
    pub pods: &'a [Value],
    pub policies: &'a [Value],
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn selects(selector: &Value, object: &Value) -> bool {
    let labels = &object["metadata"]["labels"];
    let expression_holds = |expression: &Value| {
        let label = &labels[expression["key"].as_str().unwrap()];
        match expression["operator"].as_str().unwrap() {
            "In" => list(&expression["values"]).contains(label),
            "NotIn" => !list(&expression["values"]).contains(label),
            "Exists" => !label.is_null(),
            _ => label.is_null(),
        }
    };
    selector["matchLabels"].as_object().into_iter().flatten().all(|(key, value)| labels[key] == *value)
        && list(&selector["matchExpressions"]).iter().all(expression_holds)
}

fn namespace_of(object: &Value) -> &Value {
    &object["metadata"]["namespace"]
}

impl World<'_> {
    pub fn allows(&self, client: IpAddr, server: IpAddr, protocol: Protocol, port: u16) -> bool {
        let port_matches = |entry: &Value| {
            let named = self.pod(server).into_iter().flat_map(|pod| list(&pod["spec"]["containers"][0]["ports"]));
            let is_it = |it: &Value| {
                it["name"] == entry["port"] && it["protocol"] == protocol.name() && it["containerPort"] == port
            };
            entry["protocol"].as_str().unwrap_or("TCP") == protocol.name()
                && match &entry["port"] {
                    Value::Null => true,
                    Value::String(_) => named.into_iter().any(is_it),
                    first => {
                        (first.as_u64()..=entry["endPort"].as_u64().or(first.as_u64())).contains(&Some(port.into()))
                    }
                }
        };
        [("Egress", "to", client, server), ("Ingress", "from", server, client)].into_iter().all(
            |(kind, peers, subject, peer)| {
                let Some(pod) = self.pod(subject) else { return true };
                let isolates = |policy: &&Value| {
                    let (spec, types) = (&policy["spec"], list(&policy["spec"]["policyTypes"]));
                    let has_kind = if types.is_empty() {
                        kind == "Ingress" || !list(&spec["egress"]).is_empty()
                    } else {
                        types.contains(&kind.into())
                    };
                    has_kind && namespace_of(policy) == namespace_of(pod) && selects(&spec["podSelector"], pod)
                };
                let rule_allows = |rule: &Value| {
                    (list(&rule[peers]).is_empty()
                        || list(&rule[peers]).iter().any(|it| self.is_peer(it, namespace_of(pod), peer)))
                        && (list(&rule["ports"]).is_empty() || list(&rule["ports"]).iter().any(port_matches))
                };
                let policies: Vec<_> = self.policies.iter().filter(isolates).collect();
                policies.is_empty()
                    || policies.iter().any(|policy| list(&policy["spec"][kind.to_lowercase()]).iter().any(rule_allows))
            },
        )
    }

    fn pod(&self, ip: IpAddr) -> Option<&Value> {
        self.pods.iter().find(|pod| list(&pod["status"]["podIPs"]).iter().any(|entry| entry["ip"] == ip.to_string()))
    }

    fn is_peer(&self, peer: &Value, home: &Value, ip: IpAddr) -> bool {
        if let Some(block) = peer.get("ipBlock") {
            let holds = |range: &Value| range.as_str().unwrap().parse::<IpNet>().unwrap().contains(&ip);
            return holds(&block["cidr"]) && !list(&block["except"]).iter().any(holds);
        }
        self.pod(ip).is_some_and(|pod| {
            let namespace = self.namespaces.iter().find(|it| it["metadata"]["name"] == *namespace_of(pod)).unwrap();
            peer.get("namespaceSelector").map_or(namespace_of(pod) == home, |selector| selects(selector, namespace))
                && selects(&peer["podSelector"], pod)
        })
    }
}
