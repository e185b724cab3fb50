//! A NIC goes straight to its next pod.

use nodeweir_lab::*;

use super::rig::Rig;

pub fn to_another_claim(rig: &Rig) {
    rig.class("handed", json!({"ranges": ["172.31.0.0/24"]}));
    in_turn(rig, "named", |pod| {
        rig.claim(pod, "handed", json!({}));
        rig.user(pod, pod);
    });
    rig.sh("kubectl delete resourceclaims --all");

    // These pods also pass on their address.
    rig.class("handed", json!({"interface": {"addresses": ["172.30.0.9/16"]}}));
    let claim = json!({"devices": {"requests": [{"name": "nic", "exactly": {"deviceClassName": "handed"}}]}});
    rig.apply(&json!({
        "apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate", "metadata": {"name": "handed"},
        "spec": {"spec": claim},
    }));
    let from_template = json!({"resourceClaims": [{"name": "nic", "resourceClaimTemplateName": "handed"}]});
    in_turn(rig, "generated", |pod| rig.user_with(pod, "", from_template.clone()));
}

/// The kubelet needs a minute to repeat a preparation, so the first must not fail.
fn in_turn(rig: &Rig, prefix: &str, create: impl Fn(&str)) {
    // Without grace the claim is free at once, while its pod still runs.
    for (number, flags) in ["--wait=false", "--force --grace-period 0", ""].into_iter().enumerate() {
        let pod = format!("{prefix}-{number}");
        create(&pod);
        rig.addresses(&pod);
        rig.prints(&format!("kubectl exec {pod} -- ip -o -4 address show net1 | wc -l"), "1");
        let events = rig.sh(&format!("kubectl get events --field-selector involvedObject.name={pod}"));
        assert!(!events.contains("FailedPrepareDynamicResources"), "{events}");
        rig.sh(&format!("kubectl delete pod {pod} {flags}"));
    }
}
