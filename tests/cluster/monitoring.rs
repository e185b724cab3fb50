//! The chart's alerts and dashboard. `make lint` runs the alerts' own tests.

use std::process::Command;

use nodeweir_lab::*;

fn read(path: &str) -> String {
    std::fs::read_to_string(project().join(path)).unwrap()
}

#[test]
fn each_alert_has_a_test_that_fires_it_and_a_line_in_the_manual() {
    let [alerts, tests] = ["deploy/helm/nodeweir/monitoring/alerts.yaml", "tests/alerts.yaml"]
        .map(|path| serde_saphyr::from_str::<Value>(&read(path)).unwrap());
    let checks = tests["tests"].as_array().unwrap().iter().flat_map(|test| test["alert_rule_test"].as_array().unwrap());
    let fired: Vec<_> =
        checks.filter(|check| check["exp_alerts"].is_array()).map(|check| &check["alertname"]).collect();
    let names: Vec<_> = alerts["groups"][0]["rules"].as_array().unwrap().iter().map(|rule| &rule["alert"]).collect();
    assert_eq!(fired, names);
    let manual = read("docs/monitoring.md");
    let described = manual.lines().filter_map(|line| line.strip_prefix("| `Nodeweir")?.split('`').next());
    assert_eq!(json!(Vec::from_iter(described.map(|name| format!("Nodeweir{name}")))), json!(names));
}

#[test]
fn prometheus_takes_every_query_of_the_dashboard() {
    let dashboard: Value = serde_json::from_str(&read("deploy/helm/nodeweir/monitoring/dashboard.json")).unwrap();
    let targets = dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let rules: Vec<_> = targets
        .enumerate()
        .map(|(number, it)| json!({"record": format!("panel{number}"), "expr": it["expr"]}))
        .collect();
    let file = tempfile::NamedTempFile::new().unwrap();
    serde_json::to_writer(&file, &json!({"groups": [{"name": "dashboard", "rules": rules}]})).unwrap();
    let report = run(Command::new("promtool").args(["check", "rules"]).arg(file.path()));
    assert!(report.contains(&format!("{} rules found", rules.len())), "{report}");
}
