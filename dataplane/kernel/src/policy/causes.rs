//! Why this table stops packets, or reports them.

use nodeweir_model::drops::{Cause, Effect};
use nodeweir_model::policy::Direction;

pub const fn denial(direction: Direction) -> Cause {
    Cause { direction: Some(direction), ..Cause::dropped("policy", "a policy denies it") }
}

pub const fn audit(direction: Direction) -> Cause {
    Cause {
        name: "audit",
        description: "an audited policy would deny it",
        effect: Effect::Audited,
        ..denial(direction)
    }
}
