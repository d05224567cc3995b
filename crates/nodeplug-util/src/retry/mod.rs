//! Retries background work with a back-off, with one job for each key.
//!
//! A key that has no work has no job, and so causes no wake-ups.

#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::fmt::Debug;
use std::hash::Hash;
use std::panic::AssertUnwindSafe;
use std::sync::Mutex;
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::backoff::{Backoff, jitter};
use crate::{Interrupted, lock};

/// Work that is attempted repeatedly until it is finished.
pub trait Job: Send {
    /// Returns the delays to wait for before each attempt, including the first attempt.
    fn backoff(&self) -> Backoff;

    /// Completes when the next attempt should start without waiting for the rest of its delay.
    fn wake_early(&mut self) -> impl Future<Output = ()> + Send {
        std::future::pending()
    }

    /// Makes one attempt. A panic is logged and the attempt is retried, whether the future itself
    /// panics or returns [`Interrupted::Panicked`].
    ///
    /// The future is dropped when the supervisor stops. Any part of the attempt that must not be
    /// cancelled therefore belongs in [`run_to_completion`](crate::run_to_completion).
    fn attempt(&mut self) -> impl Future<Output = Result<Outcome, Interrupted>> + Send;
}

/// What a [`Job`] needs after an attempt.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    /// No work is left.
    Finished,
    /// Another attempt is needed after the next delay of the back-off.
    Retry,
    /// Another attempt is needed after this delay.
    RetryAfter(Duration),
}

/// Runs at most one [`Job`] for each key. Jobs for different keys never wait for each other.
#[derive(Debug)]
pub struct Supervisor<K> {
    /// The keys that have been scheduled, and that [`run`](Self::run) has not picked up yet.
    scheduled: Mutex<HashSet<K>>,
    key_scheduled: Notify,
}

impl<K> Default for Supervisor<K> {
    fn default() -> Self {
        Self {
            scheduled: Mutex::default(),
            key_scheduled: Notify::new(),
        }
    }
}

impl<K: Clone + Debug + Eq + Hash> Supervisor<K> {
    /// Requests a job for `key`. This may be called before [`run`](Self::run).
    ///
    /// If the key already has a job, that job keeps its back-off. When that job finishes, the key
    /// is scheduled again, because the job's last attempt may have missed the new work.
    pub fn schedule(&self, key: K) {
        lock(&self.scheduled).insert(key);
        self.key_scheduled.notify_one();
    }

    /// Runs the jobs. `create_job` returns the job for a scheduled key, or `None` if the key has no
    /// work any more. Dropping the future drops all jobs.
    pub async fn run<J: Job>(&self, create_job: impl Fn(K) -> Option<J>) -> Infallible {
        let mut jobs = FuturesUnordered::new();
        // Maps each key that has a job to whether the key was scheduled again after that job
        // started.
        let mut running = HashMap::new();
        loop {
            let scheduled = std::mem::take(&mut *lock(&self.scheduled));
            for key in scheduled {
                if let Some(is_rescheduled) = running.get_mut(&key) {
                    *is_rescheduled = true;
                } else if let Some(job) = create_job(key.clone()) {
                    running.insert(key.clone(), false);
                    jobs.push(run_until_finished(key, job));
                }
            }

            tokio::select! {
                () = self.key_scheduled.notified() => {}
                Some(key) = jobs.next() => {
                    if running.remove(&key) == Some(true) {
                        self.schedule(key);
                    }
                }
            }
        }
    }
}

/// Repeats a job's attempts until it is finished, and then returns its key.
async fn run_until_finished<K: Debug>(key: K, mut job: impl Job) -> K {
    let mut backoff = job.backoff();
    let mut random = fastrand::Rng::new();
    let mut outcome = Outcome::Retry;
    loop {
        let delay = match outcome {
            Outcome::Finished => return key,
            Outcome::Retry => backoff.next_delay(),
            Outcome::RetryAfter(delay) => delay,
        };
        let _ = timeout(jitter(delay, &mut random), job.wake_early()).await;

        // An attempt's future is large, and most jobs spend their time waiting, so box it.
        let attempt = AssertUnwindSafe(Box::pin(job.attempt())).catch_unwind();
        outcome = match attempt.await {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(Interrupted::Stopping)) => Outcome::Retry,
            Ok(Err(Interrupted::Panicked)) | Err(_) => {
                tracing::error!(job = ?key, "{}", Interrupted::Panicked);
                Outcome::Retry
            }
        };
    }
}
