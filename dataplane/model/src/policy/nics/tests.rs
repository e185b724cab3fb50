use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::arbitrary::seeded;
use crate::directory::{Labels, LeaseHolder, Namespace, Pod, Requirement, Selector};
use crate::drops::FlowEvent;
use crate::policy::{Direction, Mode, NetworkPolicyRule, Peer, PodPeer, Policy};
use crate::services::Name;

const CLASSES: [&str; 2] = ["red", "blue"];
const PODS: u8 = 4;

/// Pod 0 is this node's, and is the server. The policy admits clients with the label `app=friend`.
#[derive(Clone, Debug)]
enum Change {
    Pod { pod: u8, uid: u8, is_friend: bool },
    DeletePod(u8),
    Claim { pod: u8, uid: u8, class: usize },
    DeleteClaim(u8),
    Policy { class: usize },
    DeletePolicy,
    OwnNic { class: usize },
    Plan,
}

fn change() -> impl Strategy<Value = Change> {
    let class = || 0..CLASSES.len();
    prop_oneof![
        3 => (1..PODS, 0..2_u8, any::<bool>()).prop_map(|(pod, uid, is_friend)| Change::Pod { pod, uid, is_friend }),
        1 => (1..PODS).prop_map(Change::DeletePod),
        3 => (1..PODS, 0..2_u8, class()).prop_map(|(pod, uid, class)| Change::Claim { pod, uid, class }),
        1 => (1..PODS).prop_map(Change::DeleteClaim),
        2 => class().prop_map(|class| Change::Policy { class }),
        1 => Just(Change::DeletePolicy),
        2 => class().prop_map(|class| Change::OwnNic { class }),
        3 => Just(Change::Plan),
    ]
}

fn name(pod: u8) -> Name {
    Name::new("default", &pod.to_string())
}

fn holder(pod: u8, uid: u8) -> LeaseHolder {
    LeaseHolder { pod: name(pod), uid: Some(uid.to_string().into()) }
}

fn nic_address(pod: u8) -> IpAddr {
    [172, 19, 0, pod].into()
}

fn primary_address(pod: u8) -> IpAddr {
    [10, 244, 0, pod].into()
}

fn pod_object(pod: u8, uid: u8, is_friend: bool) -> Arc<Pod> {
    Arc::new(Pod {
        uid: uid.to_string().into(),
        is_local: pod == 0,
        addresses: [primary_address(pod)].into(),
        labels: Labels::new([("app", if is_friend { "friend" } else { "other" })]),
        ..Pod::default()
    })
}

fn policy(class: usize) -> NicPolicy {
    let pods = Selector(vec![Requirement { key: "app".into(), values: vec!["friend".into()], wanted: true }]);
    let peers = Some(vec![Peer::Pods(PodPeer::Neighbours { namespace: "default".into(), pods })]);
    let rules = [Some(vec![NetworkPolicyRule { peers, ports: None }]), None];
    NicPolicy { classes: [CLASSES[class].into()].into(), policy: Policy { rules, ..Policy::default() } }
}

/// The NIC has no address, and the packet is a broadcast.
fn admits(planner: &NicPlanner, client: IpAddr) -> bool {
    let server = SocketAddr::from(([255; 4], 80));
    let client = SocketAddr::new(client, 1);
    let flow =
        FlowEvent { cause: None, protocol: 17, client, addressed_to: server, server, link: 0, is_to_node: false };
    planner.judge(&"own".into(), Direction::Ingress, Mode::Enforce, flow).is_none_or(|decision| decision.allowed)
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn a_peer_counts_only_by_its_own_claim_on_the_class(changes in vec(change(), 0..30)) {
        let policy_name = Name::new("default", "policy");
        let mut planner = NicPlanner::default();
        let mut pods = HashMap::from([(name(0), pod_object(0, 0, false))]);
        let mut claims = HashMap::new();
        let mut policy_class = None;
        let mut own_class = None;
        planner.set_namespace("default", Some(Namespace::default()));
        for change in changes.into_iter().chain([Change::Plan]) {
            match change {
                Change::Pod { pod, uid, is_friend } => {
                    pods.insert(name(pod), pod_object(pod, uid, is_friend));
                    planner.touch_pod(&name(pod));
                }
                Change::DeletePod(pod) => {
                    pods.remove(&name(pod));
                    planner.touch_pod(&name(pod));
                }
                Change::Claim { pod, uid, class } => {
                    claims.insert(pod, (uid, class));
                    let addresses = vec![nic_address(pod)];
                    let nic = PeerNic { holder: holder(pod, uid), class: CLASSES[class].into(), addresses };
                    planner.set_claim(name(pod), [nic].into());
                }
                Change::DeleteClaim(pod) => {
                    claims.remove(&pod);
                    planner.set_claim(name(pod), Arc::default());
                }
                Change::Policy { class } => {
                    policy_class = Some(class);
                    planner.set_policy(policy_name.clone(), policy(class));
                }
                Change::DeletePolicy => {
                    policy_class = None;
                    planner.delete_policy(&policy_name);
                    planner.settle_policy(&policy_name);
                }
                Change::OwnNic { class } => {
                    own_class = Some(class);
                    let class = CLASSES[class].into();
                    let nic = LocalNic { id: "own".into(), holder: holder(0, 0), class, addresses: Vec::new() };
                    planner.set_local_nics(vec![nic]);
                }
                Change::Plan => {
                    planner.read_pods(|name| pods.get(name).cloned());
                    planner.plan();
                    let is_isolated = own_class.is_some() && own_class == policy_class;
                    prop_assert_eq!(planner.needs().is_empty(), !is_isolated);
                    for pod in 1..PODS {
                        let is_friend = claims.get(&pod).is_some_and(|&(uid, class)| {
                            Some(class) == own_class && pods.get(&name(pod)) == Some(&pod_object(pod, uid, true))
                        });
                        prop_assert_eq!(admits(&planner, nic_address(pod)), !is_isolated || is_friend);
                        prop_assert_eq!(admits(&planner, primary_address(pod)), !is_isolated);
                    }
                }
            }
        }
    }
}
