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
use crate::transport::{ACCEPT_RETRY, Activity, Connections};

/// Past this the oldest idle connection is closed, so that idle clients can neither grow memory nor
/// lock a probe out. A connection whose request is being answered is never closed.
const MAX_CONNECTIONS: usize = 64;
/// How long a new connection is safe from that. A full backlog of idle clients then delays a probe
/// by about 0.2 s, and the kubelet gives a probe 1 s by default.
const IDLE_GRACE: Duration = Duration::from_millis(10);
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
    let mut connections = Connections::new(MAX_CONNECTIONS).grace(IDLE_GRACE);
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_RETRY).await;
            continue;
        };

        let activity = Activity::default();
        let connection = answer_one_request(stream, activity.clone(), answer.clone());
        connections.add(activity, connection).await;
    }
}

async fn answer_one_request<F>(stream: TcpStream, activity: Activity, answer: impl Fn(String) -> F)
where
    F: Future<Output = Reply>,
{
    let has_request = &AtomicBool::new(false);
    let service = service_fn(move |request| {
        has_request.store(true, Ordering::Relaxed);
        let in_flight = activity.begin_request();
        let reply = answer(request.uri().path().to_owned());
        async {
            let Reply(response) = reply.await;
            drop(in_flight);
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

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::sync::Barrier;

    use super::*;

    #[tokio::test]
    async fn idle_connections_do_not_cut_off_a_request_in_flight() {
        let listener = bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        // The handler meets the test here twice: when it has the request, and before it answers.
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

        let mut answer = String::new();
        probe.read_to_string(&mut answer).await.unwrap();
        assert!(answer.starts_with("HTTP/1.0 200"), "{answer:?}");
    }
}
