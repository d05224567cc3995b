//! Sends a volume request to the running host. Until the response arrives, it prints each step that
//! the request is waiting for, such as a call to the driver.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::sleep;

use crate::control::volumes::{Request, Volumes};
use crate::control::{Client, pods, routes};
use crate::root::Root;
use crate::terminal::output;

/// How often to check for progress. A request that finishes sooner prints no progress.
const PROGRESS_PERIOD: Duration = Duration::from_secs(1);

pub(super) struct HostClient {
    root: Root,
    client: Client,
    /// How long the host may wait for the driver. This is `--wait` minus the time that it took to
    /// connect to the host.
    remaining_wait: Duration,
}

impl HostClient {
    pub(super) async fn connect(root: Root, wait: Duration) -> anyhow::Result<Self> {
        let started = Instant::now();
        let client = Client::connect_within(&root, wait).await?;
        let wait = wait.saturating_sub(started.elapsed());
        Ok(Self {
            root,
            client,
            remaining_wait: wait,
        })
    }

    pub(super) async fn list(self) -> anyhow::Result<Volumes> {
        self.client.volumes().await
    }

    pub(super) async fn post_volume_request<T: DeserializeOwned>(
        self,
        route: &str,
        name: &str,
        arguments: impl Serialize,
    ) -> anyhow::Result<T> {
        let request = Request {
            name: name.to_owned(),
            wait: self.remaining_wait,
            arguments,
        };
        tokio::select! {
            response = self.client.post_volume_request(route, &request) => response,
            never = show_progress(|| fetch_volume_steps(&self.root, name)) => match never {},
        }
    }

    pub(super) async fn post_pod_request<T: DeserializeOwned>(
        self,
        route: &str,
        pod: crate::flags::NamespacedName,
        uid: Option<String>,
    ) -> anyhow::Result<T> {
        let request = pods::Request {
            namespace: pod.namespace,
            name: pod.name,
            uid,
            wait: self.remaining_wait,
        };
        tokio::select! {
            response = self.client.post_pod_request(route, &request) => response,
            never = show_progress(|| fetch_pod_steps(&self.root, &request)) => match never {},
        }
    }
}

/// Prints each new step. A failure to fetch the steps is ignored, because the request itself
/// reports an unreachable host.
async fn show_progress<F>(fetch_steps: impl Fn() -> F) -> Infallible
where
    F: Future<Output = Option<Vec<String>>>,
{
    let mut printed_steps = Vec::new();
    loop {
        sleep(PROGRESS_PERIOD).await;
        let Some(steps) = fetch_steps().await else {
            continue;
        };
        for step in steps.iter().filter(|step| !printed_steps.contains(*step)) {
            output::print_to_stderr(step);
        }
        printed_steps = steps;
    }
}

async fn fetch_volume_steps(root: &Root, name: &str) -> Option<Vec<String>> {
    let client = Client::connect(root).await.ok()?;
    let volume = client.volume(name).await.ok()??;
    let step = match (volume.call(), volume.error()) {
        (Some(call), _) => format!("waiting for {call} of {}", volume.driver()),
        (None, error) => format!("retrying after an error: {}", error?),
    };
    Some(vec![step])
}

async fn fetch_pod_steps(root: &Root, request: &pods::Request) -> Option<Vec<String>> {
    let client = Client::connect(root).await.ok()?;
    client
        .post_pod_request(routes::POD_STEPS, request)
        .await
        .ok()
}
