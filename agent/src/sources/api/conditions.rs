//! The conditions in the statuses that we write.

use k8s_openapi::jiff::Timestamp;
use nodeweir_model::load_balancer::Condition;
use nodeweir_objects::custom::StatusCondition;

/// `reasons` are those for a condition that is met, and for one that is not.
pub fn condition(kind: &str, Condition { is_met, message }: &Condition, reasons: [&str; 2]) -> StatusCondition {
    let (status, reason) = if *is_met { ("True", reasons[0]) } else { ("False", reasons[1]) };
    StatusCondition {
        kind: kind.into(),
        status: status.into(),
        reason: reason.into(),
        message: message.clone(),
        observed_generation: None,
        last_transition_time: format!("{:.0}", Timestamp::now()),
    }
}
