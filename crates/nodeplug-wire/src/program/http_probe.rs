//! A small HTTP server for health checks and metrics.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use http::header::CONTENT_TYPE;
use http::{HeaderValue, Response, StatusCode};
use http_body_util::Full;
use hyper::body::Bytes;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

pub use super::tcp::bind;
use crate::transport::ACCEPT_RETRY;

/// Past this the oldest connection is closed, so that idle clients can neither grow memory nor lock
/// a probe out.
const MAX_CONNECTIONS: usize = 64;
/// Bounds the memory of one connection. A probe's request has a few hundred bytes.
const MAX_REQUEST_BYTES: usize = 16 << 10;
/// How long a client has to send its request. The answer has deadlines of its own.
const REQUEST_DEADLINE: Duration = Duration::from_secs(45);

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

/// Answers each request by its path, whatever its method.
///
/// Dropping the future closes every connection.
pub async fn serve<F>(
    listener: TcpListener,
    answer: impl Fn(String) -> F + Clone + Send + 'static,
) -> Infallible
where
    F: Future<Output = Reply> + Send + 'static,
{
    let mut connections: VecDeque<AbortOnDropHandle<()>> = VecDeque::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_RETRY).await;
            continue;
        };

        connections.retain(|connection| !connection.is_finished());
        if connections.len() >= MAX_CONNECTIONS {
            // Dropping the handle closes the connection.
            connections.pop_front();
        }
        let task = tokio::spawn(answer_one_request(stream, answer.clone()));
        connections.push_back(AbortOnDropHandle::new(task));

        // This lets the request be served before a flood of later connections can push it out.
        tokio::task::yield_now().await;
    }
}

async fn answer_one_request<F>(stream: TcpStream, answer: impl Fn(String) -> F)
where
    F: Future<Output = Reply>,
{
    let has_request = &AtomicBool::new(false);
    let service = service_fn(move |request| {
        has_request.store(true, Ordering::Relaxed);
        let reply = answer(request.uri().path().to_owned());
        async {
            let Reply(response) = reply.await;
            Ok::<_, Infallible>(response)
        }
    });
    let connection = http1::Builder::new()
        .keep_alive(false)
        // A client such as `nc` closes its side as soon as it has sent the request.
        .half_close(true)
        .max_buf_size(MAX_REQUEST_BYTES)
        .serve_connection(TokioIo::new(stream), service);

    // A client that is slow or malformed only loses its connection.
    let mut connection = pin!(connection);
    let is_late = timeout(REQUEST_DEADLINE, &mut connection).await.is_err();
    if is_late && has_request.load(Ordering::Relaxed) {
        let _ = connection.await;
    }
}
