//! What goes to standard output.

use serde::Serialize;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Failure {
    pub cni_version: &'static str,
    pub code: u32,
    pub msg: String,
}

pub fn json_line(output: &impl Serialize) -> String {
    serde_json::to_string(output).unwrap_or_default() + "\n"
}
