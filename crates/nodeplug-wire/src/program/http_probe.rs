//! A small HTTP server for health checks and metrics, shared by nodeplug's own programs. Not a stable API.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use http::header::CONTENT_TYPE;
use http::{HeaderValue, Response, StatusCode};
use http_body_util::Full;
use hyper::body::Bytes;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

/// Past this the oldest connection is closed, so idle clients can neither grow memory nor lock a probe out.
const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST_BYTES: usize = 16 << 10;
const CONNECTION_LIFETIME: Duration = Duration::from_secs(45);

/// An answer to a request.
#[derive(Debug)]
pub struct Reply(Response<Full<Bytes>>);

impl Reply {
    /// A plain text answer.
    pub fn text(status: u16, body: impl Into<String>) -> Self {
        let mut response = Response::new(Full::from(body.into()));
        *response.status_mut() =
            StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        Self(response).content_type("text/plain; charset=utf-8")
    }

    /// Sets another content type.
    #[must_use]
    pub fn content_type(mut self, value: &'static str) -> Self {
        self.0
            .headers_mut()
            .insert(CONTENT_TYPE, HeaderValue::from_static(value));
        self
    }
}

/// Listens on `host:port`, or as in Go on `:port` for every interface.
pub async fn bind(address: &str) -> io::Result<TcpListener> {
    let Some(Ok(port)) = address.strip_prefix(':').map(str::parse::<u16>) else {
        return TcpListener::bind(address).await;
    };
    match TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)).await {
        Ok(listener) => Ok(listener),
        Err(_) => TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).await,
    }
}

/// Answers each request by its path, whatever its method. Dropping the future closes every connection.
pub async fn serve<F>(
    listener: TcpListener,
    answer: impl Fn(String) -> F + Clone + Send + 'static,
) -> Infallible
where
    F: Future<Output = Reply> + Send + 'static,
{
    let mut connections: VecDeque<AbortOnDropHandle<_>> = VecDeque::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(crate::transport::ACCEPT_RETRY).await;
            continue;
        };
        connections.retain(|connection| !connection.is_finished());
        if connections.len() >= MAX_CONNECTIONS {
            connections.pop_front();
        }
        let answer = answer.clone();
        let service = service_fn(move |request| {
            let reply = answer(request.uri().path().to_owned());
            async { Ok::<_, Infallible>(reply.await.0) }
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .half_close(true)
            .max_buf_size(MAX_REQUEST_BYTES)
            .serve_connection(TokioIo::new(stream), service);
        connections.push_back(AbortOnDropHandle::new(tokio::spawn(tokio::time::timeout(
            CONNECTION_LIFETIME,
            connection,
        ))));
        // Lets this request be served before a flood of later connections can push it out.
        tokio::task::yield_now().await;
    }
}
