//! Why this table stops packets.

use nodeweir_model::drops::Cause;

pub const NO_GATEWAY: Cause = Cause::dropped("no-gateway", "the pod's egress address has no gateway");
pub const NO_ADDRESS: Cause =
    Cause::dropped("no-egress-address", "the pod's EgressAddress has no usable address of this family");
pub const UNPLACED: Cause =
    Cause::dropped("unplaced-pod", "an EgressAddress may select the pod, but the API server has not shown its labels");
pub const MOVED: Cause =
    Cause::refused("egress-moved", "the connection has begun with another egress address or gateway, or with none");
pub const STRAY: Cause = Cause::dropped(
    "stray-egress",
    "it has no right to the egress address or its tunnel, or this node is not that address's gateway",
);
