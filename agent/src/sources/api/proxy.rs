//! The HTTP or SOCKS proxy in front of the API server, chosen by the rules of Go's client.
//!
//! hyper-util parses the URL, matches hosts and opens the tunnels. kube's own proxy support cannot serve: it comes only
//! with kube's connector, which has no keepalive, it sends no SOCKS credentials, it applies `NO_PROXY` to `proxy-url`,
//! and it ignores `HTTPS_PROXY` in a pod.

use std::error::Error;
use std::fmt;
use std::path::Path;

use anyhow::{Context, Result};
use hyper::Uri;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use kube::config::Kubeconfig;
use tokio::net::TcpStream;
use tower::{BoxError, ServiceExt};

/// `HTTPS_PROXY` never applies to these.
const LOOPBACK: [&str; 3] = ["localhost", "127.0.0.0/8", "::1"];

#[derive(Clone)]
pub struct Proxy {
    /// With a port, and without the credentials.
    pub url: Uri,
    credentials: Intercept,
}

impl Proxy {
    /// A kubeconfig's `proxy-url` overrides the environment, `NO_PROXY` included.
    pub fn find(kubeconfig: Option<&Path>, server: &Uri) -> Result<Option<Self>> {
        if let Some(url) = kubeconfig.and_then(proxy_url) {
            return Self::parse_setting("the kubeconfig's proxy-url", &url).map(Some);
        }
        match from_environment(|name| std::env::var(name).ok(), server) {
            Some(url) => Self::parse_setting("HTTPS_PROXY", &url).map(Some),
            None => Ok(None),
        }
    }

    /// The error leaves the value out, since it may hold a password.
    fn parse_setting(setting: &str, url: &str) -> Result<Self> {
        Self::parse(url).with_context(|| format!("{setting} is not of the form http://HOST:PORT or socks5://HOST:PORT"))
    }

    fn parse(text: &str) -> Option<Self> {
        let (scheme, rest) = text.trim().split_once("://").unwrap_or(("http", text.trim()));
        let scheme = scheme.to_lowercase();
        let default_port = match &*scheme {
            "http" => 80,
            "socks5" | "socks5h" => 1080,
            _ => return None,
        };
        // The library takes the first `@` for the end of the credentials, but a password may have one.
        let rest = rest.replacen('@', "%40", rest.matches('@').count().saturating_sub(1));
        let matcher = Matcher::builder().all(format!("{scheme}://{rest}")).build();
        let credentials = matcher.intercept(&Uri::from_static("https://any"))?;
        let (host, port) = split_port(credentials.uri().authority()?.as_str());
        let port: u16 = match port {
            Some(port) => port.parse().ok()?,
            None => default_port,
        };
        Some(Self { url: format!("{scheme}://{host}:{port}").parse().ok()?, credentials })
    }

    /// Opens a tunnel to `server`, whose name the proxy resolves.
    pub async fn connect(&self, tcp: HttpConnector, server: Uri) -> Result<TokioIo<TcpStream>, BoxError> {
        if self.url.scheme_str() == Some("http") {
            let mut tunnel = Tunnel::new(self.url.clone(), tcp);
            if let Some(header) = self.credentials.basic_auth() {
                tunnel = tunnel.with_auth(header.clone());
            }
            tunnel.oneshot(server).await.map_err(|error| self.describe_error(&error))
        } else {
            let mut socks = SocksV5::new(self.url.clone(), tcp);
            if let Some((user, password)) = self.credentials.raw_auth() {
                socks = socks.with_auth(user.into(), password.into());
            }
            socks.oneshot(server).await.map_err(|error| self.describe_error(&error))
        }
    }

    /// One flat message, since callers show only an error's innermost cause.
    fn describe_error(&self, error: &dyn Error) -> BoxError {
        let innermost = std::iter::successors(Some(error), |&error| error.source()).last();
        format!("proxy {self}: {}", innermost.unwrap_or(error)).into()
    }
}

impl fmt::Display for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.url.to_string().trim_end_matches('/'))
    }
}

/// `kube::Config` will not do, since it does not tell this field from `HTTPS_PROXY`, to which `NO_PROXY` applies.
fn proxy_url(kubeconfig: &Path) -> Option<String> {
    let Kubeconfig { current_context, contexts, clusters, .. } = Kubeconfig::read_from(kubeconfig).ok()?;
    let current_context = current_context?;
    let context = contexts.into_iter().find(|it| it.name == current_context)?.context?;
    let cluster = clusters.into_iter().find(|it| it.name == context.cluster)?.cluster?;
    cluster.proxy_url.filter(|url| !url.is_empty())
}

/// `Matcher::from_env` would also read `ALL_PROXY` and `HTTP_PROXY`, and would take an invalid URL for no proxy.
fn from_environment(variable: impl Fn(&str) -> Option<String>, server: &Uri) -> Option<String> {
    if server.scheme_str() != Some("https") {
        return None;
    }
    let non_empty = |name: &str| variable(name).filter(|value| !value.is_empty());
    let no_proxy = non_empty("NO_PROXY").or_else(|| non_empty("no_proxy")).unwrap_or_default();
    if no_proxy.split(',').chain(LOOPBACK).any(|entry| exempts(entry.trim(), server)) {
        return None;
    }
    non_empty("HTTPS_PROXY").or_else(|| non_empty("https_proxy"))
}

/// Whether an entry of `NO_PROXY` covers the server.
///
/// The library matches addresses, ranges and domains as curl does. Go differs: an entry may have a port, `*` covers
/// addresses too, and `.a.io` or `*.a.io` covers only the names under `a.io`.
fn exempts(entry: &str, server: &Uri) -> bool {
    let (pattern, port) = split_port(entry);
    if pattern == "*" {
        return port.is_none();
    }
    let server_port = server.port_u16().unwrap_or(443);
    if port.is_some_and(|port| port.parse() != Ok(server_port)) {
        return false;
    }
    let pattern = match pattern.strip_prefix("*.").or(pattern.strip_prefix('.')) {
        Some(parent) if server.host().is_some_and(|host| host.eq_ignore_ascii_case(parent)) => return false,
        Some(parent) => format!(".{parent}"),
        None => pattern.trim_matches(['[', ']']).to_owned(),
    };
    Matcher::builder().all("http://any").no(pattern).build().intercept(server).is_none()
}

/// An IPv6 address can have a port only if it is in brackets.
fn split_port(text: &str) -> (&str, Option<&str>) {
    match text.rsplit_once(':') {
        Some((host, port)) if host.ends_with(']') || !host.contains(':') => (host, Some(port)),
        _ => (text, None),
    }
}

#[cfg(test)]
mod tests {
    use nodeweir_model::arbitrary::seeded;
    use proptest::prelude::*;

    use super::*;

    fn is_proxied(server: &str, no_proxy: &str) -> bool {
        let variables = [("HTTPS_PROXY", ""), ("https_proxy", "proxy"), ("NO_PROXY", no_proxy)];
        let variable = |name: &str| variables.iter().find(|it| it.0 == name).map(|it| it.1.into());
        from_environment(variable, &server.parse().unwrap()).is_some()
    }

    #[test]
    fn no_proxy_is_read_as_go_reads_it() {
        for (server, exempting, others) in [
            (
                "https://10.0.0.1:6443",
                "*|10.0.0.1|10.0.0.1:6443|a, 10.0.0.9/8 ,b",
                "|10.0.0.1:443|10.1.0.0/16|0.1|::/0",
            ),
            ("https://[fd00::1]", "*|fd00:0::1|[FD00::1]:443|fd00::/8", "fd00::2|[fd00::1]:6443|0.0.0.0/0"),
            (
                "https://API.lab.test",
                "api.lab.test|LAB.test|.lab.test|*.test|test:443",
                ".api.lab.test|*.api.lab.test|*ab.test|*:443|b.test|test:1|,",
            ),
        ] {
            for list in exempting.split('|') {
                assert!(!is_proxied(server, list), "{server} with {list:?}");
            }
            for list in others.split('|') {
                assert!(is_proxied(server, list), "{server} with {list:?}");
            }
        }
        for server in ["https://localhost:6443", "https://127.0.0.2", "https://[::1]:7445", "http://10.0.0.1"] {
            assert!(!is_proxied(server, ""), "{server}");
        }
    }

    #[test]
    fn a_url_may_lack_its_scheme_and_its_port() {
        let shown = |text| Proxy::parse(text).map(|proxy| proxy.to_string()).unwrap_or_default();
        assert_eq!(
            ["lab:3128", "HTTP://u:p@lab/\n", "socks5://[fd00::1]"].map(shown),
            ["http://lab:3128", "http://lab:80", "socks5://[fd00::1]:1080"]
        );
        assert_eq!(["https://lab", "ftp://lab", "http://", "lab:99999", "a b"].map(shown), [""; 5]);
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn a_password_is_never_shown(password in "[A-Z@:/#?%]{1,8}") {
            if let Some(proxy) = Proxy::parse(&format!("socks5://user:{password}@lab:1")) {
                prop_assert_eq!(proxy.to_string(), "socks5://lab:1");
            }
        }
    }
}
