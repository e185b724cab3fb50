//! MultiNetworkPolicy, as the manual's example has it.

use nodeweir_lab::*;

use super::rig::Rig;

pub fn from_the_first_container(rig: &Rig) {
    rig.apply(&nics::policy_definition());
    rig.sh(&format!("kubectl wait crd {} --for condition=Established", nics::POLICY_DEFINITION));
    rig.apply_example("docs/nic-policy.md", str::to_owned);
    rig.class("storage", json!({"mode": "macvlan", "ranges": ["10.1.0.0/24"], "limitBandwidth": false}));
    let start = |name: &str, more: Value| {
        rig.claim_share(name, "storage");
        rig.user_with(name, name, more);
        rig.addresses(name);
        let address = format!("kubectl exec {name} -- ip -o -4 address show net1 | grep -oP 'inet \\K[0-9.]+'");
        rig.sh(&address)
    };
    let fetch = |address: &str| format!("timeout 2 wget -qO- {address}:8080 || echo nothing");
    let gets = |pod: &str, address: &str, expected: &str| {
        rig.prints(&format!("kubectl exec {pod} -- sh -c '{}' 2>/dev/null", fetch(address)), expected);
    };
    let backup = start("backup", json!({}));
    let stranger = start("stranger", json!({}));
    gets("backup", &stranger, &format!("stranger {backup}"));

    let early = json!({"name": "early", "image": "busybox:offline", "command": ["sh", "-c", fetch(&stranger)]});
    let database = start("database", json!({"initContainers": [early]}));
    let log = rig.sh("kubectl logs database -c early");
    assert!(log.contains("nothing") && !log.contains("stranger"), "{log}");
    gets("backup", &database, &format!("database {backup}"));
    gets("stranger", &database, "nothing");
    rig.prints("deploy/kubectl-nodeweir flows --node kind-worker | grep -q 'stranger.*database' && echo yes", "yes");

    rig.sh("kubectl delete multi-networkpolicies --all");
    gets("stranger", &database, &format!("database {stranger}"));
    gets("database", &stranger, &format!("stranger {database}"));
    rig.sh("kubectl delete pod backup stranger database; kubectl delete resourceclaim backup stranger database");
}
