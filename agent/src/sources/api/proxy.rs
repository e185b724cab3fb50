//! The HTTP or SOCKS proxy in front of the API server, chosen by the rules of Go's client.

use std::error::Error;
use std::fmt;
use std::net::IpAddr;
use std::path::Path;

use anyhow::{Context, Result};
use hyper::Uri;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use ipnet::IpNet;
use kube::config::Kubeconfig;
use tokio::net::TcpStream;
use tower::{BoxError, ServiceExt};

#[derive(Clone)]
pub struct Proxy {
    /// With a port, and without the credentials.
    pub url: Uri,
    credentials: Intercept,
}

impl Proxy {
    /// A kubeconfig's `proxy-url` holds whatever the environment says.
    pub fn find(kubeconfig: Option<&Path>, server: &Uri) -> Result<Option<Self>> {
        let (source, url) = match kubeconfig.and_then(proxy_url) {
            Some(url) => ("the kubeconfig's proxy-url", Some(url)),
            None => ("HTTPS_PROXY", from_environment(|name| std::env::var(name).ok(), server)),
        };
        // The message leaves the value out, since it may hold a password.
        let invalid = || format!("{source} is not of the form http://HOST:PORT or socks5://HOST:PORT");
        url.map(|url| Self::parse(&url).with_context(invalid)).transpose()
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
        let port: u16 = port.map_or(Some(default_port), |port| port.parse().ok())?;
        Some(Self { url: format!("{scheme}://{host}:{port}").parse().ok()?, credentials })
    }

    /// Opens a tunnel to `server`, whose name the proxy resolves.
    pub async fn connect(&self, tcp: HttpConnector, server: Uri) -> Result<TokioIo<TcpStream>, BoxError> {
        if self.url.scheme_str() == Some("http") {
            let mut tunnel = Tunnel::new(self.url.clone(), tcp);
            if let Some(header) = self.credentials.basic_auth() {
                tunnel = tunnel.with_auth(header.clone());
            }
            tunnel.oneshot(server).await.map_err(|error| self.blame(&error))
        } else {
            let mut socks = SocksV5::new(self.url.clone(), tcp);
            if let Some((user, password)) = self.credentials.raw_auth() {
                socks = socks.with_auth(user.into(), password.into());
            }
            socks.oneshot(server).await.map_err(|error| self.blame(&error))
        }
    }

    /// One flat message, since callers show only an error's innermost cause.
    fn blame(&self, error: &dyn Error) -> BoxError {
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
    let context = contexts.into_iter().find(|it| Some(&it.name) == current_context.as_ref())?.context?;
    clusters.into_iter().find(|it| it.name == context.cluster)?.cluster?.proxy_url.filter(|url| !url.is_empty())
}

fn from_environment(variable: impl Fn(&str) -> Option<String>, server: &Uri) -> Option<String> {
    let either_case =
        |name: &str| [name, &name.to_lowercase()].into_iter().filter_map(&variable).find(|it| !it.is_empty());
    let host = server.host()?.to_lowercase();
    let port = server.port_u16().unwrap_or(443);
    let exceptions =
        format!("localhost,127.0.0.0/8,::1,{}", either_case("NO_PROXY").unwrap_or_default().to_lowercase());
    let is_exempt = exceptions.split(',').any(|entry| covers(entry.trim(), &host, port));
    either_case("HTTPS_PROXY").filter(|_| server.scheme_str() == Some("https") && !is_exempt)
}

/// Whether an entry of `NO_PROXY` covers the server. The library's matcher knows no ports, and no `*` for addresses.
fn covers(entry: &str, host: &str, port: u16) -> bool {
    let address = |text: &str| text.trim_matches(['[', ']']).parse::<IpAddr>().ok();
    if let Ok(range) = entry.parse::<IpNet>() {
        return address(host).is_some_and(|ip| range.contains(&ip));
    }
    let (name, only_port) = split_port(entry);
    let covers_host = match (address(host), name.strip_prefix("*.").or(name.strip_prefix('.'))) {
        (Some(ip), _) => address(name) == Some(ip),
        (None, Some(parent)) => host.ends_with(&format!(".{parent}")),
        (None, None) => !name.is_empty() && (host == name || host.ends_with(&format!(".{name}"))),
    };
    entry == "*" || covers_host && only_port.is_none_or(|only| only.parse() == Ok(port))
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
                ".api.lab.test|b.test|test:1|,",
            ),
        ] {
            exempting.split('|').for_each(|list| assert!(!is_proxied(server, list), "{server} with {list:?}"));
            others.split('|').for_each(|list| assert!(is_proxied(server, list), "{server} with {list:?}"));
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
