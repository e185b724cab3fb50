//! How far this node wants an address's traffic. It needs to know no other node.

use nodeweir_model::bgp::Preference;
use nodeweir_model::floating::Willingness;
use nodeweir_model::load_balancer::{Fitness, Pool, ServedAddress};
use nodeweir_model::services::Policy;

use crate::sources::api::Node;
use crate::sources::facts::Stance;

const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";

pub fn in_election(node: &Node, pool: &Pool, served: &ServedAddress) -> Stance {
    let has_label = |wanted| node.labels.pairs().any(|(key, _)| key == wanted);
    if !pool.nodes.matches(&node.labels) {
        return Stance::Abstains("the AddressPool's nodeSelector does not select it");
    }
    Stance::Stands(match served.fitness {
        Fitness::Unfit => return Stance::Abstains("the policy is Local, and it has no endpoint"),
        Fitness::Fading => Willingness::Leaving,
        Fitness::Fit if node.leaving || node.is_cordoned || node.is_shutting_down => Willingness::Leaving,
        Fitness::Fit if !has_label(EXCLUDED) => Willingness::Preferred,
        // kubeadm gives every control plane the label, so there it is no operator's wish to move traffic away.
        Fitness::Fit if has_label(CONTROL_PLANE) => Willingness::Fallback,
        Fitness::Fit => Willingness::Leaving,
    })
}

/// Or why the node does not announce the address.
pub fn in_bgp(node: &Node, pool: &Pool, served: &ServedAddress) -> Result<Preference, &'static str> {
    match (in_election(node, pool, served), served.policy) {
        (Stance::Abstains(cause), _) => Err(cause),
        (Stance::Stands(Willingness::Preferred), _) => Ok(Preference::Usual),
        (Stance::Stands(Willingness::Fallback), _) => Ok(Preference::Fallback),
        // Its endpoints may be the only ones.
        (Stance::Stands(Willingness::Leaving), Policy::Local) => Ok(Preference::LastResort),
        (Stance::Stands(Willingness::Leaving), Policy::Cluster) => Err("it is drained, excluded or shutting down"),
    }
}
