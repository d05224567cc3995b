//! The errors of calling a DRA driver by name.

use nodeplug_util::text::with_causes;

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
    /// No instance of this driver is registered and reachable. Until the registry is synced, the
    /// driver may simply not have been discovered yet.
    #[error(
        "no DRA driver {0:?} is registered and reachable; check its name, and that it is running"
    )]
    NoDriver(String),
    /// The call failed or timed out, and the string is the reason. To get a typed error, make the
    /// call through a [`Driver`](super::Driver).
    #[error("{0}")]
    Call(String),
}

impl Error {
    pub(super) fn call(driver: &str, error: &CallError) -> Self {
        Self::Call(format!("{driver}: {}", with_causes(error)))
    }
}
