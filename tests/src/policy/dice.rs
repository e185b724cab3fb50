//! Seeded random policies and labels, drawn from small pools so that they often meet.

use fastrand::Rng;
use serde_json::{Value, json};

use crate::{PORT, PROTOCOLS, merge};

pub const PORTS: [u16; 2] = [PORT, PORT + 1];

pub struct Dice(pub Rng);

impl Dice {
    fn pick<const N: usize>(&mut self, options: [Value; N]) -> Value {
        self.0.choice(options).unwrap()
    }

    fn several(&mut self, most: usize, mut each: impl FnMut(&mut Self) -> Value) -> Value {
        (0..self.0.usize(0..=most)).map(|_| each(self)).collect()
    }

    fn colour(&mut self) -> Value {
        self.pick([json!("red"), json!("blue")])
    }

    pub fn labels(&mut self) -> Value {
        let mut label = || if self.0.u8(..4) == 0 { Value::Null } else { self.colour() };
        json!({"k": label(), "key": label()})
    }

    fn selector(&mut self) -> Value {
        let key = self.pick([json!("k"), json!("key")]);
        let value = self.colour();
        let expression =
            |operator, values| json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]});
        self.pick([
            json!({}),
            json!({"matchLabels": {key.as_str().unwrap(): value}}),
            expression("In", json!([value, "green"])),
            expression("NotIn", json!([value])),
            expression("Exists", json!([])),
            expression("DoesNotExist", json!([])),
        ])
    }

    fn peer(&mut self) -> Value {
        let pods = self.selector();
        let namespaces = self.selector();
        let host = self.0.u8(2..6);
        self.pick([
            json!({"podSelector": pods}),
            json!({"namespaceSelector": namespaces}),
            json!({"podSelector": pods, "namespaceSelector": namespaces}),
            json!({"ipBlock": {"cidr": "0.0.0.0/0", "except": [format!("10.244.1.{host}/32"), "10.244.2.0/24"]}}),
            json!({"ipBlock": {"cidr": format!("10.244.1.{}/31", host & 6)}}),
            json!({"ipBlock": {"cidr": "fd00:244::/48", "except": [format!("fd00:244:0:1::{}/127", host & 6)]}}),
        ])
    }

    fn port(&mut self) -> Value {
        let protocol = self.pick(PROTOCOLS.map(|it| json!(it.name())));
        let number = self.pick(PORTS.map(Value::from));
        let port = self.pick([
            json!({}),
            json!({"port": number}),
            json!({"port": 8000, "endPort": number}),
            json!({"port": 443}),
            json!({"port": "named"}),
        ]);
        merge(port, json!({"protocol": protocol}))
    }

    fn pods(&mut self) -> Value {
        let pods = self.selector();
        let namespaces = self.selector();
        self.pick([
            json!({"namespaces": namespaces}),
            json!({"pods": {"podSelector": pods}}),
            json!({"pods": {"podSelector": pods, "namespaceSelector": namespaces}}),
        ])
    }

    fn destination(&mut self) -> Value {
        let pods = [self.pods(), self.pods()];
        let nodes = self.selector();
        let host = self.0.u8(2..6);
        let [pods, other_pods] = pods;
        let wide = self.pick([json!("0.0.0.0/0"), json!("::/0"), json!("192.168.10.10/24"), json!("10.244.2.0/24")]);
        self.pick([
            pods,
            other_pods,
            json!({"nodes": nodes}),
            json!({"networks": [wide]}),
            json!({"networks": [format!("10.244.1.{host}/32"), format!("fd00:244:0:1::{host}/127")]}),
        ])
    }

    fn protocol(&mut self) -> Value {
        let protocol = self.0.choice(["tcp", "udp", "sctp"]).unwrap();
        let number = self.pick(PORTS.map(Value::from));
        self.pick([
            json!({protocol: {}}),
            json!({protocol: {"destinationPort": {"number": number}}}),
            json!({protocol: {"destinationPort": {"range": {"start": 8000, "end": number}}}}),
            json!({protocol: {"destinationPort": {"number": 443}}}),
            json!({"destinationNamedPort": "named"}),
        ])
    }

    /// Some are long, narrow and without a `Pass`, and so get a chain of their own.
    pub fn cluster_policy(&mut self, name: &str) -> Value {
        let is_long = self.0.bool();
        let mut rules = |key: &str, peer: fn(&mut Self) -> Value| {
            self.several(if is_long { 16 } else { 3 }, |dice| {
                let action = ["Accept", "Deny", "Pass"][dice.0.usize(..if is_long { 2 } else { 3 })];
                let peers: Value = (0..dice.0.usize(1..3)).map(|_| peer(dice)).collect();
                let protocols: Value = (0..dice.0.usize(1..3)).map(|_| dice.protocol()).collect();
                let has_protocols = dice.0.u8(..if is_long { 8 } else { 2 }) > 0;
                merge(
                    json!({"action": action, key: peers}),
                    if has_protocols { json!({"protocols": protocols}) } else { json!({}) },
                )
            })
        };
        let ingress = rules("from", Self::pods);
        let egress = rules("to", Self::destination);
        let spec = json!({"subject": self.pods(), "ingress": ingress, "egress": egress});
        let policy = super::cluster_policy(name, self.0.choice(["Admin", "Baseline"]).unwrap(), self.0.u32(..3), spec);
        self.perhaps_audited(policy)
    }

    pub fn perhaps_audited(&mut self, policy: Value) -> Value {
        if self.0.u8(..4) == 0 { super::audited(policy) } else { policy }
    }

    /// A NetworkPolicy's spec.
    pub fn policy(&mut self) -> Value {
        let mut rules = |peers: &str| {
            self.several(2, |dice| json!({peers: dice.several(3, Self::peer), "ports": dice.several(3, Self::port)}))
        };
        let ingress = rules("from");
        let egress = rules("to");
        let types = self.pick([json!([]), json!(["Ingress"]), json!(["Egress"]), json!(["Ingress", "Egress"])]);
        json!({"podSelector": self.selector(), "ingress": ingress, "egress": egress, "policyTypes": types})
    }
}
