//! Reports each finished call to a driver, so that a program can keep metrics.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nodeplug_wire::client::{self as wire, Detail};
use tonic::Code;

use crate::runtime::lock;

/// A call to a CSI driver that has ended. See [`Drivers::on_call`](crate::csi::Drivers::on_call).
pub struct CallReport<'a> {
    pub(super) driver: &'a str,
    pub(super) method: &'static str,
    pub(super) volume_handle: &'a str,
    pub(super) error: Option<&'a wire::Error>,
    pub(super) duration: Duration,
}

impl CallReport<'_> {
    /// Returns the driver's name.
    pub fn driver(&self) -> &str {
        self.driver
    }

    /// Returns the method's gRPC path, such as `/csi.v1.Node/NodeStageVolume`.
    pub fn method(&self) -> &'static str {
        self.method
    }

    /// Returns the handle of the call's volume. It is empty if the call is about no existing volume.
    pub fn volume_handle(&self) -> &str {
        self.volume_handle
    }

    /// Returns the call's gRPC status code as Go spells it, such as `OK` or `DeadlineExceeded`.
    pub fn status_code(&self) -> String {
        let Some(error) = self.error else {
            return "OK".into();
        };
        match error.status().map(tonic::Status::code) {
            Some(Code::Cancelled) => "Canceled".into(),
            Some(code) => format!("{code:?}"),
            None if error.detail() == Detail::TimedOut => "DeadlineExceeded".into(),
            None => "Unavailable".into(),
        }
    }

    /// Returns how long the call took.
    pub fn duration(&self) -> Duration {
        self.duration
    }
}

/// Omits the error, because the driver's message may quote a secret.
impl fmt::Debug for CallReport<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CallReport")
            .field("driver", &self.driver)
            .field("method", &self.method)
            .finish_non_exhaustive()
    }
}

type Observer = Box<dyn Fn(&CallReport<'_>) + Send>;

/// Clones share the list.
#[derive(Clone, Default)]
pub(in crate::csi) struct Observers(Arc<Mutex<Vec<Observer>>>);

impl Observers {
    pub(in crate::csi) fn add(&self, observer: Observer) {
        lock(&self.0).push(observer);
    }

    pub(super) fn notify(&self, report: &CallReport<'_>) {
        for observer in lock(&self.0).iter() {
            observer(report);
        }
    }
}

impl fmt::Debug for Observers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Observers").finish_non_exhaustive()
    }
}
