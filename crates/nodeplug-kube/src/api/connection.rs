//! A type-erased [`ApiClient`], and functions that read its responses.

use std::io;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use http::{Request, Response};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use nodeplug_util::text::with_causes;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio_util::codec::{FramedRead, LinesCodec};
use tokio_util::io::StreamReader;

use super::error::Error;
use super::transport::ApiClient;

/// Large enough for a typical page of a list. The API server stores no object over 1.5 MiB.
const MAX_RESPONSE_BYTES: usize = 64 << 20;

type BoxError = Box<dyn std::error::Error + Send + Sync>;
pub(super) type Body = UnsyncBoxBody<Bytes, BoxError>;
pub(super) type Lines = BoxStream<'static, Result<String, Error>>;
type ResponseFuture = BoxFuture<'static, Result<Response<Body>, BoxError>>;

/// A type-erased [`ApiClient`].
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
    pub(super) async fn open(&self, request: Request<Vec<u8>>) -> Result<Response<Body>, Error> {
        self.0(request).await.map_err(unavailable_error)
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

pub(super) async fn read_body(body: Body) -> Result<Bytes, Error> {
    let limited: Body = Limited::new(body, MAX_RESPONSE_BYTES).boxed_unsync();
    match limited.collect().await {
        Ok(collected) => Ok(collected.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => Err(Error::too_large(MAX_RESPONSE_BYTES)),
        Err(error) => Err(unavailable_error(error)),
    }
}

/// Splits the body of a watch response into lines. Each line is one event.
pub(super) fn read_lines(body: Body) -> Lines {
    let chunks = TryStreamExt::map_err(body.into_data_stream(), io_error);
    let codec = LinesCodec::new_with_max_length(MAX_RESPONSE_BYTES);
    let lines = FramedRead::new(StreamReader::new(chunks), codec);
    lines.map_err(Error::unavailable).boxed()
}

fn io_error(error: BoxError) -> io::Error {
    io::Error::other(with_causes(&*error))
}

fn unavailable_error(error: BoxError) -> Error {
    Error::unavailable(with_causes(&*error))
}

pub(super) fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(json).map_err(Error::malformed)
}

/// Returns the error that a failed response describes.
pub(super) async fn read_error(response: Response<Body>) -> Error {
    #[derive(Deserialize)]
    struct Status {
        message: String,
    }

    let status = response.status();
    let body = read_body(response.into_body()).await.unwrap_or_default();
    let message = match parse::<Status>(&body) {
        Ok(object) => object.message,
        // The body is not a Kubernetes Status. A proxy, for example, responds in plain text.
        Err(_) => format!("{status} {}", String::from_utf8_lossy(&body).trim()),
    };
    Error::from_status(status, message.trim_end())
}
