//! Tests of the supervisor, on a paused clock.

use std::collections::VecDeque;
use std::sync::Arc;

use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::*;
use crate::run_to_completion;

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);

/// What one attempt does.
enum Action {
    Return(Outcome),
    Hang,
    Panic,
    PanicInTask,
}

const RETRY: Action = Action::Return(Outcome::Retry);

#[derive(Default)]
struct World {
    supervisor: Supervisor<&'static str>,
    /// The remaining actions for each key. If none are left, an attempt finishes its job.
    actions: Mutex<HashMap<&'static str, VecDeque<Action>>>,
    attempts: Mutex<Vec<(&'static str, Instant)>>,
    wake: Notify,
}

struct ScriptedJob {
    world: Arc<World>,
    key: &'static str,
}

impl Job for ScriptedJob {
    fn backoff(&self) -> Backoff {
        Backoff::new(10 * SECOND, 40 * SECOND)
    }

    async fn wake_early(&mut self) {
        self.world.wake.notified().await;
    }

    async fn attempt(&mut self) -> Result<Outcome, Interrupted> {
        let Self { world, key } = self;
        lock(&world.attempts).push((key, Instant::now()));
        let action = lock(&world.actions).entry(key).or_default().pop_front();
        match action {
            None => Ok(Outcome::Finished),
            Some(Action::Return(outcome)) => Ok(outcome),
            Some(Action::Hang) => std::future::pending().await,
            Some(Action::Panic) => panic!("on purpose"),
            Some(Action::PanicInTask) => run_to_completion(async { panic!("on purpose") }).await,
        }
    }
}

impl World {
    /// Starts a supervisor that has a job for every key except `idle`.
    fn start() -> (Arc<Self>, AbortOnDropHandle<Infallible>) {
        let world = Arc::<Self>::default();
        let shared = world.clone();
        let task = tokio::spawn(async move {
            let create_job = |key| {
                let world = shared.clone();
                (key != "idle").then_some(ScriptedJob { world, key })
            };
            shared.supervisor.run(create_job).await
        });
        (world, AbortOnDropHandle::new(task))
    }

    fn schedule(&self, key: &'static str, actions: impl IntoIterator<Item = Action>) {
        lock(&self.actions).entry(key).or_default().extend(actions);
        self.supervisor.schedule(key);
    }

    fn attempt_times(&self, key: &str) -> Vec<Instant> {
        let attempts = lock(&self.attempts);
        let matching = attempts.iter().filter(|(other, _)| *other == key);
        matching.map(|(_, time)| *time).collect()
    }

    /// Asserts that the delays before the attempts for the key `a` were the `expected` numbers of
    /// seconds. Jitter may shorten each delay by up to 20%.
    #[track_caller]
    fn assert_delays(&self, mut previous: Instant, expected: &[u32]) {
        let attempts = self.attempt_times("a");
        assert_eq!(attempts.len(), expected.len());
        for (time, &seconds) in attempts.into_iter().zip(expected) {
            let (delay, longest) = (time - previous, seconds * SECOND);
            assert!((longest * 4 / 5..=longest).contains(&delay), "{delay:?}");
            previous = time;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_delay_grows_until_the_job_is_finished() {
    let ((world, _task), start) = (World::start(), Instant::now());

    world.schedule("a", [RETRY; 3]);
    sleep(HOUR).await;

    world.assert_delays(start, &[10, 20, 40, 40]);
}

#[tokio::test(start_paused = true)]
async fn an_attempt_can_choose_the_next_delay() {
    let ((world, _task), start) = (World::start(), Instant::now());

    world.schedule("a", [Action::Return(Outcome::RetryAfter(500 * SECOND))]);
    sleep(HOUR).await;

    world.assert_delays(start, &[10, 500]);
}

#[tokio::test(start_paused = true)]
async fn jobs_that_start_together_do_not_retry_together() {
    let (world, _task) = World::start();

    world.schedule("a", [RETRY; 3]);
    world.schedule("b", [RETRY; 3]);
    sleep(HOUR).await;

    assert_ne!(world.attempt_times("a"), world.attempt_times("b"));
}

#[tokio::test(start_paused = true)]
async fn a_wake_up_ends_the_delay() {
    let ((world, _task), start) = (World::start(), Instant::now());
    world.schedule("a", []);
    sleep(SECOND).await;

    world.wake.notify_one();
    sleep(HOUR).await;

    assert_eq!(world.attempt_times("a"), [start + SECOND]);
}

#[tokio::test(start_paused = true)]
async fn a_key_that_is_scheduled_during_its_job_gets_one_more_job_afterwards() {
    let ((world, _task), start) = (World::start(), Instant::now());
    world.schedule("a", [RETRY]);

    for _ in 0..3 {
        sleep(SECOND).await;
        world.schedule("a", []);
    }
    sleep(HOUR).await;

    world.assert_delays(start, &[10, 20, 10]);
}

#[tokio::test(start_paused = true)]
async fn a_key_without_work_gets_no_attempt() {
    let (world, _task) = World::start();

    world.schedule("idle", []);
    sleep(HOUR).await;

    assert_eq!(world.attempt_times("idle"), []);
}

#[tokio::test(start_paused = true)]
async fn a_hung_attempt_delays_no_other_key() {
    let (world, _task) = World::start();
    world.schedule("hung", [Action::Hang]);
    sleep(HOUR).await;
    let start = Instant::now();

    world.schedule("a", [RETRY]);
    sleep(HOUR).await;

    world.assert_delays(start, &[10, 20]);
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_panics_is_retried() {
    let ((world, _task), start) = (World::start(), Instant::now());

    world.schedule("a", [Action::Panic, Action::PanicInTask]);
    sleep(HOUR).await;

    world.assert_delays(start, &[10, 20, 40]);
}

#[tokio::test(start_paused = true)]
async fn no_attempt_starts_after_the_supervisor_has_stopped() {
    let (world, task) = World::start();
    world.schedule("a", []);
    sleep(SECOND).await;

    drop(task);
    sleep(HOUR).await;

    assert_eq!(world.attempt_times("a"), []);
}
