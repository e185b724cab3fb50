//! Why this table stops packets.

use nodeweir_model::drops::Cause;

pub const FORGED_TUNNEL: Cause =
    Cause { is_forgery: true, ..Cause::dropped("forged-tunnel", "the tunnel packet is forged: no Node has sent it") };
pub const UNENCRYPTED: Cause =
    Cause::dropped("unencrypted", "it is outside WireGuard, but to or from a Node whose traffic must be encrypted");
pub const CONNTRACK_SHARE: Cause =
    Cause::dropped("conntrack-share", "the pod has used up its share of the node's conntrack table");
