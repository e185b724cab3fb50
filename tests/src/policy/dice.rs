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
        let (key, value) = (self.pick([json!("k"), json!("key")]), self.colour());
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
        let (pods, namespaces, host) = (self.selector(), self.selector(), self.0.u8(2..6));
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
        let (protocol, number) = (self.pick(PROTOCOLS.map(|it| json!(it.name()))), self.pick(PORTS.map(Value::from)));
        let port = self.pick([
            json!({}),
            json!({"port": number}),
            json!({"port": 8000, "endPort": number}),
            json!({"port": 443}),
            json!({"port": "named"}),
        ]);
        merge(port, json!({"protocol": protocol}))
    }

    /// A policy's spec.
    pub fn policy(&mut self) -> Value {
        let mut rules = |peers: &str| {
            self.several(2, |dice| json!({peers: dice.several(3, Self::peer), "ports": dice.several(3, Self::port)}))
        };
        let (ingress, egress) = (rules("from"), rules("to"));
        let types = self.pick([json!([]), json!(["Ingress"]), json!(["Egress"]), json!(["Ingress", "Egress"])]);
        json!({"podSelector": self.selector(), "ingress": ingress, "egress": egress, "policyTypes": types})
    }
}
