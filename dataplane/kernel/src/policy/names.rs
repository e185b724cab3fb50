//! Names for the model's chains and sets. Equal content gets equal names, and no name contains user-supplied text.

use nodeweir_model::policy::{Content, Direction, PolicyChain, Set};

/// The chain that drops what a pod sends from an address that is not its own.
pub const FORGERY: &str = "deny-forged";

pub fn chain(chain: &PolicyChain) -> String {
    format!("{}-{}", chain.direction.name(), chain.id)
}

pub fn denial(direction: Direction) -> String {
    format!("deny-{}", direction.name())
}

pub fn set(set: &Set) -> String {
    let kind = match set.content {
        Content::Addresses(..) => "blocks",
        Content::Ports(_) => "ports",
        Content::Pods(_) => "pods",
        Content::NamedPorts { .. } => "named-ports",
        Content::Names(_) => "names",
    };
    format!("{kind}-{}", set.id)
}

/// For a set of learnt addresses, the one that keeps them after their expiry.
pub fn open_connections(set: &Set) -> String {
    format!("open-{}", set.id)
}

/// The kernel's sets for one of the model's.
pub fn sets(of: &Set) -> impl Iterator<Item = String> + use<> {
    [set(of)].into_iter().chain(of.patterns().map(|_| open_connections(of)))
}
