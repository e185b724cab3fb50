//! Why this table stops packets.

use nodeweir_model::drops::Cause;

pub const NO_ENDPOINTS: Cause = Cause::refused("no-endpoints", "the Service has no usable endpoint");
pub const NO_LOCAL_ENDPOINTS: Cause =
    Cause::dropped("no-local-endpoints", "the traffic policy is Local, and no endpoint is here");
pub const SOURCE_RANGES: Cause = Cause::dropped("source-ranges", "the client is outside loadBalancerSourceRanges");
pub const UNKNOWN_PORT: Cause = Cause::refused("unknown-port", "the Service has no such port");
pub const UNALLOCATED_ADDRESS: Cause = Cause::dropped(
    "unallocated-address",
    "the address is in a ServiceCIDR, but no Service that is proxied here has it",
);
