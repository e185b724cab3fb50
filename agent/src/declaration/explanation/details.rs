//! The fields that features add to the JSON of `explain`.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Details(Map<String, Value>);

impl Details {
    /// `fields` is a struct of the feature's own.
    pub fn add(&mut self, fields: &impl Serialize) {
        let Ok(Value::Object(fields)) = serde_json::to_value(fields) else { unreachable!("details are a struct") };
        self.0.extend(fields);
    }

    pub fn add_missing_values(&mut self, keys: &[&str]) {
        for &key in keys {
            self.0.entry(key).or_insert(Value::Null);
        }
    }

    pub fn add_missing_lists(&mut self, keys: &[&str]) {
        for &key in keys {
            self.0.entry(key).or_insert(Value::Array(Vec::new()));
        }
    }
}

/// The keys that scripts find in the JSON even if the feature is off, or has had nothing to say.
pub struct ExplainKeys {
    /// They are null then.
    pub frontend_values: &'static [&'static str],
    /// They are empty then.
    pub endpoint_lists: &'static [&'static str],
}

impl ExplainKeys {
    pub const NONE: Self = Self { frontend_values: &[], endpoint_lists: &[] };
}
