//! Counts a plugin's open `ListAndWatch` streams.
//!
//! The kubelet does not open a stream again once it has ended, and does not say that it has dropped
//! the plugin. The end of the stream is the only sign of that.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::stream::{BoxStream, Stream, StreamExt};
use nodeplug_wire::proto::device::device_plugin_server::DevicePlugin;
use nodeplug_wire::proto::device::{
    AllocateRequest, AllocateResponse, DevicePluginOptions, Empty, ListAndWatchResponse,
    PreStartContainerRequest, PreStartContainerResponse, PreferredAllocationRequest,
    PreferredAllocationResponse,
};
use tokio::sync::watch;
use tokio::time::timeout;
use tonic::{Request, Response, Result};

/// How long a kubelet that has accepted the plugin gets to open a stream.
const OPEN_DEADLINE: Duration = Duration::from_secs(10);

/// The author's plugin, with a count of its open streams. Every call is passed on unchanged.
pub(super) struct CountingPlugin<P> {
    plugin: Arc<P>,
    count: watch::Sender<usize>,
}

impl<P> CountingPlugin<P> {
    pub(super) fn new(plugin: Arc<P>) -> Self {
        Self {
            plugin,
            count: watch::Sender::new(0),
        }
    }

    pub(super) fn open_streams(&self) -> OpenStreams {
        OpenStreams {
            count: self.count.subscribe(),
        }
    }
}

/// The reading side of the count.
pub(super) struct OpenStreams {
    count: watch::Receiver<usize>,
}

impl OpenStreams {
    /// Waits for a stream to open, and then until none is open. Also returns if none opens in time.
    pub(super) async fn ended(&mut self) {
        // If the deadline passes with no stream, the count is 0 and the second wait ends at once.
        let _ = timeout(OPEN_DEADLINE, self.count.changed()).await;
        let _ = self.count.wait_for(|&count| count == 0).await;
    }
}

/// Counts as one open stream until it is dropped.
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

/// The author's stream. tonic drops it when it ends, and when the kubelet cancels the call.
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
        // The guard comes first, so that a call which fails counts as a stream that has ended.
        let guard = CountGuard::new(&self.count);
        let response = self.plugin.list_and_watch(request).await?;
        Ok(response.map(|lists| CountedStream {
            lists: lists.boxed(),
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
        self.plugin.get_preferred_allocation(request).await
    }

    async fn allocate(
        &self,
        request: Request<AllocateRequest>,
    ) -> Result<Response<AllocateResponse>> {
        self.plugin.allocate(request).await
    }

    async fn pre_start_container(
        &self,
        request: Request<PreStartContainerRequest>,
    ) -> Result<Response<PreStartContainerResponse>> {
        self.plugin.pre_start_container(request).await
    }
}
