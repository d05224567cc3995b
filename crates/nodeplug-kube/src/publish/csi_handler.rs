use std::sync::Arc;

use nodeplug::{Handler, HandlerError, Plugin, Reason, csi};
use tokio::sync::oneshot;

use super::desired::{Entry, Proposal, Shared};

/// Handles CSI drivers like [`csi::Drivers`], and publishes each before it is registered.
#[derive(Debug)]
pub struct CsiHandler {
    pub(super) drivers: csi::Drivers,
    pub(super) shared: Arc<Shared>,
}

impl CsiHandler {
    async fn publish(&self, driver: csi::Driver) -> Result<(), HandlerError> {
        let (name, entry) = (driver.name().to_owned(), Entry::from(&driver));
        // The reconciler keeps trying by itself. Drivers that retry must not add to the load on a sick API server.
        if let state = self.shared.lock()
            && let Some(outage) = &state.outage
        {
            let unchanged = state.published.get(&name) == Some(&entry);
            return if unchanged {
                Ok(())
            } else {
                Err(HandlerError::waiting(outage.clone()))
            };
        }
        let (verdict, answer) = oneshot::channel();
        self.shared.change(|state| {
            state
                .proposals
                .retain(|earlier| !earlier.verdict.is_closed());
            state.proposals.push(Proposal {
                name,
                entry,
                verdict,
            });
        });
        answer
            .await
            .unwrap_or_else(|_| Err(HandlerError::waiting("the publisher has stopped")))
    }
}

impl Handler for CsiHandler {
    type Instance = csi::Instance;

    async fn register(&self, plugin: &Plugin) -> Result<csi::Instance, HandlerError> {
        self.drivers.register(plugin).await
    }

    async fn activate(&self, instance: &csi::Instance) -> Result<(), HandlerError> {
        self.drivers
            .activate_after(instance, |driver| self.publish(driver))
            .await
    }

    async fn deregister(&self, instance: csi::Instance, reason: Reason) {
        let name = instance.name().to_owned();
        self.drivers.deregister(instance, reason).await;
        if self.drivers.get(&name).is_none() {
            self.shared.change(|state| {
                // An entry from before our start is not this instance's to take, if it was never published.
                if state.published.remove(&name).is_some() {
                    state.withdrawn.insert(name);
                }
            });
        }
    }
}
