//! Which proxy leads to the API server, by kubectl's rules.

use std::net::IpAddr;

use hyper::Uri;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};

/// The URL is left out, since it may hold a password.
#[derive(Debug, thiserror::Error)]
#[error("{0} is not an http, https or socks5 URL")]
pub(super) struct InvalidProxy(&'static str);

/// `proxy_url` is the kubeconfig's. It applies whatever the environment says.
pub(super) fn choose(
    server: &Uri,
    proxy_url: Option<String>,
    env: impl Fn(&str) -> Option<String>,
) -> Result<Option<Intercept>, InvalidProxy> {
    let is_set = |value: &String| !value.is_empty();
    if let Some(url) = proxy_url.filter(is_set) {
        return parse("proxy-url", &url, server).map(Some);
    }
    let variable = |name: &str| {
        env(name)
            .filter(is_set)
            .or_else(|| env(&name.to_lowercase()).filter(is_set))
    };
    let is_plain = server.scheme_str() == Some("http");
    let name = if is_plain { "HTTP_PROXY" } else { "HTTPS_PROXY" };
    let port = server.port_u16().unwrap_or(if is_plain { 80 } else { 443 });
    match variable(name) {
        Some(url) if !is_exempt(server, port, &variable("NO_PROXY").unwrap_or_default()) => {
            parse(name, &url, server).map(Some)
        }
        _ => Ok(None),
    }
}

fn parse(setting: &'static str, url: &str, server: &Uri) -> Result<Intercept, InvalidProxy> {
    let proxy = Matcher::builder().all(url).build().intercept(server);
    let is_supported = |proxy: &Intercept| {
        matches!(
            proxy.uri().scheme_str(),
            Some("http" | "https" | "socks5" | "socks5h")
        )
    };
    proxy.filter(is_supported).ok_or(InvalidProxy(setting))
}

/// The matcher follows curl. Go also exempts loopback, and reads `*`, `*.domain` and `host:port`.
fn is_exempt(server: &Uri, port: u16, no_proxy: &str) -> bool {
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']);
    let entries = || no_proxy.split(',').map(str::trim);
    if host == "localhost"
        || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
        || entries().any(|entry| entry == "*")
    {
        return true;
    }
    let port = format!(":{port}");
    let hosts: Vec<_> = entries()
        .map(|entry| {
            entry
                .strip_suffix(&port)
                .unwrap_or(entry)
                .trim_matches(['*', '[', ']'])
        })
        .collect();
    Matcher::builder()
        .all("http://proxy")
        .no(hosts.join(","))
        .build()
        .intercept(server)
        .is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROXY: (&str, &str) = ("HTTPS_PROXY", "http://proxy.example:3128");

    fn chosen(server: &str, proxy_url: Option<&str>, env: &[(&str, &str)]) -> Option<String> {
        let env = |name: &str| {
            env.iter()
                .find(|(key, _)| *key == name)
                .map(|(_, value)| value.to_string())
        };
        let proxy = choose(&server.parse().unwrap(), proxy_url.map(Into::into), env).unwrap();
        proxy.map(|proxy| proxy.uri().to_string())
    }

    #[test]
    fn no_proxy_is_read_as_kubectl_reads_it() {
        for (server, no_proxy, is_direct) in [
            ("https://192.0.2.1", "", false),
            ("https://192.0.2.1", "a.example,,192.0.2.1,", true),
            ("https://192.0.2.1", "192.0.2.0/24", true),
            ("https://192.0.2.1", "198.51.100.0/24", false),
            ("https://192.0.2.1", "a.example, *", true),
            ("https://192.0.2.1", "192.0.2.1:443", true),
            ("https://192.0.2.1:6443", "192.0.2.1:443", false),
            ("https://[2001:db8::1]:6443", "2001:db8::/32", true),
            ("https://[2001:db8::1]:6443", "[2001:db8::1]:6443", true),
            ("https://api.hcp.example", "hcp.example", true),
            ("https://api.hcp.example", ".hcp.example", true),
            ("https://api.hcp.example", "*.HCP.example", true),
            ("https://api.hcp.example", "cp.example", false),
            ("https://127.0.0.1:6443", "", true),
            ("https://localhost:6443", "", true),
        ] {
            let proxy = chosen(server, None, &[PROXY, ("no_proxy", no_proxy)]);
            assert_eq!(proxy.is_none(), is_direct, "{server} with NO_PROXY={no_proxy}");
        }
    }

    #[test]
    fn the_kubeconfig_outranks_the_environment() {
        let proxy = chosen(
            "https://127.0.0.1",
            Some("socks5://192.0.2.9:1080"),
            &[PROXY, ("NO_PROXY", "*")],
        );
        assert_eq!(proxy.as_deref(), Some("socks5://192.0.2.9:1080/"));
    }

    #[test]
    fn only_the_variable_of_the_servers_scheme_counts() {
        assert_eq!(chosen("http://192.0.2.1", None, &[PROXY]), None);
        assert_eq!(
            chosen(
                "https://192.0.2.1",
                None,
                &[("HTTP_PROXY", PROXY.1), ("ALL_PROXY", PROXY.1)]
            ),
            None
        );
        let bare = [("HTTPS_PROXY", ""), ("https_proxy", "proxy.example:3128")];
        assert_eq!(
            chosen("https://192.0.2.1", None, &bare).as_deref(),
            Some("http://proxy.example:3128/")
        );
    }

    #[test]
    fn a_proxy_that_cannot_be_used_is_an_error_that_hides_its_password() {
        let url = Some("ftp://me:secret@proxy.example".into());
        let error = choose(&"https://192.0.2.1".parse().unwrap(), url, |_| None).unwrap_err();
        assert_eq!(error.to_string(), "proxy-url is not an http, https or socks5 URL");
    }
}
