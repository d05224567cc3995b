//! One plugin instance: its registration, and its stream of device lists.

use std::time::Duration;

use nodeplug_wire::backoff::{Backoff, jitter};
use nodeplug_wire::client::{self, Client, ErrorKind};
use nodeplug_wire::proto::device::DevicePluginOptions;
use nodeplug_wire::rules;
use nodeplug_wire::text::with_causes;
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::Manager;
use super::resource::DeviceList;
use crate::model::{CallError, Cause};
use crate::{Handler, HandlerError, Plugin, Reason};

/// Some plugins send no list while they have no device, or before `Register` has returned.
const FIRST_LIST_WAIT: Duration = Duration::from_secs(1);
const FIRST_REOPEN: Duration = Duration::from_millis(2);
const LONGEST_REOPEN: Duration = Duration::from_secs(2);

/// How to call one instance.
#[derive(Debug, Clone)]
pub(super) struct Endpoint {
    plugin: Plugin,
    pub(super) options: DevicePluginOptions,
}

impl Endpoint {
    pub(super) fn name(&self) -> &str {
        self.plugin.name()
    }

    pub(super) fn generation(&self) -> u64 {
        self.plugin.generation()
    }

    pub(super) async fn client(&self) -> Result<Client, CallError> {
        self.plugin.connect_endpoint().await
    }
}

/// One registered socket of a device plugin.
#[derive(Debug)]
pub struct Instance {
    endpoint: Endpoint,
    _stream: AbortOnDropHandle<()>,
}

impl Handler for Manager {
    type Instance = Instance;

    async fn register(&self, plugin: &Plugin) -> Result<Instance, HandlerError> {
        rules::check_device_plugin(plugin.name(), plugin.versions())
            .map_err(HandlerError::refused)?;
        let mut endpoint = Endpoint {
            plugin: plugin.clone(),
            options: DevicePluginOptions::default(),
        };
        let client = endpoint.client().await.map_err(HandlerError::call)?;
        let client = client.with_deadline(plugin.call_deadline(0));
        endpoint.options = client
            .get_device_plugin_options()
            .await
            .map_err(HandlerError::client)?;

        let (report, mut reports) = watch::channel(Ok(()));
        let stream = Stream {
            manager: self.clone(),
            endpoint: endpoint.clone(),
            report,
        };
        let instance = Instance {
            endpoint,
            _stream: AbortOnDropHandle::new(tokio::spawn(stream.follow())),
        };
        // Whoever hears "registered" should find the devices listed. A retry waits longer, or a plugin whose slow
        // list is what failed would come and go for ever.
        let wait = if plugin.is_retry() {
            plugin.call_deadline(0)
        } else {
            FIRST_LIST_WAIT
        };
        let _ = tokio::time::timeout(wait, reports.changed()).await;
        let first = reports.borrow().clone();
        first
            .map(|()| instance)
            .map_err(|(cause, reason)| HandlerError::new(cause, reason))
    }

    async fn activate(&self, instance: &Instance) -> Result<(), HandlerError> {
        self.edit(|inventory| inventory.activate(&instance.endpoint, Instant::now()));
        self.remember(instance.endpoint.name());
        Ok(())
    }

    async fn suspend(&self, instance: &Instance) {
        self.edit(|inventory| inventory.deactivate(&instance.endpoint, Instant::now()));
    }

    async fn deregister(&self, instance: Instance, _: Reason) {
        self.suspend(&instance).await;
    }
}

struct Stream {
    manager: Manager,
    endpoint: Endpoint,
    /// How the latest attempt to get a list went.
    report: watch::Sender<Result<(), (Cause, String)>>,
}

impl Stream {
    async fn follow(self) {
        let mut backoff = Backoff::new(FIRST_REOPEN, LONGEST_REOPEN);
        let mut rng = fastrand::Rng::new();
        loop {
            let opened = Instant::now();
            // A stream that ends in good order leaves its list standing while it is opened again.
            if let Err(error) = self.read_to_end().await {
                self.set_list(None);
                let reason = with_causes(&error);
                if self
                    .report
                    .send_replace(Err((error.cause, reason.clone())))
                    .is_ok()
                    && self.report.is_closed()
                {
                    tracing::warn!(
                        name = self.endpoint.name(),
                        error = reason,
                        "its devices are offline"
                    );
                }
                if error.cause == Cause::Refused {
                    return self.endpoint.plugin.fail(reason);
                }
            }
            if opened.elapsed() > LONGEST_REOPEN {
                backoff.reset();
            }
            tokio::time::sleep(jitter(backoff.next_delay(), &mut rng)).await;
        }
    }

    async fn read_to_end(&self) -> Result<(), HandlerError> {
        let mut opening = std::pin::pin!(async {
            let client = self.endpoint.client().await.map_err(HandlerError::call)?;
            client.list_and_watch().await.map_err(stream_error)
        });
        let (mut list, mut lists) = match tokio::time::timeout(FIRST_LIST_WAIT, &mut opening).await
        {
            Ok(opened) => opened?,
            Err(_) => {
                // The list of an earlier stream does not stand for ever.
                self.set_list(None);
                opening.await?
            }
        };
        loop {
            self.set_list(Some(list.into()));
            drop(self.report.send_replace(Ok(())));
            let Some(next) = lists.next().await.map_err(stream_error)? else {
                return Ok(());
            };
            list = next;
        }
    }

    fn set_list(&self, list: Option<DeviceList>) {
        self.manager
            .edit(|inventory| inventory.set_list(&self.endpoint, list, Instant::now()));
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.set_list(None);
    }
}

fn stream_error(error: client::Error) -> HandlerError {
    if error.kind() == ErrorKind::TooLarge {
        return HandlerError::refused(
            "ListAndWatch: the device list is over the limit of 16 MiB; use fewer devices or shorter IDs",
        );
    }
    HandlerError::client(error)
}
