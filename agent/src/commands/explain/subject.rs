//! The target of `explain`, as the operator writes it.

use std::str::FromStr;

use nodeweir_model::policy::DomainName;
use nodeweir_model::services::Name;

use crate::declaration::explanation::Target;
use crate::options::parse_name;

pub enum Subject {
    /// An address or a domain name.
    Plain(Target),
    /// A Service, or a pod if no Service has the name.
    Named(Name, Option<u16>),
    Pod(Name, Option<u16>),
    /// A domain name that a pod's resolver takes for this Service, if that exists.
    ServiceOr(Name, Option<u16>, Target),
}

impl FromStr for Subject {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = text.parse().ok().map(|address| Self::Plain(Target::Address(address))).or_else(|| by_name(text));
        found.ok_or_else(|| {
            format!("{text:?} is neither [pod/]NAMESPACE/NAME[:PORT] nor ADDRESS:PORT nor DOMAIN[:PORT]")
        })
    }
}

fn by_name(text: &str) -> Option<Subject> {
    let (name, port) = match text.split_once(':') {
        Some((name, port)) => (name, Some(port.parse().ok()?)),
        None => (text, None),
    };
    if let Some(pod) = name.strip_prefix("pod/").and_then(|rest| parse_name(rest).ok()) {
        return Some(Subject::Pod(pod, port));
    }
    if let Ok(name) = parse_name(name) {
        return Some(Subject::Named(name, port));
    }
    let is_address = name.chars().all(|it| it.is_ascii_digit() || it == '.');
    let domain: DomainName = name.parse().ok().filter(|_| !is_address)?;
    let outside = Target::DomainName(domain.clone(), port.unwrap_or(443));
    Some(match Vec::from_iter(domain.as_str().split('.'))[..] {
        [service, namespace, "svc"] | [service, namespace, "svc", "cluster", "local"] => {
            Subject::Named(Name::new(namespace, service), port)
        }
        [pod, _, namespace, "svc"] | [pod, _, namespace, "svc", "cluster", "local"] => {
            Subject::Pod(Name::new(namespace, pod), port)
        }
        [service, namespace] | [service, namespace, "svc", ..] => {
            Subject::ServiceOr(Name::new(namespace, service), port, outside)
        }
        _ => Subject::Plain(outside),
    })
}
