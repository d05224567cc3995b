//! A small HTTP server for health checks and metrics.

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

pub use super::tcp::bind;
use crate::{ACCEPT_RETRY_DELAY, Activity, Connections};

/// The maximum number of open connections. At the limit, the oldest idle connection is closed, so
/// that idle clients can neither increase memory use nor lock out a probe. A connection with a
/// request in flight is never closed.
const MAX_CONNECTIONS: usize = 64;
/// How long a new connection is protected from being closed as idle. With this value, a full
/// backlog of idle clients delays a probe by about 0.2 s. The kubelet's default probe timeout is
/// 1 s.
const IDLE_GRACE: Duration = Duration::from_millis(10);
/// Limits the memory that one connection can use. A probe's request is a few hundred bytes long.
const MAX_REQUEST_BYTES: usize = 16 << 10;
/// How long a client has to send its request. This does not limit the time to respond, since the
/// handler has its own deadlines.
const REQUEST_DEADLINE: Duration = Duration::from_secs(45);

/// An HTTP response.
#[derive(Debug)]
pub struct Reply(Response<Full<Bytes>>);

impl Reply {
    /// Creates a plain text response.
    pub fn text(status: u16, body: impl Into<String>) -> Self {
        let mut response = Response::new(Full::from(body.into()));
        *response.status_mut() =
            StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        Self(response).content_type("text/plain; charset=utf-8")
    }

    /// Overrides the content type.
    #[must_use]
    pub fn content_type(mut self, value: &'static str) -> Self {
        self.0
            .headers_mut()
            .insert(CONTENT_TYPE, HeaderValue::from_static(value));
        self
    }
}

/// Serves HTTP on `listener`. `handler` receives the path of each request, and the request's method
/// is ignored.
///
/// Dropping the future closes every connection.
pub async fn serve<F>(
    listener: TcpListener,
    handler: impl Fn(String) -> F + Clone + Send + 'static,
) -> Infallible
where
    F: Future<Output = Reply> + Send + 'static,
{
    let mut connections = Connections::new(MAX_CONNECTIONS).idle_grace(IDLE_GRACE);
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };

        let activity = Activity::default();
        let connection = serve_one_request(stream, activity.clone(), handler.clone());
        connections.add(activity, connection).await;
    }
}

async fn serve_one_request<F>(stream: TcpStream, activity: Activity, handler: impl Fn(String) -> F)
where
    F: Future<Output = Reply>,
{
    let has_request = &AtomicBool::new(false);
    let service = service_fn(move |request| {
        has_request.store(true, Ordering::Relaxed);
        let in_flight = activity.begin_request();
        let reply = handler(request.uri().path().to_owned());
        async {
            let Reply(response) = reply.await;
            drop(in_flight);
            Ok::<_, Infallible>(response)
        }
    });
    let connection = http1::Builder::new()
        .keep_alive(false)
        // A client such as `nc` shuts down its write side as soon as it has sent the request.
        .half_close(true)
        .max_buf_size(MAX_REQUEST_BYTES)
        .serve_connection(TokioIo::new(stream), service);

    // Errors are ignored, since a slow client or a malformed request affects only its own
    // connection.
    let mut connection = pin!(connection);
    let timed_out = timeout(REQUEST_DEADLINE, &mut connection).await.is_err();
    if timed_out && has_request.load(Ordering::Relaxed) {
        let _ = connection.await;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::sync::Barrier;

    use super::*;

    #[tokio::test]
    async fn idle_connections_do_not_evict_a_request_in_flight() {
        let listener = bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        // The handler and the test wait on this barrier twice: once when the handler has received
        // the request, and once before it responds.
        let barrier = Arc::new(Barrier::new(2));
        let handlers_barrier = barrier.clone();
        tokio::spawn(serve(listener, move |_| {
            let barrier = handlers_barrier.clone();
            async move {
                barrier.wait().await;
                barrier.wait().await;
                Reply::text(200, "ok")
            }
        }));
        let mut probe = TcpStream::connect(address).await.unwrap();
        probe.write_all(b"GET / HTTP/1.0\r\n\r\n").await.unwrap();
        barrier.wait().await;

        let mut idle = Vec::new();
        for _ in 0..2 * MAX_CONNECTIONS {
            idle.push(TcpStream::connect(address).await.unwrap());
        }
        let oldest_is_closed = timeout(REQUEST_DEADLINE / 2, idle[0].read_u8()).await;
        oldest_is_closed.unwrap().unwrap_err();
        barrier.wait().await;

        let mut response = String::new();
        probe.read_to_string(&mut response).await.unwrap();
        assert!(response.starts_with("HTTP/1.0 200"), "{response:?}");
    }
}
