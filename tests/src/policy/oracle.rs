//! A plain reading of both policy APIs, on the objects as they are written. It shares nothing with the agent.

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::Value;

use crate::Protocol;

pub struct World<'a> {
    pub namespaces: &'a [Value],
    pub pods: &'a [Value],
    pub nodes: &'a [Value],
    /// Of both kinds.
    pub policies: &'a [Value],
    /// Judge as if the audited policies were enforced.
    pub enforces_audits: bool,
}

/// One end's view of a connection.
#[derive(Clone, Copy)]
struct Case<'a> {
    /// `ingress` or `egress`, and `from` or `to`.
    keys: (&'static str, &'static str),
    pod: &'a Value,
    peer: IpAddr,
    server: IpAddr,
    protocol: Protocol,
    port: u16,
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

fn holds(range: &Value, ip: IpAddr) -> bool {
    range.as_str().unwrap().parse::<IpNet>().unwrap().contains(&ip)
}

impl World<'_> {
    pub fn allows(&self, client: IpAddr, server: IpAddr, protocol: Protocol, port: u16) -> bool {
        [(("egress", "to"), client, server), (("ingress", "from"), server, client)].into_iter().all(
            |(keys, own, peer)| {
                let Some(pod) = self.pod(own) else { return true };
                let case = Case { keys, pod, peer, server, protocol, port };
                let verdict = self.tier("Admin", case).or_else(|| self.network_policies(case));
                verdict.or_else(|| self.tier("Baseline", case)).unwrap_or(true)
            },
        )
    }

    fn in_force(&self, kind: &str) -> impl Iterator<Item = &Value> {
        let counts = |it: &&Value| self.enforces_audits || it["metadata"]["annotations"]["nodeweir.io/mode"] != "audit";
        self.policies.iter().filter(move |it| it["kind"] == kind).filter(counts)
    }

    fn tier(&self, tier: &str, case: Case) -> Option<bool> {
        let judges = |it: &&Value| it["spec"]["tier"] == tier && self.has_pod(&it["spec"]["subject"], case.pod);
        let mut policies: Vec<_> = self.in_force("ClusterNetworkPolicy").filter(judges).collect();
        policies.sort_by_key(|it| (it["spec"]["priority"].as_u64(), it["metadata"]["name"].as_str()));
        let is_peer = |peer: &Value| match (peer.get("networks"), peer.get("nodes")) {
            (Some(ranges), _) => list(ranges).iter().any(|range| holds(range, case.peer)),
            (_, Some(nodes)) => self.node(case.peer).is_some_and(|node| selects(nodes, node)),
            _ => self.pod(case.peer).is_some_and(|pod| self.has_pod(peer, pod)),
        };
        let is_port =
            |entry: &Value| match entry.get(case.protocol.name().to_lowercase()).map(|it| &it["destinationPort"]) {
                None => self.is_named(&entry["destinationNamedPort"], case),
                Some(Value::Null) => true,
                Some(it) => {
                    let range = it["range"]["start"].as_u64()..=it["range"]["end"].as_u64();
                    it["number"] == case.port || range.contains(&Some(case.port.into()))
                }
            };
        let matches = |rule: &&Value| {
            list(&rule[case.keys.1]).iter().any(is_peer)
                && rule.get("protocols").is_none_or(|entries| list(entries).iter().any(is_port))
        };
        let action = &policies.iter().flat_map(|it| list(&it["spec"][case.keys.0])).find(matches)?["action"];
        (action != "Pass").then(|| action == "Accept")
    }

    /// `None` if none isolates the pod.
    fn network_policies(
        &self,
        case @ Case { keys: (direction, peers), pod, peer, protocol, port, .. }: Case,
    ) -> Option<bool> {
        let is_port = |entry: &Value| {
            entry["protocol"].as_str().unwrap_or("TCP") == protocol.name()
                && match &entry["port"] {
                    Value::Null => true,
                    name @ Value::String(_) => self.is_named(name, case),
                    first => {
                        (first.as_u64()..=entry["endPort"].as_u64().or(first.as_u64())).contains(&Some(port.into()))
                    }
                }
        };
        let isolates = |policy: &&Value| {
            let spec = &policy["spec"];
            let types = list(&spec["policyTypes"]);
            let has_direction = if types.is_empty() {
                direction == "ingress" || !list(&spec["egress"]).is_empty()
            } else {
                types.iter().any(|it| it.as_str().unwrap().to_lowercase() == direction)
            };
            has_direction && namespace_of(policy) == namespace_of(pod) && selects(&spec["podSelector"], pod)
        };
        let allows = |rule: &Value| {
            (list(&rule[peers]).is_empty()
                || list(&rule[peers]).iter().any(|it| self.is_peer(it, namespace_of(pod), peer)))
                && (list(&rule["ports"]).is_empty() || list(&rule["ports"]).iter().any(is_port))
        };
        let is_own_node = self.node(peer).is_some_and(|node| node["metadata"]["name"] == pod["spec"]["nodeName"]);
        let is_exempt = is_own_node || self.pod(peer) == Some(pod);
        let policies: Vec<_> = self.in_force("NetworkPolicy").filter(isolates).collect();
        (!policies.is_empty())
            .then(|| is_exempt || policies.iter().flat_map(|it| list(&it["spec"][direction])).any(allows))
    }

    fn is_named(&self, name: &Value, Case { server, protocol, port, .. }: Case) -> bool {
        let mut ports = self.pod(server).into_iter().flat_map(|pod| list(&pod["spec"]["containers"][0]["ports"]));
        ports.any(|it| it["name"] == *name && it["protocol"] == protocol.name() && it["containerPort"] == port)
    }

    /// `pods` is a cluster policy's subject or peer.
    fn has_pod(&self, pods: &Value, pod: &Value) -> bool {
        selects(pods.get("namespaces").unwrap_or(&pods["pods"]["namespaceSelector"]), self.namespace(pod))
            && selects(&pods["pods"]["podSelector"], pod)
    }

    fn namespace(&self, pod: &Value) -> &Value {
        self.namespaces.iter().find(|it| it["metadata"]["name"] == *namespace_of(pod)).unwrap()
    }

    fn node(&self, ip: IpAddr) -> Option<&Value> {
        self.nodes
            .iter()
            .find(|node| list(&node["status"]["addresses"]).iter().any(|it| it["address"] == ip.to_string()))
    }

    fn pod(&self, ip: IpAddr) -> Option<&Value> {
        self.pods.iter().find(|pod| list(&pod["status"]["podIPs"]).iter().any(|entry| entry["ip"] == ip.to_string()))
    }

    fn is_peer(&self, peer: &Value, home: &Value, ip: IpAddr) -> bool {
        if let Some(block) = peer.get("ipBlock") {
            return holds(&block["cidr"], ip) && !list(&block["except"]).iter().any(|range| holds(range, ip));
        }
        self.pod(ip).is_some_and(|pod| {
            peer.get("namespaceSelector").map_or(namespace_of(pod) == home, |it| selects(it, self.namespace(pod)))
                && selects(&peer["podSelector"], pod)
        })
    }
}
