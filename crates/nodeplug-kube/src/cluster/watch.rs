//! A watch that starts again whenever it ends, within a budget.

use std::fmt::Debug;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use http::{Request, Response, StatusCode};
use kube::client::Body;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource};
use nodeplug_wire::backoff::{Backoff, jitter};
use nodeplug_wire::budget::Budget;
use nodeplug_wire::lock;
use nodeplug_wire::text::{printable, with_causes};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::throttle::{Throttle, retry_after};

const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(10);
/// The API server ends a request after this time itself, if it is still there.
const PAGE_DEADLINE: Duration = Duration::from_secs(60);
/// How often a list or a watch may start. kube starts a watch that has ended again at once, and a
/// proxy may end each one.
const STARTS: Budget = Budget::new(5, Duration::from_secs(5));

/// What kube's watcher asks of a type.
pub(crate) trait Watchable:
    Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static
{
}

impl<K> Watchable for K where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static
{
}

/// Why a watch does not run. It is `None` at first, and again once a request has been granted.
pub(crate) type Failure = tokio::sync::watch::Sender<Option<String>>;

pub(crate) struct Watch<K> {
    failure: Failure,
    events: BoxStream<'static, watcher::Result<Event<K>>>,
    backoff: Backoff,
    /// Counted apart, so that one refusal after a long outage does not cost its longest delay.
    backoff_if_forbidden: Backoff,
}

impl<K: Watchable> Watch<K> {
    pub(crate) fn new(client: Client, throttle: Throttle, config: watcher::Config) -> Self {
        let failure = Failure::default();
        let gate = Arc::new(Gate {
            failure: failure.clone(),
            client,
            throttle,
            starts: Mutex::new(STARTS),
        });
        let service = tower::service_fn(move |request| gate.clone().send(request));
        let api = Api::all(Client::new(service, "default"));
        Self {
            failure,
            events: watcher::watcher(api, config).boxed(),
            backoff: Backoff::new(FIRST_RETRY, LONGEST_RETRY),
            backoff_if_forbidden: Backoff::new(FIRST_RETRY, LONGEST_RETRY),
        }
    }

    pub(crate) fn longest_retry_if_forbidden(mut self, delay: Duration) -> Self {
        self.backoff_if_forbidden = Backoff::new(FIRST_RETRY, delay);
        self
    }

    pub(crate) fn failure(&self) -> Failure {
        self.failure.clone()
    }

    /// Unlike [`next`](Self::next), a stream may be polled beside others with no delay cut short.
    pub(crate) fn into_stream(self) -> BoxStream<'static, Event<K>> {
        stream::unfold(self, async |mut watch| Some((watch.next().await, watch))).boxed()
    }

    /// Dropping the future loses no event, but cuts the delay after a failure short.
    pub(crate) async fn next(&mut self) -> Event<K> {
        loop {
            let error = match self.events.next().await {
                // This comes before any request is made, so it is no sign of success.
                Some(Ok(Event::Init)) => return Event::Init,
                Some(Ok(event)) => {
                    self.backoff.reset();
                    self.backoff_if_forbidden.reset();
                    return event;
                }
                Some(Err(error)) => error,
                // kube's stream has no end.
                None => return std::future::pending().await,
            };
            self.record(&error);
            let delay = match status_of(&error) {
                Some(status) if status.code == StatusCode::FORBIDDEN => {
                    self.backoff_if_forbidden.next_delay()
                }
                _ => self.backoff.next_delay(),
            };
            sleep(jitter(delay, &mut fastrand::Rng::new())).await;
        }
    }

    fn record(&self, error: &watcher::Error) {
        let reason = match status_of(error) {
            // A version that has expired leads to a new list, as a matter of course.
            Some(status) if status.code == StatusCode::GONE => return,
            Some(status) => printable(&status.message),
            None => with_causes(error),
        };
        let failure = format!("cannot watch {}: {reason}", K::plural(&()));
        tracing::debug!("{failure}");
        self.failure.send_replace(Some(failure));
    }
}

fn status_of(error: &watcher::Error) -> Option<&kube::core::Status> {
    match error {
        watcher::Error::InitialListFailed(kube::Error::Api(status))
        | watcher::Error::WatchStartFailed(kube::Error::Api(status))
        | watcher::Error::WatchFailed(kube::Error::Api(status))
        | watcher::Error::WatchError(status) => Some(status),
        _ => None,
    }
}

/// Lies under kube's watcher, which shows neither its requests nor the headers of an error.
struct Gate {
    failure: Failure,
    client: Client,
    throttle: Throttle,
    starts: Mutex<Budget>,
}

impl Gate {
    async fn send(self: Arc<Self>, request: Request<Body>) -> kube::Result<Response<Body>> {
        let query = request.uri().query().unwrap_or_default();
        let has_parameter = |start: &str| query.split('&').any(|pair| pair.starts_with(start));
        let is_watch = has_parameter("watch=");
        if !has_parameter("continue=") {
            sleep_until(self.reserve_start()).await;
        }
        self.throttle.wait().await;

        let response = if is_watch {
            self.client.send(request).await?
        } else {
            // kube has a deadline for a watch, and none for a list.
            let page = timeout(PAGE_DEADLINE, self.read_page(request)).await;
            page.map_err(|elapsed| kube::Error::Service(elapsed.into()))??
        };
        if response.status().is_success() {
            self.failure.send_replace(None);
        } else if response.status() == StatusCode::TOO_MANY_REQUESTS {
            self.throttle.hold_for(retry_after(response.headers()));
        }
        Ok(response)
    }

    async fn read_page(&self, request: Request<Body>) -> kube::Result<Response<Body>> {
        let (head, body) = self.client.send(request).await?.into_parts();
        Ok(Response::from_parts(
            head,
            body.collect_bytes().await?.into(),
        ))
    }

    fn reserve_start(&self) -> Instant {
        let now = Instant::now().into_std();
        let mut starts = lock(&self.starts);
        let allowed_at = starts.available_at(now);
        starts.spend(1, now);
        allowed_at.into()
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use k8s_openapi::api::core::v1::Node;

    use super::*;

    const EMPTY_LIST: &str = r#"{"metadata": {"resourceVersion": "1"}, "items": []}"#;

    /// The times of the requests in a minute, against a server that gives each watch this answer.
    async fn requests_if_watches_get(status: u16, body: &'static str) -> Vec<Duration> {
        let start = Instant::now();
        let times = Arc::new(Mutex::new(Vec::new()));
        let recorded = times.clone();
        let server = tower::service_fn(move |request: Request<Body>| {
            lock(&recorded).push(start.elapsed());
            let is_watch = request.uri().to_string().contains("watch=true");
            let (status, body) = if is_watch {
                (status, body)
            } else {
                (200, EMPTY_LIST)
            };
            let response = Response::builder().status(status).header("Retry-After", 30);
            let response = response.body(Body::from(body.as_bytes().to_vec()));
            async { Ok::<_, Infallible>(response.unwrap()) }
        });

        let client = Client::new(server, "default");
        let mut watch = Watch::<Node>::new(client, Throttle::default(), Default::default());
        let following = async {
            loop {
                watch.next().await;
            }
        };
        timeout(Duration::from_secs(59), following)
            .await
            .unwrap_err();
        lock(&times).clone()
    }

    #[tokio::test(start_paused = true)]
    async fn a_watch_that_is_closed_at_once_starts_again_within_the_budget() {
        assert_eq!(requests_if_watches_get(200, "").await.len(), 5 + 11);
    }

    #[tokio::test(start_paused = true)]
    async fn a_watch_that_expires_at_once_lists_again_within_the_budget() {
        let expired = r#"{"type": "ERROR", "object": {"code": 410, "message": "too old"}}"#;
        assert_eq!(requests_if_watches_get(200, expired).await.len(), 5 + 11);
    }

    #[tokio::test(start_paused = true)]
    async fn a_list_that_gets_no_answer_fails_at_its_deadline() {
        let never = |_| std::future::pending::<Result<Response<Body>, Infallible>>();
        let client = Client::new(tower::service_fn(never), "default");
        let watch = Watch::<Node>::new(client, Throttle::default(), Default::default());
        let failure = watch.failure();

        timeout(2 * PAGE_DEADLINE, watch.into_stream().count())
            .await
            .unwrap_err();

        assert!(failure.borrow().as_ref().unwrap().contains("deadline"));
    }

    #[tokio::test(start_paused = true)]
    async fn a_watch_keeps_retry_after_in_full() {
        let times = requests_if_watches_get(429, "slow down").await;
        let seconds: Vec<_> = times.iter().map(Duration::as_secs).collect();
        assert_eq!(seconds, [0, 0, 30]);
    }
}
