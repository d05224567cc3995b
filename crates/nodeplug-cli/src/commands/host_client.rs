//! Sends a volume or snapshot request to the running host. Until the response arrives, it prints each step that
//! the request is waiting for, such as a call to the driver.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::sleep;

use crate::control::snapshots;
use crate::control::volumes::{ListRequest, Request, Volumes};
use crate::control::{Client, pods, routes};
use crate::root::Root;
use crate::terminal::spinner::Progress;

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

    /// Lists the volumes. Without arguments this is a `GET`, which even a busy host answers.
    pub(super) async fn list_volumes(
        self,
        driver: Option<String>,
        all: bool,
    ) -> anyhow::Result<Volumes> {
        if driver.is_none() && !all {
            return self.client.volumes().await;
        }
        self.list(routes::VOLUMES, driver, all).await
    }

    pub(super) async fn list<T: DeserializeOwned>(
        self,
        route: &str,
        driver: Option<String>,
        all: bool,
    ) -> anyhow::Result<T> {
        let wait = self.remaining_wait;
        let request = ListRequest { driver, all, wait };
        let step = "waiting for the drivers' lists";
        with_fixed_step(step, self.client.post_list_request(route, &request)).await
    }

    pub(super) async fn create_snapshot(
        self,
        name: String,
        arguments: snapshots::Create,
    ) -> anyhow::Result<snapshots::Created> {
        let request = Request {
            name,
            wait: self.remaining_wait,
            arguments,
        };
        let step = "waiting for the snapshot to become ready; it continues if you interrupt this";
        with_fixed_step(step, self.client.create_snapshot(&request)).await
    }

    pub(super) async fn post_snapshot_request<T: DeserializeOwned>(
        self,
        route: &str,
        name: String,
        arguments: impl Serialize,
    ) -> anyhow::Result<T> {
        let request = Request {
            name,
            wait: self.remaining_wait,
            arguments,
        };
        with_fixed_step(
            "waiting for the driver",
            self.client.post_volume_request(route, &request),
        )
        .await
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

async fn with_fixed_step<T>(step: &str, request: impl Future<Output = T>) -> T {
    tokio::select! {
        response = request => response,
        never = show_progress(async || Some(vec![step.to_owned()])) => match never {},
    }
}

/// Shows the current steps. A failure to fetch the steps is ignored, because the request itself
/// reports an unreachable host.
async fn show_progress<F>(fetch_steps: impl Fn() -> F) -> Infallible
where
    F: Future<Output = Option<Vec<String>>>,
{
    let mut progress = Progress::start();
    loop {
        sleep(PROGRESS_PERIOD).await;
        if let Some(steps) = fetch_steps().await {
            progress.show(steps);
        }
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
