//! No container without its NIC while the agent is down, where the pod network is not ours.

use nodeweir_lab::*;

use super::rig::Rig;

const LIST: &str = "/etc/cni/net.d/00-other.conflist";

fn set_plugins(rig: &Rig, more: &[Value]) {
    let ptp = json!({"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.99.0.0/24"}});
    let list = json!({"cniVersion": "1.0.0", "name": "other", "plugins": ([&[ptp], more].concat())});
    rig.sh(&format!("echo '{list}' | docker exec -i kind-worker tee {LIST}"));
}

/// A stopped agent keeps its registration, so the kubelet goes on as it does just after a crash.
fn with_agent_stopped(rig: &Rig, meanwhile: impl FnOnce()) {
    let agent = rig.sh("docker exec kind-worker pidof nodeweir");
    rig.sh(&format!("docker exec kind-worker kill -STOP {agent}"));
    meanwhile();
    rig.sh(&format!("docker exec kind-worker kill -CONT {agent} || true"));
}

/// Each start of the container adds a line, which says whether it has found its NIC. `claims` are those that the
/// container lists.
fn pod_that_logs_its_starts(rig: &Rig, name: &str, claims: Value) {
    let container = json!({
        "name": "main", "image": "busybox:offline", "volumeMounts": [{"name": "starts", "mountPath": "/starts"}],
        "command": ["sh", "-c", "ip -o address | grep -c 172.30.0.9 >>/starts/$HOSTNAME; exec sleep 600"],
        "resources": {"claims": claims},
    });
    let volume = json!({"name": "starts", "hostPath": {"path": "/run/starts", "type": "DirectoryOrCreate"}});
    rig.claim(name, "guarded", json!({"interface": {"addresses": ["172.30.0.9/16"]}}));
    rig.user_with(name, name, json!({"containers": [container], "volumes": [volume]}));
}

pub fn under_another_cni(rig: &Rig) {
    let starts =
        |pod, expected| rig.prints(&format!("echo $(docker exec kind-worker cat /run/starts/{pod})"), expected);
    rig.class("guarded", json!({"guard": true}));
    // Its programs are missing at first, which holds the pod between its claim's preparation and its sandbox.
    set_plugins(rig, &[]);
    pod_that_logs_its_starts(rig, "listing", json!([{"name": "nic"}]));
    rig.prints("kubectl get resourceclaim listing -o 'jsonpath={..conditions[0].reason}'", "Prepared");
    with_agent_stopped(rig, || {
        rig.sh("tar -C /usr/lib/cni -c ptp host-local | docker exec -i kind-worker tar -C /opt/cni/bin -x");
        rig.pod("claimless", "kind-worker", json!({}), json!({}));
        rig.addresses("claimless");
        rig.has_event("listing", "unresolvable CDI devices");
    });
    starts("listing", "1");

    // The claim's CDI spec outlives this sandbox, and must not serve the next.
    with_agent_stopped(rig, || {
        rig.kill_sandbox("listing");
        rig.has_event("listing", "/dev/nodeweir/");
    });
    starts("listing", "1 1");
    rig.sh("kubectl delete pod listing claimless; kubectl delete resourceclaim listing");

    // The runtime accepts our plugin in the list. The cluster tier shows that it holds a sandbox back.
    rig.sh("docker exec kind-worker cp /opt/cni/bin/nodeweir-cni /opt/cni/bin/nodeweir-nics");
    set_plugins(rig, &[json!({"type": "nodeweir-nics"})]);
    pod_that_logs_its_starts(rig, "silent", Value::Null);
    starts("silent", "1");
    rig.sh(&format!(
        "kubectl delete pod silent; kubectl delete resourceclaim silent; docker exec kind-worker rm {LIST}"
    ));
}
