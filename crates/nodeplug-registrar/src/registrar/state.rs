//! The latest registration status. The supervisor writes it, and the health endpoints read it.

use nodeplug_sdk::Status;
use tokio::sync::watch;

/// Clones share the state. The state is empty until the driver has replied for the first time.
#[derive(Clone, Default)]
pub(crate) struct SharedState(watch::Sender<Option<State>>);

struct State {
    driver_name: String,
    status: Status,
}

impl SharedState {
    pub(crate) fn set(&self, driver_name: &str, status: Status) {
        self.0.send_replace(Some(State {
            driver_name: driver_name.into(),
            status,
        }));
    }

    pub(crate) fn driver_name(&self) -> Option<String> {
        let state = self.0.borrow();
        state.as_ref().map(|state| state.driver_name.clone())
    }

    pub(crate) fn status(&self) -> Option<Status> {
        let state = self.0.borrow();
        state.as_ref().map(|state| state.status.clone())
    }
}
