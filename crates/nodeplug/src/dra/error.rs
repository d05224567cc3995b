//! Why a call to a DRA driver that was given by its name failed.

use nodeplug_wire::text::with_causes;

use crate::plugin::CallError;

/// Why [`Drivers::prepare`](super::Drivers::prepare) or
/// [`Drivers::unprepare`](super::Drivers::unprepare) failed for all of its claims.
///
/// ```no_run
/// use nodeplug::dra::{Claim, Drivers, Error};
///
/// # async fn example(drivers: Drivers, claims: &[Claim]) {
/// match drivers.prepare("gpu.example.com", claims).await {
///     Ok(results) => println!("{results:?}"),
///     Err(Error::NoDriver(name)) => println!("waiting for {name}"),
///     Err(error) => println!("{error}"),
/// }
/// # }
/// ```
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No instance of this driver is registered and reachable. Until the registry is synced, it
    /// may yet come.
    #[error("no DRA driver {0:?} is registered and reachable; check the name, and that it runs")]
    NoDriver(String),
    /// The call failed or hung, for this reason. To act on the reason, make the call through a
    /// [`Driver`](super::Driver).
    #[error("{0}")]
    Call(String),
}

impl Error {
    pub(super) fn call(driver: &str, error: &CallError) -> Self {
        Self::Call(format!("{driver}: {}", with_causes(error)))
    }
}
