//! Chooses a proxy from the environment variables by Go's rules, which kubectl follows.
//!
//! kube's own rules differ: kube fails on a trailing comma in `NO_PROXY`, and does not match the
//! subdomains of a listed domain.

use std::net::IpAddr;

use http::Uri;
use ipnet::IpNet;

use super::error::FailedStep;

/// Returns the proxy to use for `server`, if any. `get_env` looks up an environment variable.
pub(super) fn from_environment(
    server: &Uri,
    get_env: impl Fn(&str) -> Option<String>,
) -> Result<Option<Uri>, FailedStep> {
    let get_env_in_either_case = |name: &str| {
        let values = [get_env(name), get_env(&name.to_lowercase())];
        values.into_iter().flatten().find(|value| !value.is_empty())
    };
    let is_plain_http = server.scheme_str() == Some("http");
    let name = env_variable_name(server);
    let Some(proxy) = get_env_in_either_case(name) else {
        return Ok(None);
    };

    let host = server.host().unwrap_or_default();
    let host = host.trim_matches(['[', ']']).to_lowercase();
    let port = server
        .port_u16()
        .unwrap_or(if is_plain_http { 80 } else { 443 });
    let exemptions = get_env_in_either_case("NO_PROXY")
        .unwrap_or_default()
        .to_lowercase();
    let mut exemptions = exemptions.split(',').map(str::trim);
    if is_loopback(&host) || exemptions.any(|entry| no_proxy_entry_matches(entry, &host, port)) {
        return Ok(None);
    }
    parse(&proxy, name).map(Some)
}

/// Returns the environment variable that sets the proxy for `server`.
pub(super) fn env_variable_name(server: &Uri) -> &'static str {
    match server.scheme_str() {
        Some("http") => "HTTP_PROXY",
        _ => "HTTPS_PROXY",
    }
}

/// Returns the URL's host and port as written, without the user name and password.
pub(super) fn host_and_port(url: &Uri) -> &str {
    let authority = url.authority().map_or("", |authority| authority.as_str());
    authority
        .rsplit_once('@')
        .map_or(authority, |(_, address)| address)
}

/// Parses a proxy URL. Errors name the `setting` that the URL came from and never quote the URL,
/// which may contain a password.
pub(super) fn parse(text: &str, setting: &'static str) -> Result<Uri, FailedStep> {
    let url = if text.contains("://") {
        text.parse::<Uri>()
    } else {
        format!("http://{text}").parse()
    };
    let url = url.map_err(|_| FailedStep::Proxy { setting })?;
    // `Uri` reports an out-of-range port as no port at all.
    if url.port().is_none() && Some(host_and_port(&url)) != url.host() {
        return Err(FailedStep::Proxy { setting });
    }
    match (url.scheme_str(), url.authority()) {
        // Add the default SOCKS port, because the connector would otherwise use the HTTP port.
        (Some("socks5" | "socks5h"), Some(authority)) if url.port().is_none() => {
            let with_port = format!("socks5://{authority}:1080").parse();
            with_port.map_err(|_| FailedStep::Proxy { setting })
        }
        (Some("http" | "https" | "socks5" | "socks5h"), _) => Ok(url),
        _ => Err(FailedStep::Proxy { setting }),
    }
}

fn is_loopback(host: &str) -> bool {
    host == "localhost"
        || host
            .parse::<IpAddr>()
            .is_ok_and(|address| address.is_loopback())
}

/// Returns whether one entry of `NO_PROXY` matches the server. A malformed entry matches nothing.
fn no_proxy_entry_matches(entry: &str, host: &str, port: u16) -> bool {
    let address = host.parse::<IpAddr>().ok();
    if entry == "*" {
        return true;
    }
    if let Ok(network) = entry.parse::<IpNet>() {
        return address.is_some_and(|address| network.contains(&address));
    }
    if let Ok(exempt) = entry.parse::<IpAddr>() {
        return address == Some(exempt);
    }

    let name = match entry.rsplit_once(':') {
        Some((name, exempt_port)) if exempt_port.parse() == Ok(port) => name,
        Some(_) => return false,
        None => entry,
    };
    if let Ok(exempt) = name.trim_matches(['[', ']']).parse::<IpAddr>() {
        return address == Some(exempt);
    }
    if address.is_some() || name.is_empty() {
        return false;
    }
    // A domain matches itself and its subdomains. With a leading dot it matches only subdomains.
    match name.strip_prefix("*.").or(name.strip_prefix('.')) {
        Some(domain) => host.ends_with(&format!(".{domain}")),
        None => host == name || host.ends_with(&format!(".{name}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_that_is_out_of_range_is_refused() {
        assert!(parse("http://a:99999", "x").is_err());
    }

    #[test]
    fn the_default_port_of_a_socks_proxy_is_1080() {
        assert_eq!(parse("socks5://a", "x").unwrap().port_u16(), Some(1080));
        assert_eq!(parse("socks5://a:7", "x").unwrap().port_u16(), Some(7));
    }

    fn choose_proxy(server: &str, variables: &[(&str, &str)]) -> Option<String> {
        let get_env = |wanted: &str| {
            let (_, value) = variables.iter().find(|(name, _)| *name == wanted)?;
            Some((*value).to_owned())
        };
        let url = from_environment(&server.parse().unwrap(), get_env).unwrap()?;
        Some(url.to_string())
    }

    fn bypasses_proxy(server: &str, no_proxy: &str) -> bool {
        choose_proxy(server, &[("HTTPS_PROXY", "p:1"), ("no_proxy", no_proxy)]).is_none()
    }

    #[test]
    fn the_servers_scheme_selects_the_variable_in_upper_or_lower_case() {
        let variables = [("https_proxy", "p:1"), ("HTTP_PROXY", "socks5://q:2")];
        assert_eq!(
            choose_proxy("https://a", &variables).unwrap(),
            "http://p:1/"
        );
        assert_eq!(
            choose_proxy("http://a", &variables).unwrap(),
            "socks5://q:2/"
        );
    }

    #[test]
    fn loopback_is_never_proxied() {
        for server in [
            "https://localhost:1",
            "https://127.0.0.2",
            "https://[::1]:1",
        ] {
            assert!(bypasses_proxy(server, ""), "{server}");
        }
    }

    #[test]
    fn no_proxy_matches_names_addresses_networks_and_ports() {
        for (server, no_proxy, expected) in [
            ("https://api.example.com", "example.com", true),
            ("https://example.com", ".example.com", false),
            ("https://API.example.com", "x, *.Example.com,", true),
            ("https://badexample.com", "example.com", false),
            ("https://example.com:6443", "example.com:6443", true),
            ("https://example.com", "example.com:6443", false),
            ("https://192.0.2.1:6443", "192.0.2.0/24", true),
            ("https://192.0.2.1:6443", "192.0.2.1:6443", true),
            ("https://192.0.2.1", "192.0.2.10,2.1", false),
            ("https://[2001:db8::1]", "2001:db8::/32", true),
            ("https://example.com", "a,*", true),
            ("https://example.com", ",<local>", false),
        ] {
            assert_eq!(
                bypasses_proxy(server, no_proxy),
                expected,
                "{server} {no_proxy}"
            );
        }
    }

    #[test]
    fn the_error_for_a_bad_proxy_names_the_setting_instead_of_the_url() {
        let error = parse("ftp://user:secret@p", "HTTPS_PROXY").unwrap_err();
        assert!(
            error.to_string().starts_with("HTTPS_PROXY is not"),
            "{error}"
        );
    }
}
