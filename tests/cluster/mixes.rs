//! Every mix of the chart's features. The kind tier runs some switches between them.

use std::collections::BTreeSet;

use nodeweir_lab::*;

use crate::drop_in::chart;

/// Each feature's value, and the flag that shows that it is on.
const FEATURES: [(&str, &str, &str); 6] = [
    ("services", "enabled", "--services"),
    ("podNetwork", "enabled", "--pod-network"),
    ("podNetwork", "fastPath", "--fast-path"),
    ("networkPolicy", "enabled", "--network-policy"),
    ("dns", "enabled", "--node-local-dns"),
    ("dra", "enabled", "--dra"),
];

/// The node's paths that a feature needs while it is on, and whether the agent's mounts there must outlive it.
const NEEDS: [(&str, &str, bool); 11] = [
    ("--pod-network", "/etc/cni/net.d", false),
    ("--pod-network", "/opt/cni/bin", false),
    ("--pod-network", "/run/nodeweir", true),
    ("--fast-path", "/run/nodeweir", true),
    ("--network-policy", "/run/nodeweir", true),
    ("--node-local-dns", "/run/nodeweir", true),
    ("--dra", "/run/nodeweir", true),
    ("--dra", "/var/lib/nodeweir", true),
    ("--dra", "/var/lib/kubelet/plugins_registry", false),
    ("--dra", "/var/run/nri", false),
    ("--dra", "/var/run/cdi", false),
];

/// Any mix can follow any other, and removes what that one has left: its markers, its pins, and its chains in iptables.
const NEEDED_FOR_REMOVAL: [&str; 3] = ["/var/lib/nodeweir", "/run/nodeweir", "/run/xtables.lock"];

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().unwrap().iter()
}

#[test]
fn each_mix_can_run_what_is_on_and_remove_what_is_off() {
    for mix in 0..1 << FEATURES.len() {
        let is_set = |place: usize| mix >> place & 1 == 1;
        let value = |(place, (group, key, _)): (usize, &(&str, &str, &str))| json!({*group: {*key: is_set(place)}});
        let values = FEATURES.iter().enumerate().map(value).fold(json!({}), merge);
        let objects = chart(&values).unwrap();
        let pod = &objects.iter().find(|it| it["kind"] == "DaemonSet").unwrap()["spec"]["template"]["spec"];
        let agent = &pod["containers"][0];

        let mut on = BTreeSet::from_iter((0..FEATURES.len()).filter(|&place| is_set(place)).map(|it| FEATURES[it].2));
        if !on.contains("--pod-network") {
            on.remove("--fast-path");
        }
        let arguments = Vec::from_iter(items(&agent["args"]).map(|it| it.as_str().unwrap()));
        let is_passed = |flag: &&str| match *flag {
            "--services" => !arguments.contains(&"--services=false"),
            flag => arguments.iter().any(|it| it.split('=').next() == Some(flag)),
        };
        assert_eq!(BTreeSet::from_iter(FEATURES.map(|it| it.2).into_iter().filter(is_passed)), on, "{values}");

        let mount = |path: &str| {
            let found = items(&agent["volumeMounts"]).find(|it| it["mountPath"] == path);
            let found = found.unwrap_or_else(|| panic!("no {path} with {values}"));
            let volume = items(&pod["volumes"]).find(|it| it["name"] == found["name"]).unwrap();
            assert!(volume["hostPath"]["path"] == path && found["readOnly"].is_null(), "{path} with {values}");
            found
        };
        NEEDED_FOR_REMOVAL.into_iter().for_each(|path| _ = mount(path));
        for (_, path, must_outlive) in NEEDS.into_iter().filter(|(flag, ..)| on.contains(flag)) {
            assert!(mount(path)["mountPropagation"] == "Bidirectional" || !must_outlive, "{path} with {values}");
        }
        let may_patch_nodes =
            |kind: &str| objects.iter().any(|it| it["kind"] == kind && it.to_string().contains("nodes/status"));
        assert_eq!(may_patch_nodes("ClusterRole"), may_patch_nodes("ValidatingWebhookConfiguration"), "{values}");
        assert!(objects.iter().all(|it| !it.to_string().contains("configmaps")), "{values}");
        let is_privileged = agent["securityContext"]["privileged"] == true;
        assert_eq!(is_privileged, NEEDS.iter().any(|(flag, ..)| on.contains(flag)), "{values}");
        // The API server refuses this without privileges.
        let shares_mounts = items(&agent["volumeMounts"]).any(|it| it["mountPropagation"] == "Bidirectional");
        assert!(is_privileged || !shares_mounts, "{values}");
    }
}
