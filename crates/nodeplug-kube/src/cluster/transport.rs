//! A client that reaches the API server directly, or through a proxy.

use std::error::Error as StdError;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use http::{HeaderValue, Uri};
use hyper::rt::{Read, Write};
use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy::Client as HttpClient;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::legacy::connect::{Connection, HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::{Body, ConfigExt};
use kube::{Client, Config};
use percent_encoding::percent_decode_str;
use tower::{BoxError, Service, ServiceBuilder, ServiceExt};

use super::proxy::host_and_port;

/// Builds a client. This replaces `Client::try_from`, which supports a proxy only together with
/// kube's `NO_PROXY` rules, and leaves Nagle's algorithm enabled. kube's client would also retry a
/// request 15 times, without the caller's knowledge and outside the caller's rate limit.
///
/// `setting` names where the proxy was configured, for use in errors.
///
/// This reads files and runs the credential helper, so it blocks.
pub(super) fn build_client(
    config: &Config,
    proxy: Option<&Uri>,
    setting: &'static str,
) -> kube::Result<Client> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    // With Nagle's algorithm, the first request waits 40 ms for the ACK of the last TLS handshake
    // message.
    tcp.set_nodelay(true);
    let Some(proxy) = proxy else {
        return client_with_connector(config, tcp);
    };

    let credentials = ProxyCredentials::from_url(proxy);
    match proxy.scheme_str() {
        Some("http") => {
            client_through_proxy(config, proxy, setting, http_tunnel(proxy, tcp, credentials))
        }
        // As in kubectl, an HTTPS proxy is verified with the API server's TLS settings.
        Some("https") => {
            let tls = config.rustls_https_connector_with_connector(tcp)?;
            client_through_proxy(config, proxy, setting, http_tunnel(proxy, tls, credentials))
        }
        _ => {
            let mut socks = SocksV5::new(proxy.clone(), tcp);
            if let Some(ProxyCredentials { user, password }) = credentials {
                socks = socks.with_auth(user, password);
            }
            client_through_proxy(config, proxy, setting, socks)
        }
    }
}

/// The `user:password@` in a proxy's URL.
struct ProxyCredentials {
    user: String,
    password: String,
}

impl ProxyCredentials {
    fn from_url(proxy: &Uri) -> Option<Self> {
        let (credentials, _) = proxy.authority()?.as_str().rsplit_once('@')?;
        let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        Some(Self {
            user: decode(user),
            password: decode(password),
        })
    }
}

fn http_tunnel<C>(proxy: &Uri, connector: C, credentials: Option<ProxyCredentials>) -> Tunnel<C> {
    let tunnel = Tunnel::new(proxy.clone(), connector);
    let Some(ProxyCredentials { user, password }) = credentials else {
        return tunnel;
    };
    let encoded = BASE64.encode(format!("{user}:{password}"));
    match HeaderValue::try_from(format!("Basic {encoded}")) {
        Ok(header) => tunnel.with_auth(header),
        // Unreachable, because all Base64 characters are valid in a header.
        Err(_) => tunnel,
    }
}

#[derive(Debug, thiserror::Error)]
#[error("cannot connect through the proxy {address} (set by {setting})")]
struct ProxyError {
    /// The proxy's host and port, without the credentials.
    address: String,
    setting: &'static str,
    source: BoxError,
}

fn client_through_proxy<C>(
    config: &Config,
    proxy: &Uri,
    setting: &'static str,
    connector: C,
) -> kube::Result<Client>
where
    C: Service<Uri> + Clone + Send + Sync + 'static,
    C::Response: Connection + Read + Write + Send + Unpin + 'static,
    C::Future: Send + 'static,
    C::Error: StdError + Send + Sync + 'static,
{
    let address = host_and_port(proxy).to_owned();
    let connector = connector.map_err(move |error| ProxyError {
        address: address.clone(),
        setting,
        source: error.into(),
    });
    client_with_connector(config, connector)
}

fn client_with_connector<C>(config: &Config, connector: C) -> kube::Result<Client>
where
    C: Service<Uri> + Clone + Send + Sync + 'static,
    C::Response: Connection + Read + Write + Send + Unpin + 'static,
    C::Future: Send + 'static,
    C::Error: StdError + Send + Sync + 'static,
{
    let tls = config.rustls_https_connector_with_connector(connector)?;
    // The connect timeout also covers the proxy's response and the TLS handshake.
    let mut connector = TimeoutConnector::new(tls);
    connector.set_connect_timeout(config.connect_timeout);
    connector.set_read_timeout(config.read_timeout);
    connector.set_write_timeout(config.write_timeout);
    connector.set_reset_reader_on_write(config.reset_reader_on_write);
    let http: HttpClient<_, Body> = HttpClient::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .build(connector);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(Client::new(service, config.default_namespace.clone()))
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;
    use crate::api;
    use crate::cluster::proxy::env_variable_name;

    #[tokio::test]
    async fn a_proxy_error_names_the_variable_that_set_the_proxy() {
        // The listener acts as both the proxy and the server, and closes every connection.
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let url: Uri = format!("http://{address}").parse().unwrap();
        tokio::spawn(async move { while listener.accept().await.is_ok() {} });

        let mut config = Config::new(url.clone());
        config.root_cert = Some(Vec::new());
        let client = build_client(&config, Some(&url), env_variable_name(&url)).unwrap();
        let error = api::Client::new(client)
            .server_minor_version()
            .await
            .unwrap_err();

        assert!(error.message().contains("(set by HTTP_PROXY)"), "{error}");
    }
}
