//! The host's handler for CSI drivers on a node that is in a cluster.

use std::time::Duration;

use nodeplug::{Handler, HandlerError, Plugin, Reason, csi};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::apply::{Input, InputSender};
use super::plan::{Answer, DriverEntry};

/// How long to wait for the publisher's reply. This is well below the host's own deadline of 150 s
/// for a handler. If the host's deadline passed, the host would report the driver as failed, even
/// if the real cause is that the publisher has not been started.
const ANSWER_DEADLINE: Duration = Duration::from_secs(25);

/// A handler for CSI drivers that works like [`csi::Drivers`], but publishes each driver in the
/// Node and the CSINode before registering it. When a driver is notified of its registration, it is
/// already in the CSINode.
///
/// ```
/// use nodeplug::{Host, csi};
///
/// # fn example(publisher: &nodeplug_kube::Publisher) -> Result<(), Box<dyn std::error::Error>> {
/// let host = Host::builder("/var/lib/kubelet/plugins_registry")
///     .handler(csi::PLUGIN_TYPE, publisher.csi_handler())
///     .build()?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct CsiHandler {
    drivers: csi::Drivers,
    inputs: InputSender,
}

impl CsiHandler {
    pub(super) fn new(drivers: csi::Drivers, inputs: InputSender) -> Self {
        Self { drivers, inputs }
    }

    async fn publish(&self, driver: csi::Driver) -> Result<(), HandlerError> {
        let (sender, receiver) = oneshot::channel();
        let proposal = Input::Proposal {
            name: driver.name().to_owned(),
            entry: DriverEntry {
                node_id: driver.node_id().to_owned(),
                max_volumes: driver.max_volumes(),
                topology: driver.topology().clone(),
            },
            answer: sender,
        };
        let send_and_wait = async {
            self.inputs.send(proposal).await;
            receiver.await
        };
        let Ok(answer) = timeout(ANSWER_DEADLINE, send_and_wait).await else {
            return Err(HandlerError::waiting("the publisher has not answered yet"));
        };
        match answer {
            Ok(Answer::Published) => Ok(()),
            Ok(Answer::Refused(reason)) => Err(HandlerError::refused(reason)),
            Ok(Answer::Waiting(reason)) => Err(HandlerError::waiting(reason)),
            Err(_) => Err(HandlerError::waiting("the publisher has stopped")),
        }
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
        // Remove the driver's CSINode entry only if no other instance has the same name. During an
        // upgrade, the new instance still needs the entry.
        if self.drivers.get(&name).is_none() {
            self.inputs.send(Input::Withdrawal { name }).await;
        }
    }
}
