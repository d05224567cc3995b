//! Moves inputs into the lifecycle and carries out its actions. It decides nothing.

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt};
use nodeplug_wire::FileId;
use nodeplug_wire::text::with_causes;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::erased::AnyInstance;
use super::kubelet_socket::{self, Announcement};
use super::status::plugin_status;
use super::{Handlers, handshake};
use crate::discovery::{self, Change, Config, Report, Stamp};
use crate::lifecycle::{Action, Event, Failure, Lifecycle};
use crate::model::{Generation, Info, Verdict};
use crate::plugin::SharedClient;
use crate::registry::Writer;
use crate::runtime::{descriptor_limit, sleep_until};
use crate::{HandlerError, Plugin};

/// The device plugin directory is flat in practice.
const DEVICE_WATCHES: usize = 16;

pub(super) struct Driver {
    lifecycle: Lifecycle,
    handlers: Handlers,
    writer: Writer,
    slots: HashMap<Generation, Slot>,
    /// The sockets of announced plugins. No other socket in their directory is a plugin.
    announced: HashMap<PathBuf, FileId>,
    /// For idle connections. The rest of the process's limit is left for handshakes, and for the program around us.
    descriptors: Arc<Semaphore>,
    jobs: JoinSet<(Generation, Option<Done>)>,
}

/// The live resources of one generation.
struct Slot {
    socket: Arc<SharedClient>,
    endpoint: Option<Plugin>,
    /// Away with a job while the handler works on it.
    instance: Option<Box<dyn AnyInstance>>,
    cancel: CancellationToken,
    announced: Option<Announced>,
}

/// A plugin that came through `kubelet.sock`, and so serves no registration API.
struct Announced {
    info: Info,
    caller: Option<oneshot::Sender<Verdict>>,
}

/// An outcome, and the instance that the job made or borrowed.
type Done = (Event, Option<Box<dyn AnyInstance>>);
type Job = BoxFuture<'static, Option<Done>>;

impl Driver {
    pub(super) fn new(handlers: Handlers, writer: Writer) -> Self {
        let limit = descriptor_limit();
        let descriptors = Arc::new(Semaphore::new(limit - (limit / 4 * 3).min(512)));
        let lifecycle = Lifecycle::new(fastrand::Rng::new());
        Self {
            lifecycle,
            handlers,
            writer,
            slots: HashMap::new(),
            announced: HashMap::new(),
            descriptors,
            jobs: JoinSet::new(),
        }
    }

    pub(super) async fn run(mut self, config: Config, device_plugin_dir: Option<PathBuf>) {
        let device_config = device_plugin_dir.clone().map(|dir| Config {
            roots: vec![dir],
            max_watches: DEVICE_WATCHES,
            ..config.clone()
        });
        let mut device_reports = futures_util::stream::iter(device_config)
            .flat_map(discovery::watch)
            .fuse();
        let mut reports = discovery::watch(config).fuse();
        let (announce, mut announcements) = mpsc::channel(1);
        let serve = |dir| {
            AbortOnDropHandle::new(tokio::spawn(kubelet_socket::serve(
                dir,
                announce,
                self.writer.registry().clone(),
            )))
        };
        let _kubelet_socket = device_plugin_dir.map(serve);
        loop {
            tokio::select! {
                Some(report) = reports.next() => self.handle_report(report),
                Some(announcement) = announcements.recv() => self.handle_announcement(announcement),
                Some(_) = device_reports.next() => self.check_announced(),
                Some(ended) = self.jobs.join_next() => match ended {
                    Ok((id, done)) => self.handle_job(id, done),
                    Err(error) => tracing::error!("a task of the host failed: {error}"),
                },
                () = sleep_until(self.lifecycle.next_deadline().map(Into::into)) => self.lifecycle.handle_time(now()),
            }
            self.flush();
        }
    }

    fn handle_report(&mut self, report: Report) {
        for change in report.changes {
            match change {
                Change::Found(path, stamp) => self.add(path, stamp, None),
                Change::Lost(path) => self.lifecycle.handle_lost(&path),
            }
        }
        if let Some(scan) = report.scan {
            self.flush();
            self.writer.scanned(scan);
        }
    }

    fn add(&mut self, path: PathBuf, stamp: Stamp, announced: Option<Announced>) {
        let id = self.writer.next_generation();
        let socket = SharedClient::new(path.clone(), Some(stamp.file));
        self.slots.insert(
            id,
            Slot {
                socket,
                endpoint: None,
                instance: None,
                cancel: Default::default(),
                announced,
            },
        );
        self.lifecycle.handle_found(id, path, stamp.ctime, now());
    }

    fn handle_announcement(&mut self, Announcement { info, verdict }: Announcement) {
        let Ok(stamp) = info.endpoint.metadata().map(|file| Stamp::of(&file)) else {
            return;
        };
        self.announced.insert(info.endpoint.clone(), stamp.file);
        self.add(
            info.endpoint.clone(),
            stamp,
            Some(Announced {
                info,
                caller: Some(verdict),
            }),
        );
    }

    /// A report may be older than an announcement, so it is only a reason to look.
    fn check_announced(&mut self) {
        for (path, _) in self
            .announced
            .extract_if(|path, file| FileId::at(path).ok() != Some(*file))
        {
            self.lifecycle.handle_lost(&path);
        }
    }

    fn handle_job(&mut self, id: Generation, done: Option<Done>) {
        let (Some((outcome, instance)), Some(slot)) = (done, self.slots.get_mut(&id)) else {
            return;
        };
        if let Some(instance) = instance {
            slot.endpoint = instance.watched_endpoint();
            slot.instance = Some(instance);
        }
        self.writer.count(|counts| match &outcome {
            Event::Registered(Ok(())) => counts.registrations += 1,
            Event::Deregistered => counts.deregistrations += 1,
            Event::GotInfo(Err(_)) | Event::Registered(Err(_)) | Event::Activated(Err(_)) => {
                counts.failures += 1
            }
            _ => {}
        });
        self.lifecycle.handle_event(id, outcome, now());
    }

    /// The registry comes first, so that a plugin which hears of its success finds itself listed.
    fn flush(&mut self) {
        for id in self.lifecycle.take_changed() {
            match self.lifecycle.view(id) {
                Some(view) => self.writer.put(plugin_status(id, &view)),
                None => self.writer.remove(id),
            }
        }
        while let Some((id, action)) = self.lifecycle.poll_action() {
            if let Some(job) = self.job(id, action) {
                self.jobs.spawn(job.map(move |done| (id, done)));
            }
        }
    }

    fn job(&mut self, id: Generation, action: Action) -> Option<Job> {
        let slot = self.slots.get_mut(&id)?;
        let (socket, endpoint, cancel) = (
            slot.socket.clone(),
            slot.endpoint.clone(),
            slot.cancel.clone(),
        );
        let descriptors = self.descriptors.clone();
        Some(match action {
            Action::GetInfo if let Some(announced) = &slot.announced => Box::pin(
                std::future::ready(Some((Event::GotInfo(Ok(announced.info.clone())), None))),
            ),
            Action::GetInfo => cancellable(cancel, async move {
                Event::GotInfo(handshake::identify(&socket).await.map_err(failure))
            }),
            Action::Register { info, attempt } => {
                self.register(Plugin::new(id, attempt, info, socket), cancel)
            }
            Action::Activate => {
                let instance = slot.instance.take()?;
                Box::pin(async {
                    Some((
                        Event::Activated(instance.activate().await.map_err(failure)),
                        Some(instance),
                    ))
                })
            }
            Action::Suspend => {
                let instance = slot.instance.take()?;
                Box::pin(async move {
                    log_failure("suspend", &socket, instance.suspend().await);
                    Some((Event::Suspended, Some(instance)))
                })
            }
            Action::Deregister(reason) => {
                let instance = slot.instance.take()?;
                slot.endpoint = None;
                Box::pin(async move {
                    log_failure("deregister", &socket, instance.deregister(reason).await);
                    Some((Event::Deregistered, None))
                })
            }
            Action::Notify(verdict) if let Some(announced) = &mut slot.announced => {
                // Such a plugin can hear only one verdict, and only while its call lasts.
                let _ = announced.caller.take().map(|caller| caller.send(verdict));
                Box::pin(std::future::ready(Some((Event::Notified(Ok(())), None))))
            }
            Action::Notify(verdict) => Box::pin(async move {
                Some((
                    Event::Notified(handshake::notify(&socket, verdict).await.map_err(failure)),
                    None,
                ))
            }),
            Action::Monitor => cancellable(cancel, async move {
                let ended = handshake::monitor(&socket, endpoint.as_ref(), &descriptors).await;
                ended.map_or_else(
                    |error| Event::Revoked(failure(error)),
                    |()| Event::Disconnected,
                )
            }),
            Action::Probe => cancellable(cancel, async move {
                Event::Probed(
                    handshake::probe(&socket, endpoint.as_ref())
                        .await
                        .map(drop)
                        .map_err(failure),
                )
            }),
            Action::Cancel => {
                std::mem::take(&mut slot.cancel).cancel();
                return None;
            }
            Action::Forget => {
                self.slots.remove(&id);
                return None;
            }
        })
    }

    fn register(&self, plugin: Plugin, cancel: CancellationToken) -> Job {
        let registration = match self.handlers.get(plugin.kind()) {
            Some(handler) => handler.clone().register(plugin),
            None => {
                let mut known: Vec<_> = self.handlers.keys().map(String::as_str).collect();
                known.sort_unstable();
                let error = format!(
                    "unknown plugin type {:?}; this host takes {}",
                    plugin.kind(),
                    known.join(", ")
                );
                Box::pin(std::future::ready(Err(HandlerError::refused(error))))
            }
        };
        Box::pin(async move {
            // Dropping the handler's future runs its code too.
            let result = AssertUnwindSafe(cancel.run_until_cancelled(registration))
                .catch_unwind()
                .await
                .ok()
                .flatten();
            Some(
                match result
                    .unwrap_or_else(|| Err(HandlerError::passing("the registration was cancelled")))
                {
                    Ok(instance) => (Event::Registered(Ok(())), Some(instance)),
                    Err(error) => (Event::Registered(Err(failure(error))), None),
                },
            )
        })
    }
}

fn cancellable(
    cancel: CancellationToken,
    work: impl Future<Output = Event> + Send + 'static,
) -> Job {
    Box::pin(async move { Some((cancel.run_until_cancelled(work).await?, None)) })
}

fn failure(error: HandlerError) -> Failure {
    Failure {
        cause: error.cause,
        message: with_causes(&error),
    }
}

fn log_failure(step: &str, socket: &SharedClient, result: Result<(), HandlerError>) {
    if let Err(error) = result {
        tracing::warn!(path = ?socket.path(), error = with_causes(&error), "{step} failed");
    }
}

fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}
