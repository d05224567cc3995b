//! Single requests to the API server, each with a deadline.

use std::fmt::Debug;
use std::time::Duration;

use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;

use super::error::Error;
use crate::api::unwrap_service_error;
use crate::objects::minor_release;

const REQUEST_DEADLINE: Duration = Duration::from_secs(60);

/// Reads a cluster-scoped object. Returns `None` if it does not exist.
///
/// Dropping the future cancels the request.
///
/// # Errors
///
/// Fails if the API server is unreachable, returns an error, or does not respond within a minute.
pub async fn get<K>(client: &Client, name: &str) -> Result<Option<K>, Error>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug,
{
    let purpose = format!("read the {} {name}", K::kind(&()));
    let api = Api::<K>::all(client.clone());
    request(&purpose, api.get_opt(name)).await
}

/// Reads the minor release of the API server, such as 34 for 1.34.
///
/// Dropping the future cancels the request.
///
/// # Errors
///
/// Fails as [`get`] does, and also if [`minor_release`] cannot parse the version.
pub async fn server_release(client: &Client) -> Result<u32, Error> {
    let version = request("read the server's version", client.apiserver_version()).await?;
    minor_release(&version.git_version).ok_or(Error::UnknownVersion(version.git_version))
}

/// Awaits a request with a deadline. Errors read "cannot `purpose`".
pub async fn request<T>(
    purpose: &str,
    answer: impl Future<Output = kube::Result<T>>,
) -> Result<T, Error> {
    match tokio::time::timeout(REQUEST_DEADLINE, answer).await {
        Ok(Ok(answer)) => Ok(answer),
        Ok(Err(kube::Error::Api(status))) => Err(Error::Refused {
            purpose: purpose.into(),
            message: status.message,
        }),
        Ok(Err(source)) => Err(Error::Request {
            purpose: purpose.into(),
            source: unwrap_service_error(source),
        }),
        Err(_) => Err(Error::TimedOut {
            purpose: purpose.into(),
            deadline: REQUEST_DEADLINE,
        }),
    }
}
