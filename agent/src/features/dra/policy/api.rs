//! MultiNetworkPolicies to model types.

use kube::ResourceExt;
use nodeweir_model::policy::{ClassName, NicPolicy};

use crate::sources::api::convert::Problems;
use crate::sources::api::policies::{self, AuditAnnotation};
use crate::sources::api::{Query, objects};

pub const SOURCE: &str = "multi-networkpolicies";

pub fn policies(audit: AuditAnnotation) -> Query<objects::MultiNetworkPolicy, NicPolicy> {
    Query::new(SOURCE, move |object, problems| policy(object, audit, problems)).custom(Vec::new())
}

fn policy(object: objects::MultiNetworkPolicy, audit: AuditAnnotation, problems: &mut Problems) -> Option<NicPolicy> {
    let classes = classes(object.annotations().get(objects::POLICY_FOR).map_or("", String::as_str)).collect();
    let spec = serde_path_to_error::deserialize(object.spec).map_err(|error| error.to_string());
    // We cannot tell what it is for, so it isolates all in its namespace and allows nothing.
    let closed = || objects::PolicySpec {
        policy_types: Some(vec!["Ingress".into(), "Egress".into()]),
        ..objects::PolicySpec::default()
    };
    let spec = problems.check("spec", spec).unwrap_or_else(closed);
    let policy = policies::policy(objects::NetworkPolicy { metadata: object.metadata, spec }, audit, problems)?;
    Some(NicPolicy { classes, policy })
}

/// Multus users write `NAMESPACE/NAME` too, and a class has no namespace.
fn classes(annotation: &str) -> impl Iterator<Item = ClassName> {
    let names = annotation.split(',').filter_map(|entry| entry.rsplit('/').next()).map(str::trim);
    names.filter(|name| !name.is_empty()).map(Into::into)
}

#[test]
fn the_annotation_is_read_as_multus_users_write_it() {
    assert!(classes(" red,,default / blue ,\ngreen\r\n").eq(["red", "blue", "green"].map(ClassName::from)));
}
