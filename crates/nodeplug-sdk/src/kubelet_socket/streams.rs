//! Counts a plugin's open `ListAndWatch` streams, and ends them when their socket is removed or
//! replaced.
//!
//! The kubelet never reopens a stream. When it deregisters a plugin, it sends no notification, so
//! the end of the stream is the only signal. The kubelet also closes its connection when the stream
//! ends, so the stream must stay open until every other call has finished.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::stream::{BoxStream, Stream, StreamExt, TryStreamExt};
use nodeplug_wire::proto::device::device_plugin_server::DevicePlugin;
use nodeplug_wire::proto::device::{
    AllocateRequest, AllocateResponse, DevicePluginOptions, Empty, ListAndWatchResponse,
    PreStartContainerRequest, PreStartContainerResponse, PreferredAllocationRequest,
    PreferredAllocationResponse,
};
use tokio::sync::watch;
use tokio::time::timeout;
use tonic::{Request, Response, Result};

use crate::warnings::warn_if_device_list_invalid;

/// How long to wait for the kubelet to open a stream after it has accepted the plugin.
const STREAM_OPEN_DEADLINE: Duration = Duration::from_secs(10);

/// Wraps the user's plugin to count the streams and calls in flight. Every call is forwarded
/// unchanged.
pub(super) struct CountingPlugin<P> {
    plugin: Arc<P>,
    streams: watch::Sender<usize>,
    unary_call_count: watch::Sender<usize>,
}

impl<P> CountingPlugin<P> {
    /// Wraps `plugin`. Its streams end once the returned [`OpenStreams`] is dropped and no other
    /// call is in flight.
    pub(super) fn new(plugin: Arc<P>) -> (Self, OpenStreams) {
        let (streams, count) = watch::channel(0);
        let plugin = Self {
            plugin,
            streams,
            unary_call_count: watch::Sender::new(0),
        };
        (plugin, OpenStreams { count })
    }

    /// Completes once the [`OpenStreams`] has been dropped and no unary call, such as `Allocate`,
    /// is in flight.
    fn wait_until_streams_should_end(&self) -> impl Future<Output = ()> + Send + use<P> {
        let streams = self.streams.clone();
        let mut unary_call_count = self.unary_call_count.subscribe();
        async move {
            streams.closed().await;
            let _ = unary_call_count.wait_for(|&count| count == 0).await;
        }
    }
}

/// Observes the number of open streams.
pub(super) struct OpenStreams {
    count: watch::Receiver<usize>,
}

impl OpenStreams {
    /// Forgets the streams that have opened and closed so far. Call this before registering, so that
    /// such a stream is not taken for the one that the kubelet opens in response.
    pub(super) fn forget_closed(&mut self) {
        self.count.mark_unchanged();
    }

    /// Waits for a stream to open, and then until none is open. Also returns if none opens in time.
    pub(super) async fn wait_until_opened_and_closed(&mut self) {
        // If no stream opens before the deadline, the count is 0 and the second wait returns
        // immediately.
        let _ = timeout(STREAM_OPEN_DEADLINE, self.count.changed()).await;
        self.wait_until_none_open().await;
    }

    pub(super) async fn wait_until_none_open(&mut self) {
        let _ = self.count.wait_for(|&count| count == 0).await;
    }

    pub(super) fn is_any_open(&self) -> bool {
        *self.count.borrow() > 0
    }
}

/// Increments a count, and decrements it when dropped.
struct CountGuard(watch::Sender<usize>);

impl CountGuard {
    fn new(count: &watch::Sender<usize>) -> Self {
        count.send_modify(|count| *count += 1);
        Self(count.clone())
    }
}

impl Drop for CountGuard {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

/// Wraps the plugin's stream. tonic drops it when the stream ends or the kubelet cancels the call.
pub(super) struct CountedStream {
    lists: BoxStream<'static, Result<ListAndWatchResponse>>,
    _guard: CountGuard,
}

impl Stream for CountedStream {
    type Item = Result<ListAndWatchResponse>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.lists.poll_next_unpin(cx)
    }
}

#[tonic::async_trait]
impl<P: DevicePlugin> DevicePlugin for CountingPlugin<P> {
    type ListAndWatchStream = CountedStream;

    async fn list_and_watch(&self, request: Request<Empty>) -> Result<Response<CountedStream>> {
        // Create the guard first, so that a failed call counts as a stream that has ended.
        let guard = CountGuard::new(&self.streams);
        let response = self.plugin.list_and_watch(request).await?;
        Ok(response.map(|lists| CountedStream {
            lists: lists
                .inspect_ok(warn_if_device_list_invalid)
                .take_until(self.wait_until_streams_should_end())
                .boxed(),
            _guard: guard,
        }))
    }

    async fn get_device_plugin_options(
        &self,
        request: Request<Empty>,
    ) -> Result<Response<DevicePluginOptions>> {
        self.plugin.get_device_plugin_options(request).await
    }

    async fn get_preferred_allocation(
        &self,
        request: Request<PreferredAllocationRequest>,
    ) -> Result<Response<PreferredAllocationResponse>> {
        let _in_flight = CountGuard::new(&self.unary_call_count);
        self.plugin.get_preferred_allocation(request).await
    }

    async fn allocate(
        &self,
        request: Request<AllocateRequest>,
    ) -> Result<Response<AllocateResponse>> {
        let _in_flight = CountGuard::new(&self.unary_call_count);
        self.plugin.allocate(request).await
    }

    async fn pre_start_container(
        &self,
        request: Request<PreStartContainerRequest>,
    ) -> Result<Response<PreStartContainerResponse>> {
        let _in_flight = CountGuard::new(&self.unary_call_count);
        self.plugin.pre_start_container(request).await
    }
}
