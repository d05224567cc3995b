//! Single requests to the API server, each under a deadline.

use std::fmt::Debug;
use std::time::Duration;

use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;

use super::error::Error;
use crate::api::release::minor_release;

const REQUEST_DEADLINE: Duration = Duration::from_secs(60);

/// Reads an object that is in no namespace. `None` means that it does not exist.
///
/// Dropping the future cancels the request.
///
/// # Errors
///
/// Fails if the API server cannot be reached, refuses, or does not answer within a minute.
pub async fn get<K>(client: &Client, name: &str) -> Result<Option<K>, Error>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug,
{
    let purpose = format!("read the {} {name}", K::kind(&()));
    let api = Api::<K>::all(client.clone());
    request(&purpose, api.get_opt(name)).await
}

/// Reads the minor release of the API server: 34 for 1.34.
///
/// Dropping the future cancels the request.
///
/// # Errors
///
/// Fails as [`get`] does, and for a version that [`minor_release`] cannot read.
pub async fn server_release(client: &Client) -> Result<u32, Error> {
    let version = request("read the server's version", client.apiserver_version()).await?;
    minor_release(&version.git_version).ok_or(Error::UnknownVersion(version.git_version))
}

/// Waits for the answer to a request, which errors name by its `purpose`.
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
            source: Box::new(source),
        }),
        Err(_) => Err(Error::TimedOut {
            purpose: purpose.into(),
            deadline: REQUEST_DEADLINE,
        }),
    }
}
