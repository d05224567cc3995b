//! The trait through which any HTTP client can send nodeplug's requests to the API server.

use std::error::Error;

use http::{Request, Response};

/// Sends HTTP requests with JSON bodies to the API server.
///
/// With the default `kube` feature, `kube::Client` implements this trait. To use another version of
/// kube or any other HTTP client, implement the trait yourself and disable that feature.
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
    /// The response body. A watch response lasts for minutes, so stream it instead of buffering it.
    type Body: http_body::Body<Data: Send, Error: Into<Box<dyn Error + Send + Sync>>>
        + Send
        + 'static;

    /// Sends one request. Its URI has only a path and a query, so the implementation must add the
    /// server's address and the credentials.
    ///
    /// Send the request once, and return the response whatever its status code. The caller handles
    /// deadlines, retries and rate limiting, and cancels a request by dropping the future.
    ///
    /// # Errors
    ///
    /// Return an error only if no response was received.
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
        // kube's `request` method drops the headers of an error response, including `Retry-After`.
        let result = kube::Client::send(self, request.map(Into::into)).await;
        result.map_err(unwrap_service_error)
    }
}

/// Removes kube's wrapper from a connection error. The wrapper only adds "ServiceError: " to the
/// message, which means nothing to an operator.
#[cfg(feature = "kube")]
fn unwrap_service_error(error: kube::Error) -> Box<dyn Error + Send + Sync> {
    match error {
        kube::Error::Service(cause) => cause,
        other => Box::new(other),
    }
}
