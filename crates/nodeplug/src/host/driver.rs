//! Moves inputs into the lifecycle and carries out its actions. It decides nothing.

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Instant;

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt};
use nodeplug_wire::text::with_causes;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::erased::AnyInstance;
use super::{Handlers, handshake};
use crate::discovery::{self, Change, Report};
use crate::lifecycle::{Action, Failure, Generation, Lifecycle, Outcome};
use crate::plugin::Link;
use crate::registry::Writer;
use crate::sync::sleep_until;
use crate::{HandlerError, Plugin, PluginStatus};

pub(super) struct Driver {
    lifecycle: Lifecycle,
    handlers: Handlers,
    writer: Writer,
    slots: HashMap<Generation, Slot>,
    jobs: JoinSet<(Generation, Option<Done>)>,
}

/// The live resources of one generation.
struct Slot {
    socket: Arc<Link>,
    endpoint: Option<Plugin>,
    /// Away with a job while the handler works on it.
    instance: Option<Box<dyn AnyInstance>>,
    cancel: CancellationToken,
}

/// An outcome, and the instance that the job made or borrowed.
type Done = (Outcome, Option<Box<dyn AnyInstance>>);
type Job = BoxFuture<'static, Option<Done>>;

impl Driver {
    pub(super) fn new(handlers: Handlers, writer: Writer) -> Self {
        let lifecycle = Lifecycle::new(fastrand::Rng::new());
        Self { lifecycle, handlers, writer, slots: HashMap::new(), jobs: JoinSet::new() }
    }

    pub(super) async fn run(mut self, config: discovery::Config) {
        let mut reports = discovery::watch(config).fuse();
        loop {
            tokio::select! {
                Some(report) = reports.next() => self.handle_report(report),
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
                Change::Found(path, stamp) => {
                    let id = self.writer.next_generation();
                    let socket = Link::new(path.clone(), Some(stamp.file));
                    self.slots.insert(id, Slot { socket, endpoint: None, instance: None, cancel: Default::default() });
                    self.lifecycle.handle_found(id, path, stamp.ctime, now());
                }
                Change::Lost(path) => self.lifecycle.handle_lost(&path),
            }
        }
        if let Some(scan) = report.scan {
            self.flush();
            self.writer.scanned(scan);
        }
    }

    fn handle_job(&mut self, id: Generation, done: Option<Done>) {
        let (Some((outcome, instance)), Some(slot)) = (done, self.slots.get_mut(&id)) else { return };
        if let Some(instance) = instance {
            slot.endpoint = instance.watched_endpoint();
            slot.instance = Some(instance);
        }
        self.writer.count(|counts| match &outcome {
            Outcome::Registered(Ok(())) => counts.registrations += 1,
            Outcome::Deregistered => counts.deregistrations += 1,
            Outcome::Identified(Err(_)) | Outcome::Registered(Err(_)) | Outcome::Activated(Err(_)) => {
                counts.failures += 1
            }
            _ => {}
        });
        self.lifecycle.handle_outcome(id, outcome, now());
    }

    /// The registry comes first, so that a plugin which hears of its success finds itself listed.
    fn flush(&mut self) {
        for id in self.lifecycle.take_changed() {
            match self.lifecycle.view(id) {
                Some(view) => self.writer.put(PluginStatus::of(id, &view)),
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
        let (socket, endpoint, cancel) = (slot.socket.clone(), slot.endpoint.clone(), slot.cancel.clone());
        Some(match action {
            Action::Identify => {
                cancellable(
                    cancel,
                    async move { Outcome::Identified(handshake::identify(&socket).await.map_err(failure)) },
                )
            }
            Action::Register { info, attempt } => self.register(Plugin::new(id, attempt, info, socket), cancel),
            Action::Activate => {
                let instance = slot.instance.take()?;
                Box::pin(async {
                    Some((Outcome::Activated(instance.activate().await.map_err(failure)), Some(instance)))
                })
            }
            Action::Suspend => {
                let instance = slot.instance.take()?;
                Box::pin(async move {
                    log_failure("suspend", &socket, instance.suspend().await);
                    Some((Outcome::Suspended, Some(instance)))
                })
            }
            Action::Deregister(reason) => {
                let instance = slot.instance.take()?;
                slot.endpoint = None;
                Box::pin(async move {
                    log_failure("deregister", &socket, instance.deregister(reason).await);
                    Some((Outcome::Deregistered, None))
                })
            }
            Action::Notify(verdict) => Box::pin(async move {
                Some((Outcome::Notified(handshake::notify(&socket, verdict).await.map_err(failure)), None))
            }),
            Action::Monitor => cancellable(cancel, async move {
                handshake::disconnection(&socket, endpoint.as_ref()).await;
                Outcome::Disconnected
            }),
            Action::Probe => cancellable(cancel, async move {
                Outcome::Probed(handshake::probe(&socket, endpoint.as_ref()).await.map(drop).map_err(failure))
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
                let error = format!("unknown plugin type {:?}; this host takes {}", plugin.kind(), known.join(", "));
                Box::pin(std::future::ready(Err(HandlerError::refused(error))))
            }
        };
        Box::pin(async move {
            // Dropping the handler's future runs its code too.
            let result = AssertUnwindSafe(cancel.run_until_cancelled(registration)).catch_unwind().await.ok().flatten();
            Some(match result.unwrap_or_else(|| Err(HandlerError::passing("the registration was cancelled"))) {
                Ok(instance) => (Outcome::Registered(Ok(())), Some(instance)),
                Err(error) => (Outcome::Registered(Err(failure(error))), None),
            })
        })
    }
}

fn cancellable(cancel: CancellationToken, work: impl Future<Output = Outcome> + Send + 'static) -> Job {
    Box::pin(async move { Some((cancel.run_until_cancelled(work).await?, None)) })
}

fn failure(error: HandlerError) -> Failure {
    Failure { cause: error.cause, message: with_causes(&error) }
}

fn log_failure(step: &str, socket: &Link, result: Result<(), HandlerError>) {
    if let Err(error) = result {
        tracing::warn!(path = ?socket.path(), error = with_causes(&error), "{step} failed");
    }
}

fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}
