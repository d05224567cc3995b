//! The task that reads one instance's `ListAndWatch` stream, and stores each device list in the
//! inventory.
//!
//! The kubelet never reopens a stream that has ended. This task does, for as long as the instance
//! is registered.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use nodeplug_util::FileId;
use nodeplug_util::backoff::{Backoff, jitter};
use nodeplug_util::text::with_causes;
use nodeplug_wire::client::Detail;
use nodeplug_wire::client::limits::MAX_DEVICES;
use nodeplug_wire::proto::device::ListAndWatchResponse;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::endpoint::Endpoint;
use super::inventory::SharedInventory;
use super::resource::DeviceList;
use crate::model::{FailureKind, HandlerError};
use crate::plugin::{CallError, Plugin};
use crate::runtime::may_log;

/// How long to wait for a stream's first device list. A timeout is not a failure: some plugins send
/// no list while they have no devices, or before `Register` has returned.
const FIRST_LIST_WAIT: Duration = Duration::from_secs(1);
const FIRST_REOPEN_DELAY: Duration = Duration::from_millis(2);
const LONGEST_REOPEN_DELAY: Duration = Duration::from_secs(2);

/// Starts the task, and waits briefly for the first device list, so that the devices are in the
/// inventory by the time the plugin is reported as registered.
///
/// Returns an error if `ListAndWatch` fails during that wait.
pub(super) async fn start(
    inventory: Arc<SharedInventory>,
    endpoint: Endpoint,
) -> Result<AbortOnDropHandle<()>, HandlerError> {
    // When the registration is a retry, wait longer. An invalid list that arrives after this wait
    // causes the plugin to be deregistered, and the host then retries the registration. With a
    // fixed wait, a plugin that is slow to send an invalid list would repeat that cycle forever.
    let wait = if endpoint.plugin().is_retry() {
        endpoint.plugin().call_deadline(0)
    } else {
        FIRST_LIST_WAIT
    };
    let (last_error, mut last_error_rx) = watch::channel(None);
    let reader = StreamReader {
        inventory,
        endpoint,
        last_error: last_error.clone(),
    };
    let task = AbortOnDropHandle::new(tokio::spawn(reader.run()));

    let _ = timeout(wait, last_error_rx.changed()).await;
    match last_error.send_replace(None) {
        Some(error) => Err(error),
        None => Ok(task),
    }
}

/// The state of the task. Dropping it removes the instance's device list from the inventory.
struct StreamReader {
    inventory: Arc<SharedInventory>,
    endpoint: Endpoint,
    /// Set at each failure, and cleared at each device list. Only [`start`] receives from it, while
    /// it waits for the first list.
    last_error: watch::Sender<Option<HandlerError>>,
}

impl StreamReader {
    async fn run(mut self) {
        let mut backoff = Backoff::new(FIRST_REOPEN_DELAY, LONGEST_REOPEN_DELAY);
        let mut rng = fastrand::Rng::new();
        loop {
            let opened_at = Instant::now();
            // If the stream ends without an error, its list stays in place while it is reopened.
            if let Err(error) = self.read_stream().await {
                let error = to_handler_error(error);
                let is_refusal = error.kind == FailureKind::Refused;
                let reason = with_causes(&error);
                self.remove_list();
                self.report_failure(error, &reason);
                if is_refusal {
                    self.endpoint.plugin().revoke(reason);
                    return;
                }
            }
            if opened_at.elapsed() > LONGEST_REOPEN_DELAY {
                backoff.reset();
            }
            sleep(jitter(backoff.next_delay(), &mut rng)).await;
        }
    }

    /// Reads one stream until it ends, or until another process has taken over the endpoint.
    async fn read_stream(&mut self) -> Result<(), CallError> {
        let plugin = self.endpoint.plugin().clone();
        let file_id = plugin.connect_endpoint().await?.file_id();
        if file_id != self.endpoint.file_id() {
            // The new process may support different optional calls.
            self.endpoint = Endpoint::connect(&plugin).await?;
        }
        tokio::select! {
            result = self.read_to_end() => result,
            () = wait_for_endpoint_replacement(&plugin, file_id) => Ok(()),
        }
    }

    /// Opens one stream, and stores its device lists until it ends.
    async fn read_to_end(&self) -> Result<(), CallError> {
        let mut opening = pin!(self.endpoint.list_and_watch());
        let (first_list, mut later_lists) = match timeout(FIRST_LIST_WAIT, &mut opening).await {
            Ok(opened) => opened?,
            Err(_) => {
                // The new stream may never send a list. Remove the previous stream's list, so that
                // it does not stay in the inventory indefinitely.
                self.remove_list();
                opening.await?
            }
        };
        self.set_list(first_list);
        while let Some(list) = later_lists
            .next()
            .await
            .map_err(CallError::from_client_error)?
        {
            self.set_list(list);
        }
        Ok(())
    }

    fn set_list(&self, list: ListAndWatchResponse) {
        let list = DeviceList::from(list);
        self.inventory
            .edit(|inventory| inventory.set_list(&self.endpoint, list, Instant::now()));
        self.last_error.send_replace(None);
    }

    fn remove_list(&self) {
        self.inventory
            .edit(|inventory| inventory.remove_list(&self.endpoint, Instant::now()));
    }

    /// Passes a failure to [`start`] if it is still waiting. Otherwise logs the failure, but only
    /// the first of several consecutive failures.
    fn report_failure(&self, error: HandlerError, reason: &str) {
        let previous = self.last_error.send_replace(Some(error));
        if previous.is_none() && self.last_error.is_closed() && may_log(self.endpoint.resource()) {
            tracing::warn!(
                name = self.endpoint.resource(),
                error = reason,
                "the plugin's devices are offline"
            );
        }
    }
}

impl Drop for StreamReader {
    fn drop(&mut self) {
        self.remove_list();
    }
}

async fn wait_for_endpoint_replacement(plugin: &Plugin, file_id: FileId) {
    match plugin.separate_endpoint() {
        Some(endpoint) => endpoint.wait_for_different_file(Some(file_id)).await,
        None => pending().await,
    }
}

fn to_handler_error(error: CallError) -> HandlerError {
    // A retry would get the same list, so refuse the plugin immediately.
    if error.detail() == Detail::TooLarge {
        return HandlerError::refused(format!(
            "ListAndWatch: the device list is over the limit of 16 MiB or {MAX_DEVICES} devices; \
             use fewer devices or shorter IDs"
        ));
    }
    HandlerError::from_call_error(error)
}
