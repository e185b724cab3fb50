//! The parts of our kinds' schemas that do not follow from their types.

use schemars::{Schema, SchemaGenerator, json_schema};
use serde_json::json;

/// Only the form, since Kubernetes 1.29 has no CEL functions for addresses. The controller checks the rest.
pub const ADDRESS_RANGE: &str = "^ *[0-9a-fA-F.:]+(/[0-9]{1,3}| *- *[0-9a-fA-F.:]+)? *$";

pub const ADDRESS: &str = "^[0-9a-fA-F.:]{2,45}$";

pub fn communities(_: &mut SchemaGenerator) -> Schema {
    let item = json!({
        "type": "string",
        "maxLength": 38,
        "pattern": "^([0-9]{1,5}:[0-9]{1,5}|(large:)?([0-9]{1,10}:){2}[0-9]{1,10}|no-export|no-advertise)$",
        "x-kubernetes-validations": [{
            "rule": "self.split(':').all(part, !part.matches('^[0-9]+$') \
                || int(part) <= (size(self.split(':')) == 2 ? 65535 : 4294967295))",
            "message": "a community's two parts are at most 65535, and a large one's three at most 4294967295",
        }],
    });
    json_schema!({"type": "array", "maxItems": 64, "items": item})
}

pub fn address_of_each_family(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "type": "array",
        "minItems": 1,
        "maxItems": 2,
        "items": {"type": "string", "maxLength": 45, "anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
        "x-kubernetes-validations": [{
            "rule": "size(self) < 2 || self[0].contains(':') != self[1].contains(':')",
            "message": "give at most one address of each family",
        }],
    })
}

pub fn cidrs(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "array", "maxItems": 64, "items": {"type": "string", "maxLength": 49, "format": "cidr"}})
}

pub fn label_selector(_: &mut SchemaGenerator) -> Schema {
    let expression = json!({
        "type": "object",
        "required": ["key", "operator"],
        "properties": {
            "key": {"type": "string"},
            "operator": {"type": "string", "enum": ["In", "NotIn", "Exists", "DoesNotExist"]},
            "values": {"type": "array", "items": {"type": "string"}},
        },
        "x-kubernetes-validations": [{
            "rule": "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)",
            "message": "In and NotIn need values, and the other operators take none",
        }],
    });
    json_schema!({
        "type": "object",
        "properties": {
            "matchLabels": {"type": "object", "additionalProperties": {"type": "string"}},
            "matchExpressions": {"type": "array", "maxItems": 64, "items": expression},
        },
    })
}
