//! The way to the API server, which any HTTP client can give.

use std::error::Error;

use http::{Request, Response};

/// Carries JSON over HTTP to the API server.
///
/// With the default feature `kube`, a `kube::Client` is one. Implement it for another version of
/// kube, or for any HTTP client, and turn that feature off.
///
/// ```
/// use std::error::Error;
///
/// use http_body_util::Full;
/// use hyper::body::{Bytes, Incoming};
/// use hyper_util::client::legacy::{Client, connect::HttpConnector};
/// use nodeplug_kube::{ApiClient, http};
///
/// /// Reaches the API server through `kubectl proxy`, which adds the credentials.
/// struct Proxy(Client<HttpConnector, Full<Bytes>>);
///
/// impl ApiClient for Proxy {
///     type Body = Incoming;
///
///     async fn send(
///         &self,
///         mut request: http::Request<Vec<u8>>,
///     ) -> Result<http::Response<Incoming>, Box<dyn Error + Send + Sync>> {
///         *request.uri_mut() = format!("http://127.0.0.1:8001{}", request.uri()).parse()?;
///         Ok(self.0.request(request.map(Full::from)).await?)
///     }
/// }
/// ```
pub trait ApiClient: Send + Sync + 'static {
    /// The body of an answer. That of a watch lasts for minutes, so pass it on as it comes.
    type Body: http_body::Body<Data: Send, Error: Into<Box<dyn Error + Send + Sync>>>
        + Send
        + 'static;

    /// Sends one request, whose URI is a path and a query. Add the server and the credentials.
    ///
    /// Send it once, and return the answer whatever its status: the caller has the deadlines, the
    /// retries and the budget of requests. It drops the future to give a request up.
    ///
    /// # Errors
    ///
    /// Fail only if there is no answer.
    fn send(
        &self,
        request: Request<Vec<u8>>,
    ) -> impl Future<Output = Result<Response<Self::Body>, Box<dyn Error + Send + Sync>>> + Send;
}

#[cfg(feature = "kube")]
impl ApiClient for kube::Client {
    type Body = kube::client::Body;

    async fn send(
        &self,
        request: Request<Vec<u8>>,
    ) -> Result<Response<Self::Body>, Box<dyn Error + Send + Sync>> {
        // kube's `request` would drop the headers of an error, and with them `Retry-After`.
        Ok(kube::Client::send(self, request.map(Into::into)).await?)
    }
}
