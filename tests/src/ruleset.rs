use std::collections::{BTreeSet, HashMap};

use serde_json::{Value, json};

use crate::Host;

impl Host {
    /// All that nftables holds, in a form that does not depend on how it came about.
    ///
    /// Left out are handles, counters' values, what rules have recorded, and which index has which endpoint.
    pub fn ruleset(&self) -> BTreeSet<String> {
        let mut listing: Value = serde_json::from_str(&self.sh("nft --json list ruleset")).unwrap();
        let mut lines = BTreeSet::new();
        let mut positions = HashMap::new();
        for entry in listing["nftables"].as_array_mut().unwrap() {
            let (kind, object) = entry.as_object_mut().unwrap().iter_mut().next().unwrap();
            let fields = object.as_object_mut().unwrap();
            fields.remove("handle");
            // A load sizes a set for what it holds then.
            fields.remove("size");
            let has_records = fields.get("flags").is_some_and(|flags| flags.to_string().contains("timeout"));
            let elements = fields.remove("elem").filter(|_| !has_records).unwrap_or(json!([]));
            if kind == "rule" {
                let expressions = fields["expr"].as_array_mut().unwrap().iter_mut();
                expressions.filter_map(|it| it.get_mut("counter")).for_each(|counter| *counter = Value::Null);
                let position = positions.entry(json!([fields["family"], fields["table"], fields["chain"]]).to_string());
                fields.insert("position".into(), json!(position.and_modify(|it| *it += 1).or_insert(0)));
            }
            lines.insert(format!("{kind} {object}"));
            let set = format!("{} {} {}", object["family"], object["table"], object["name"]);
            for element in elements.as_array().unwrap() {
                match element[0]["concat"].as_array().filter(|_| set.contains("endpoints") || set.contains("slots")) {
                    Some(key) => {
                        lines.insert(format!("{set} {key:?}"));
                        lines.insert(format!("{set} {:?} {}", &key[..key.len() - 1], element[1]))
                    }
                    None => lines.insert(format!("{set} {element}")),
                };
            }
        }
        lines
    }
}
