//! A type-erased [`ApiClient`], and helpers for reading its responses.

use std::error::Error;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::{Request, Response, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Limited};
use nodeplug_util::text::{printable, with_causes};
use serde_json::Value;

use super::client::ApiClient;

/// Large enough for one page of a list. The API server stores no object over 1.5 MiB.
pub(super) const MAX_RESPONSE_BYTES: usize = 64 << 20;

type BoxError = Box<dyn Error + Send + Sync>;
pub(super) type Body = UnsyncBoxBody<Bytes, BoxError>;
type ResponseFuture = BoxFuture<'static, Result<Response<Body>, BoxError>>;

/// A type-erased [`ApiClient`]. Its errors are strings that are safe to print.
#[derive(Clone)]
pub(super) struct Connection(Arc<dyn Fn(Request<Vec<u8>>) -> ResponseFuture + Send + Sync>);

impl Connection {
    pub(super) fn new(client: impl ApiClient) -> Self {
        let client = Arc::new(client);
        Self(Arc::new(move |request| {
            let client = client.clone();
            async move { Ok(client.send(request).await?.map(box_body)) }.boxed()
        }))
    }

    /// Sends a request, and returns as soon as the response headers have arrived.
    pub(super) async fn open(&self, request: Request<Vec<u8>>) -> Result<Response<Body>, String> {
        self.0(request).await.map_err(describe)
    }
}

fn box_body<B>(body: B) -> Body
where
    B: http_body::Body<Error: Into<BoxError>> + Send + 'static,
{
    body.map_frame(|frame| frame.map_data(|mut data| data.copy_to_bytes(data.remaining())))
        .map_err(Into::into)
        .boxed_unsync()
}

pub(super) async fn read_body(response: Response<Body>) -> Result<Response<Bytes>, String> {
    let (head, body) = response.into_parts();
    let limited: Body = Limited::new(body, MAX_RESPONSE_BYTES).boxed_unsync();
    let body = limited.collect().await.map_err(describe)?;
    Ok(Response::from_parts(head, body.to_bytes()))
}

/// Formats an error and its causes as one printable line.
pub(super) fn describe(error: BoxError) -> String {
    printable(&with_causes(&*error))
}

/// Returns the error message of a failed response.
pub(super) fn error_message(status: StatusCode, body: &[u8]) -> String {
    let object: Value = serde_json::from_slice(body).unwrap_or_default();
    match object["message"].as_str() {
        Some(message) => printable(message),
        // The body is not a Kubernetes Status. A proxy, for example, responds in plain text.
        None => printable(&format!(
            "{status} {}",
            String::from_utf8_lossy(body).trim()
        )),
    }
}
