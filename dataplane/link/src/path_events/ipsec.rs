//! Which flows an IPsec event concerns. The numbers are from `xfrm.h`.

use nodeweir_model::Concern;

use crate::netlink::Message;

/// A policy that runs out is reported here, and not with the other changes of policies.
const EXPIRIES: u32 = 1 << 1;
const POLICIES: u32 = 1 << 3;
pub const GROUPS: u32 = EXPIRIES | POLICIES;

const ASSOCIATION_EXPIRED: u16 = 0x18;

/// Only the policies decide which flows are encrypted.
pub fn concern(event: Message) -> Option<Concern> {
    (event.kind != ASSOCIATION_EXPIRED).then_some(Concern::Everything)
}
