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
use kube::client::retry::RetryPolicy;
use kube::client::{Body, ConfigExt};
use kube::{Client, Config};
use percent_encoding::percent_decode_str;
use tower::retry::RetryLayer;
use tower::{BoxError, Service, ServiceBuilder, ServiceExt};

use super::proxy::address_of;

/// Like `Client::try_from`, which takes a proxy only together with kube's rules for `NO_PROXY`, and
/// leaves Nagle's algorithm on.
///
/// This reads files and runs the credential helper, so it blocks.
pub(super) fn client(config: &Config, proxy: Option<&Uri>) -> kube::Result<Client> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    // Otherwise the first request waits 40 ms, until the end of TLS's handshake is acknowledged.
    tcp.set_nodelay(true);
    let Some(proxy) = proxy else {
        return over(config, tcp);
    };

    let login = Login::of(proxy);
    match proxy.scheme_str() {
        Some("http") => through(config, proxy, http_tunnel(proxy, tcp, login)),
        // As with kubectl, such a proxy is verified like the API server.
        Some("https") => {
            let tls = config.rustls_https_connector_with_connector(tcp)?;
            through(config, proxy, http_tunnel(proxy, tls, login))
        }
        _ => {
            let mut socks = SocksV5::new(proxy.clone(), tcp);
            if let Some(Login { user, password }) = login {
                socks = socks.with_auth(user, password);
            }
            through(config, proxy, socks)
        }
    }
}

/// The `user:password@` in a proxy's URL.
struct Login {
    user: String,
    password: String,
}

impl Login {
    fn of(proxy: &Uri) -> Option<Self> {
        let (login, _) = proxy.authority()?.as_str().rsplit_once('@')?;
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        Some(Self {
            user: decode(user),
            password: decode(password),
        })
    }
}

fn http_tunnel<C>(proxy: &Uri, connector: C, login: Option<Login>) -> Tunnel<C> {
    let tunnel = Tunnel::new(proxy.clone(), connector);
    let Some(Login { user, password }) = login else {
        return tunnel;
    };
    let encoded = BASE64.encode(format!("{user}:{password}"));
    match HeaderValue::try_from(format!("Basic {encoded}")) {
        Ok(header) => tunnel.with_auth(header),
        // Base64 has no character that a header may not have.
        Err(_) => tunnel,
    }
}

#[derive(Debug, thiserror::Error)]
#[error("cannot get through the proxy {address}, which proxy-url or HTTPS_PROXY names")]
struct ProxyError {
    /// Without the login.
    address: String,
    source: BoxError,
}

fn through<C>(config: &Config, proxy: &Uri, connector: C) -> kube::Result<Client>
where
    C: Service<Uri> + Clone + Send + Sync + 'static,
    C::Response: Connection + Read + Write + Send + Unpin + 'static,
    C::Future: Send + 'static,
    C::Error: StdError + Send + Sync + 'static,
{
    let address = address_of(proxy).to_owned();
    let connector = connector.map_err(move |error| ProxyError {
        address: address.clone(),
        source: error.into(),
    });
    over(config, connector)
}

fn over<C>(config: &Config, connector: C) -> kube::Result<Client>
where
    C: Service<Uri> + Clone + Send + Sync + 'static,
    C::Response: Connection + Read + Write + Send + Unpin + 'static,
    C::Future: Send + 'static,
    C::Error: StdError + Send + Sync + 'static,
{
    let tls = config.rustls_https_connector_with_connector(connector)?;
    // The deadline covers a proxy's answer and TLS too.
    let mut connector = TimeoutConnector::new(tls);
    connector.set_connect_timeout(config.connect_timeout);
    connector.set_read_timeout(config.read_timeout);
    connector.set_write_timeout(config.write_timeout);
    connector.set_reset_reader_on_write(config.reset_reader_on_write);
    let http: HttpClient<_, Body> = HttpClient::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .build(connector);
    let retry = RetryLayer::new(RetryPolicy::server_retry());
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.default_retry.then_some(retry))
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(Client::new(service, config.default_namespace.clone()))
}
