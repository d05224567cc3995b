//! The client, which applies the deadlines and the rate limit to every request.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, DATE};
use http::{HeaderMap, Method, Request, Response, StatusCode};
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};

use super::connection::{Body, Connection, parse, read_body, read_error};
use super::error::{Error, ErrorKind};
use super::list::Pages;
use super::paths;
use super::rate_limit::RateLimit;
use super::throttle::{LONGEST_DELAY, Throttle, parse_retry_after};
use super::transport::ApiClient;
use super::watch::{Selection, Watch};
use crate::objects::{Version, minor_version};

const DEFAULT_DEADLINE: Duration = Duration::from_secs(10);
const DEFAULT_THROTTLE_DEADLINE: Duration = Duration::from_secs(120);
/// The delay before the first retry after a 503 or a 504. It doubles with each retry.
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(100);

/// A client for the API server. Clones share the connection and the limits.
///
/// After a 429 response, the client and all of its clones send nothing until the `Retry-After`
/// delay has passed. By default a request fails with [`ErrorKind::Throttled`] during that pause,
/// and no request is ever sent twice. That suits a caller that paces and retries its own requests.
/// Any other caller should use [`rate_limited`](Self::rate_limited).
///
/// Dropping the future of a request cancels it. A write may still take effect.
#[derive(Clone)]
pub struct Client {
    connection: Connection,
    throttle: Throttle,
    rate_limit: Option<RateLimit>,
    in_flight_slots: Option<Arc<Semaphore>>,
    deadline: Duration,
    throttle_deadline: Duration,
    throttle_cutoff: Option<Instant>,
    max_retries: u8,
    /// The `Date` header of the first response that had one, and when that response arrived.
    server_time_sample: Arc<OnceLock<(Timestamp, Instant)>>,
}

/// Settings.
impl Client {
    /// Creates a client that sends its requests through `transport`.
    pub fn new(transport: impl ApiClient) -> Self {
        Self {
            connection: Connection::new(transport),
            throttle: Throttle::default(),
            rate_limit: None,
            in_flight_slots: None,
            deadline: DEFAULT_DEADLINE,
            throttle_deadline: DEFAULT_THROTTLE_DEADLINE,
            throttle_cutoff: None,
            max_retries: 0,
            server_time_sample: Arc::default(),
        }
    }

    /// Sets how long a request may take once it has been sent. The default is 10 s.
    #[must_use]
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.deadline = deadline;
        self
    }

    /// Limits the client to `per_second` requests a second, with bursts of twice that number.
    /// Requests over the limit wait in a queue. A rate-limited client also retries a request that
    /// gets a 429, once the `Retry-After` delay has passed.
    #[must_use]
    pub fn rate_limited(mut self, per_second: u32) -> Self {
        self.rate_limit = Some(RateLimit::per_second(per_second));
        self
    }

    /// Sets how long a rate-limited request may wait because of 429 responses before it fails. The
    /// default is 2 minutes.
    #[must_use]
    pub fn throttle_deadline(mut self, deadline: Duration) -> Self {
        self.throttle_deadline = deadline.min(LONGEST_DELAY);
        self
    }

    /// Sets the latest time until which a rate-limited request may wait because of 429 responses.
    /// This is for a caller whose requests share one deadline.
    #[must_use]
    pub fn throttle_cutoff(mut self, time: Instant) -> Self {
        self.throttle_cutoff = Some(time);
        self
    }

    /// Sends a GET or a DELETE again, up to `retries` times, if it gets a 503 or a 504. The delay
    /// starts at 100 ms and doubles each time. By default, `retries` is 0.
    #[must_use]
    pub fn retry_when_unavailable(mut self, retries: u8) -> Self {
        self.max_retries = retries;
        self
    }

    /// Limits the number of concurrent requests, not counting open watches. Over HTTP/1.1, each
    /// request takes a connection of its own. By default there is no limit.
    #[must_use]
    pub fn max_in_flight(mut self, requests: u16) -> Self {
        self.in_flight_slots = Some(Arc::new(Semaphore::new(requests.max(1).into())));
        self
    }
}

/// Requests.
impl Client {
    /// Reads the object at `path`, or returns `None` if it does not exist.
    ///
    /// # Errors
    ///
    /// Returns an error if the request fails, or if the response cannot be parsed as a `T`.
    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>, Error> {
        let body = self.get_bytes(path).await?;
        body.as_deref().map(parse).transpose()
    }

    /// Reads the object `name` in a collection, or returns `None` if it does not exist. The name is
    /// percent-encoded, so it may be any text, such as a user's input.
    ///
    /// # Errors
    ///
    /// Returns the errors of [`get`](Self::get), with the object named in the message.
    pub async fn get_named<T: DeserializeOwned>(
        &self,
        collection: &str,
        name: &str,
    ) -> Result<Option<T>, Error> {
        // No object can have one of these names, and the URL would refer to the collection or to
        // its parent instead.
        if matches!(name, "" | "." | "..") {
            return Ok(None);
        }
        let result = self.get(&paths::object(collection, name)).await;
        result.map_err(|error| {
            error.context(format!("read {}/{name}", paths::resource_name(collection)))
        })
    }

    /// Reads a raw response body, such as a log. Returns `None` for "404 Not Found".
    ///
    /// # Errors
    ///
    /// Returns an error if the request fails, or if the body is larger than 64 MiB.
    pub async fn get_bytes(&self, path: &str) -> Result<Option<Bytes>, Error> {
        none_if_not_found(self.request(Method::GET, path, None).await)
    }

    /// Lists the collection at `path`, which may include a selector. No request is sent until
    /// [`Pages::next`] is called.
    pub fn list<T: DeserializeOwned>(&self, path: &str) -> Pages<T> {
        Pages::new(self.clone(), path)
    }

    /// Lists and then watches the selected objects. No request is sent until [`Watch::next`] is
    /// called.
    pub fn watch<T>(&self, selection: Selection) -> Watch<T>
    where
        T: DeserializeOwned + Send + 'static,
    {
        Watch::new(self.clone(), selection)
    }

    /// Sends a request with any method, and returns the object in the response, or `None` for
    /// "404 Not Found". The objects are plain JSON, so that a write can preserve unknown fields.
    ///
    /// The body of a PATCH is sent as a JSON patch if it is an array, and as a merge patch
    /// otherwise.
    ///
    /// # Errors
    ///
    /// Returns an error if the request fails, or if the response is not a Kubernetes object.
    pub async fn send(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Option<Value>, Error> {
        let Some(response) = none_if_not_found(self.request(method, path, body).await)? else {
            return Ok(None);
        };
        let object = parse(&response)?;
        if !is_kubernetes_object(&object) {
            return Err(Error::malformed("it is not a Kubernetes object"));
        }
        Ok(Some(object))
    }

    /// Reads the minor version of the API server, such as 34 for 1.34.
    ///
    /// # Errors
    ///
    /// Returns an error if the request fails, or if the version is not of the form 1.x.
    pub async fn server_minor_version(&self) -> Result<u32, Error> {
        let with_context = |error: Error| error.context("read the server's version");
        let version = self.get::<Version>("/version").await;
        let version = version
            .map_err(with_context)?
            .unwrap_or_default()
            .git_version;
        minor_version(&version).ok_or_else(|| {
            with_context(Error::unavailable(format!(
                "{version:?} is not of the form 1.x"
            )))
        })
    }

    /// Returns the current time by the API server's clock, to within a second. Until the first
    /// response, it returns the local time, which may be wrong.
    pub fn server_time(&self) -> Timestamp {
        match self.server_time_sample.get() {
            Some(&(reported, received_at)) => reported
                .checked_add(received_at.elapsed())
                .unwrap_or(reported),
            None => Timestamp::now(),
        }
    }
}

impl Client {
    /// Returns whether a request could be sent now without delaying any other request.
    pub(crate) fn has_spare_budget(&self) -> bool {
        self.throttle.remaining().is_none()
            && self.rate_limit.as_ref().is_none_or(RateLimit::is_idle)
    }

    pub(crate) fn throttle(&self) -> &Throttle {
        &self.throttle
    }

    /// Sends a request, subject to the rate limit and the retry settings. Returns the body of a
    /// successful response.
    pub(super) async fn request(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Bytes, Error> {
        let is_idempotent = matches!(method, Method::GET | Method::DELETE);
        let mut retries_left = if is_idempotent { self.max_retries } else { 0 };
        let mut delay = FIRST_RETRY_DELAY;
        loop {
            match self.request_rate_limited(method.clone(), path, body).await {
                Err(error) if retries_left > 0 && is_brief_outage(&error) => sleep(delay).await,
                result => return result,
            }
            retries_left -= 1;
            delay = delay.saturating_mul(2);
        }
    }

    async fn request_rate_limited(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Bytes, Error> {
        let Some(rate_limit) = &self.rate_limit else {
            return self.request_once(method, path, body).await;
        };
        let deadline = Instant::now() + self.throttle_deadline;
        let deadline = deadline.min(self.throttle_cutoff.unwrap_or(deadline));
        loop {
            rate_limit.acquire(&self.throttle, deadline).await?;
            match self.request_once(method.clone(), path, body).await {
                Err(error) if error.kind() == ErrorKind::Throttled && Instant::now() < deadline => {
                }
                result => return result,
            }
        }
    }

    async fn request_once(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Bytes, Error> {
        let _slot = match &self.in_flight_slots {
            // The semaphore is never closed.
            Some(slots) => slots.acquire().await.ok(),
            None => None,
        };
        self.within_deadline(async {
            let response = self.open(method, path, body).await?;
            read_body(response.into_body()).await
        })
        .await
    }

    /// Sends a GET request, and returns the body as a stream. The deadline covers only the headers.
    pub(super) async fn open_stream(&self, path: &str) -> Result<Body, Error> {
        let response = self.within_deadline(self.open(Method::GET, path, None));
        Ok(response.await?.into_body())
    }

    async fn within_deadline<T>(
        &self,
        request: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let deadline = self.deadline;
        timeout(deadline, request).await.unwrap_or_else(|_| {
            Err(Error::unavailable(format!(
                "no response within the deadline of {deadline:?}"
            )))
        })
    }

    /// Sends one request, and returns as soon as the headers of a successful response have arrived.
    async fn open(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Response<Body>, Error> {
        if let Some(remaining) = self.throttle.remaining() {
            return Err(Error::throttled(remaining));
        }
        let request = build_request(method, path, body)?;
        let response = self.connection.open(request).await?;
        self.record_server_time(response.headers());

        match response.status() {
            status if status.is_success() => Ok(response),
            StatusCode::TOO_MANY_REQUESTS => {
                let pause = self
                    .throttle
                    .pause_for(parse_retry_after(response.headers()));
                // Read the body anyway, so that the connection can be reused.
                read_error(response).await;
                Err(Error::throttled(pause))
            }
            _ => Err(read_error(response).await),
        }
    }

    fn record_server_time(&self, headers: &HeaderMap) {
        if self.server_time_sample.get().is_none()
            && let Some(date) = headers.get(DATE)
            && let Ok(time) = DateTimeParser::new().parse_timestamp(date)
        {
            self.server_time_sample
                .get_or_init(|| (time, Instant::now()));
        }
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client")
            .field("deadline", &self.deadline)
            .finish_non_exhaustive()
    }
}

fn build_request(
    method: Method,
    path: &str,
    body: Option<&Value>,
) -> Result<Request<Vec<u8>>, Error> {
    let content_type = match method {
        Method::PATCH if body.is_some_and(Value::is_array) => "application/json-patch+json",
        Method::PATCH => "application/merge-patch+json",
        _ => "application/json",
    };
    Request::builder()
        .method(method)
        .uri(path)
        .header(CONTENT_TYPE, content_type)
        .body(body.map(Value::to_string).unwrap_or_default().into_bytes())
        .map_err(Error::unavailable)
}

/// Returns whether the error is one that a restart of the API server, or of a proxy, causes.
fn is_brief_outage(error: &Error) -> bool {
    matches!(
        error.status(),
        Some(StatusCode::SERVICE_UNAVAILABLE | StatusCode::GATEWAY_TIMEOUT)
    )
}

fn none_if_not_found(result: Result<Bytes, Error>) -> Result<Option<Bytes>, Error> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// Returns whether `metadata` is a map, and `metadata.annotations` and `spec` are maps or absent.
/// The publisher edits an object by indexing into these fields, which would panic if they had any
/// other type.
fn is_kubernetes_object(object: &Value) -> bool {
    let is_map_or_absent = |value: &Value| value.is_object() || value.is_null();
    object["metadata"].is_object()
        && is_map_or_absent(&object["metadata"]["annotations"])
        && is_map_or_absent(&object["spec"])
}
