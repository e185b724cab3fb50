//! Switches between mixes of the chart's features.

use nodeweir_lab::*;

const PLAIN: &str = "--set dns.enabled=false,dra.enabled=false";

/// Starts and ends with the defaults, and with the pod `web` on the worker.
pub fn what_is_on_runs_and_what_is_off_is_gone(kind: &Kind) {
    let switches = [
        (PLAIN.to_owned(), "fast-path"),
        ("-f deploy/helm/nodeweir/profiles/service-proxy.yaml".into(), ""),
        (PLAIN.to_owned(), "fast-path"),
        (format!("{PLAIN},podNetwork.fastPath=false"), ""),
        (String::new(), "dns fast-path"),
    ];
    for (values, features) in switches {
        kind.sh(&format!(
            "helm upgrade nodeweir deploy/helm/nodeweir --namespace kube-system --reset-values {values} \
               --set updateStrategy.rollingUpdate.maxUnavailable=100%
             kubectl -n kube-system rollout status daemonset/nodeweir --timeout 2m"
        ));
        let on_worker = |script: &str| format!("docker exec kind-worker sh -c '{script}'");
        let named = "grep -oE \"dns|fast-path\" | sort -u | xargs";
        kind.prints(&on_worker(&format!("ls /run/nodeweir/bpf | {named}")), features);
        kind.prints(&on_worker(&format!("nft list tables | {named}")), features);
        let attached =
            on_worker("ls /run/nodeweir/bpf/fast-path/forward 2>/dev/null | grep -q . && echo fast-path || true");
        kind.prints(&attached, if features.is_empty() { "" } else { "fast-path" });
        let findings = kind.sh("kubectl -n kube-system exec daemonset/nodeweir -- nodeweir doctor");
        assert_eq!(findings.contains("on, with programs on"), !features.is_empty(), "{values}: {findings}");
        assert!(findings.lines().all(|line| line.starts_with("ok ")), "{values}: {findings}");
    }
}
