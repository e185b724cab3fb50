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

#[test]
fn the_dashboard_shows_a_series_first_burst_of_drops() {
    let dashboard: Value = serde_json::from_str(&read("deploy/helm/nodeweir/monitoring/dashboard.json")).unwrap();
    let is_by_namespace = |panel: &&Value| panel["title"] == "Dropped and refused packets, by namespace";
    let panel = dashboard["panels"].as_array().unwrap().iter().find(is_by_namespace).unwrap();
    let query = panel["targets"][0]["expr"].as_str().unwrap().replace("$instance", ".*");
    let series = |name: &str, instance: &str, more: &str, values: &str| {
        let series = format!(r#"{name}{{job="nodeweir", instance="{instance}"{more}}}"#);
        json!({"series": series, "values": values})
    };
    let drops = "nodeweir_dropped_packets_total";
    // Prometheus has only just found b, whose drops are old.
    let input = [
        series("up", "a", "", "1x20"),
        series(drops, "a", r#", namespace="shop""#, "_x10 600x10"),
        series("up", "b", "", "_x10 1x10"),
        series(drops, "b", r#", namespace="old""#, "_x10 9000x10"),
    ];
    let rates = |time: &str, shop: u8| {
        let rate = |namespace, value| json!({"labels": format!(r#"{{namespace="{namespace}"}}"#), "value": value});
        json!({"expr": query, "eval_time": time, "exp_samples": [rate("shop", shop), rate("old", 0)]})
    };
    let test = json!({"interval": "1m", "input_series": input, "promql_expr_test": [rates("12m", 2), rates("18m", 0)]});
    let file = tempfile::NamedTempFile::new().unwrap();
    serde_json::to_writer(&file, &json!({"tests": [test]})).unwrap();
    run(Command::new("promtool").args(["test", "rules"]).arg(file.path()));
}
