//! Sends a request for a volume, and says which step a long wait is in.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::sleep;

use crate::control::Client;
use crate::control::volumes::{Request, Volumes};
use crate::root::Root;
use crate::terminal::output;

/// A shorter wait is over before anybody wonders.
const PROGRESS_PERIOD: Duration = Duration::from_secs(1);

pub(super) struct Host {
    root: Root,
    client: Client,
    /// What is left of `--wait` for the driver.
    wait: Duration,
}

impl Host {
    pub(super) async fn connect(root: Root, wait: Duration) -> anyhow::Result<Self> {
        let started = Instant::now();
        let client = Client::connect_within(&root, wait).await?;
        let wait = wait.saturating_sub(started.elapsed());
        Ok(Self { root, client, wait })
    }

    pub(super) async fn list(self) -> anyhow::Result<Volumes> {
        self.client.volumes().await
    }

    pub(super) async fn ask<T: DeserializeOwned>(
        self,
        route: &str,
        name: &str,
        arguments: impl Serialize,
    ) -> anyhow::Result<T> {
        let request = Request {
            name: name.to_owned(),
            wait: self.wait,
            arguments,
        };
        tokio::select! {
            answer = self.client.ask_for_volume(route, &request) => answer,
            never = show_progress(&self.root, name) => match never {},
        }
    }
}

async fn show_progress(root: &Root, name: &str) -> Infallible {
    let mut shown = None;
    loop {
        sleep(PROGRESS_PERIOD).await;
        let step = current_step(root, name).await;
        if step != shown
            && let Some(line) = &step
        {
            output::note(line);
            shown = step;
        }
    }
}

/// If the host gives no answer, the request itself says so.
async fn current_step(root: &Root, name: &str) -> Option<String> {
    let client = Client::connect(root).await.ok()?;
    let volume = client.volume(name).await.ok()??;
    match (volume.call(), volume.error()) {
        (Some(call), _) => Some(format!("waiting for {call} of {}", volume.driver())),
        (None, Some(error)) => Some(format!("trying again after: {error}")),
        (None, None) => None,
    }
}
