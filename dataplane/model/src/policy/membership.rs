//! Whether a set holds one address or port. [`member_index`](super::member_index) answers that for many at once.

use super::owners::Owner;
use super::set::within;
use super::{Content, Member, PodPeer, Set};

impl Set {
    /// `owner` is the pod that has `ip`. Each kind of set looks at the address, the port or both.
    pub(super) fn contains(&self, member: Member, owner: Option<&Owner>) -> bool {
        match owner {
            Some(owner) if self.excludes_contested && !owner.rivals.is_empty() => false,
            Some(owner) => owner.with_rivals().all(|pod| self.matches(member, Some(pod))),
            None => self.matches(member, None),
        }
    }

    fn matches(&self, (ip, port): Member, owner: Option<&Owner>) -> bool {
        match (&self.content, owner) {
            (Content::Addresses(_, ranges), _) => self.has_address(ranges, ip),
            (Content::Ports(ranges), _) => within(ranges, port),
            (Content::Pods(peers), Some(Owner { name, pod, namespace_labels, .. })) => {
                peers.iter().any(|peer| match peer {
                    PodPeer::Neighbours { namespace, pods } => {
                        **namespace == *name.namespace() && pods.matches(&pod.labels)
                    }
                    PodPeer::Anywhere { namespaces, pods } => {
                        namespace_labels.as_ref().is_some_and(|it| namespaces.matches(it)) && pods.matches(&pod.labels)
                    }
                })
            }
            (Content::NamedPorts { protocol, names, namespace }, Some(Owner { name, pod, .. })) => {
                namespace.as_deref().is_none_or(|namespace| namespace == name.namespace())
                    && pod.named_ports.iter().any(|it| (it.1, it.2) == (*protocol, port) && names.contains(&it.0))
            }
            (Content::Names(_), _) | (_, None) => false,
        }
    }
}
