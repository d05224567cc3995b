//! A drop-in replacement for node-driver-registrar that keeps the driver registered.
//!
//! [`supervisor`] keeps the driver registered and [`health`] answers Kubernetes' probes. They share
//! only a [`SharedState`].

mod health;
mod options;
mod state;
mod supervisor;

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

pub(crate) use options::{Options, TABLE};
use state::SharedState;

/// Runs until `shutdown` is cancelled. An error ends the program with status 1.
pub(crate) async fn serve(options: Options, shutdown: CancellationToken) -> Result<(), String> {
    let options = Arc::new(options);
    let state = SharedState::default();
    if let Some(address) = &options.http_address {
        health::start(address, options.clone(), state.clone()).await?;
    }
    supervisor::run(&options, &state, &shutdown).await
}
