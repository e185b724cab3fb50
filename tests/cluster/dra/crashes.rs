//! The agent is killed before each change that it makes for a claim.

use std::time::Duration;

use nodeweir_lab::nics::{self, NicNode};
use nodeweir_lab::*;

use super::ip;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Prepare,
    Attach,
    Release,
}

/// Asks again, as the kubelet does, while the agent is late with the NICs. A dead agent refuses nothing.
#[track_caller]
fn create_container(node: &NicNode, pod: &Host) {
    let outcome = within(Duration::from_secs(40), || match node.runtime.create_container(pod) {
        Err(refusal) if refusal.contains("takes too long") => Err(refusal),
        outcome => Ok(outcome),
    });
    outcome.unwrap();
}

/// Kills the agent at each step of the phase in turn, and checks each time that all comes back as it was.
fn survives(phase: Phase, least_steps: usize) {
    let cluster = Cluster::start();
    let switch = nics::switch();
    let mut node = NicNode::new(&cluster, "a", &switch);
    node.ip("link set eth1 up alias spare mtu 1450\naddress add 172.20.0.2/16 dev eth1");
    node.ip("link add eth2 type veth peer name veth2");
    node.ip("route add 172.21.0.0/16 via 172.20.0.1");
    let before = node.links();
    let _server = switch.serve(PORT);
    let whole = json!({
        "interface": {"name": "data", "mtu": 1400, "hardwareAddr": "02:00:00:00:19:02", "addresses": ["172.19.0.2/24"]},
    });
    let claim =
        cluster.claim_of(&node, "pod", &[("eth1", json!({}), whole), ("eth2", json!({"mode": "macvlan"}), json!({}))]);
    let cdi = format!("--cdi-dir={}", node.folder("cdi").display());
    let flags = ["--services=false", &cdi];
    node.start(&flags);

    for step in 0..200 {
        let pod = Host::bare("pod");
        let end_sandbox = |node: &NicNode| {
            node.runtime.stop(&pod);
            pod.delete();
        };
        if phase != Phase::Prepare {
            node.prepare(&claim).unwrap();
        }
        if phase == Phase::Release {
            node.runtime.run(&pod);
        }
        let was_cut_short = node.agent().kill_at_step("dra", step, || match phase {
            Phase::Prepare => drop(node.prepare(&claim)),
            Phase::Attach => {
                node.runtime.run(&pod);
                // An agent that is late answers all the same, and goes on with its steps.
                create_container(&node, &pod);
            }
            Phase::Release => {
                end_sandbox(&node);
                let _ = node.unprepare(&claim);
            }
        });
        // The runtime may start containers as soon as the spec is there.
        let has_spec = node.folder(&format!("cdi/nodeweir-claim-{}.json", claim.uid)).exists();
        assert!(!has_spec || !pod.path().exists() || pod.ip("address").contains("172.19.0.2/24"), "step {step}");

        // By turns the pod goes on, or ends before the next agent starts.
        let goes_on = phase != Phase::Release && step % 2 == 0;
        if !goes_on && phase != Phase::Release {
            end_sandbox(&node);
        }
        node.start(&flags);
        if goes_on {
            if phase == Phase::Prepare {
                node.prepare(&claim).unwrap();
                node.runtime.run(&pod);
            }
            create_container(&node, &pod);
            eventually_eq(|| pod.ask(Udp, switch.at(V4, PORT)), Outcome::from(&switch, ip("172.19.0.2")));
            end_sandbox(&node);
        }
        node.unprepare(&claim).unwrap();
        node.is_as(&before);
        if !was_cut_short {
            println!("{phase:?} has {step} steps");
            return assert!(step >= least_steps, "{phase:?} has only {step} steps");
        }
    }
    panic!("{phase:?} does not end");
}

#[test]
fn in_prepare() {
    survives(Phase::Prepare, 3);
}

#[test]
fn in_attach() {
    survives(Phase::Attach, 15);
}

#[test]
fn in_release() {
    survives(Phase::Release, 10);
}
