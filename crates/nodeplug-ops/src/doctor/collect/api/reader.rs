//! Reads objects and logs from the API server. A failed read is stored as a value and does not
//! abort the examination, so that a user with few permissions still gets the rest of the report.

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
pub(crate) use nodeplug_kube::api::paths::encode;
use nodeplug_kube::{ApiClient, api};
use serde::de::DeserializeOwned;
use tokio::sync::OnceCell;
use tokio::time::{Instant, timeout_at};

use crate::command_client;
use crate::doctor::facts::{ReadFailure, ReadResult};
use crate::survey::{self, Progress};

pub(crate) struct Reader<'a> {
    client: api::Client,
    pub(crate) progress: Progress<'a>,
    deadline: Option<Instant>,
    /// Replaces the API server's clock.
    fixed_time: Option<Timestamp>,
    /// The results of [`once`](Self::once). Each value is a `OnceCell`.
    shared_reads: Mutex<HashMap<String, Arc<dyn Any + Send + Sync>>>,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(transport: impl ApiClient, progress: Progress<'a>) -> Self {
        Self {
            client: command_client(transport),
            progress,
            deadline: None,
            fixed_time: None,
            shared_reads: Mutex::default(),
        }
    }

    /// Sets one overall deadline for all later reads.
    pub(crate) fn with_timeout(mut self, timeout: Duration) -> Self {
        self.deadline = Some(Instant::now() + timeout);
        self
    }

    /// Stops the clock, for facts that were saved at that time.
    pub(crate) fn at_time(mut self, time: Timestamp) -> Self {
        self.fixed_time = Some(time);
        self
    }

    /// Returns the client for one read. If the pause after a 429 would outlast the deadline, the
    /// read fails at once, so that the report names the 429 and not a timeout.
    pub(crate) fn client(&self) -> api::Client {
        let client = self.client.clone();
        match self.deadline {
            Some(deadline) => client.throttle_cutoff(deadline),
            None => client,
        }
    }

    /// Returns the current time by the API server's clock, to within a second.
    pub(crate) fn now(&self) -> Timestamp {
        self.fixed_time.unwrap_or_else(|| self.client.server_time())
    }

    /// Runs only the first `read` that has this key, and gives its result to every caller. Many pods
    /// may depend on the same list.
    pub(crate) async fn once<T: Clone + Send + Sync + 'static>(
        &self,
        key: &str,
        read: impl Future<Output = T>,
    ) -> T {
        let read = Box::pin(read);
        let cell = {
            let mut reads = self
                .shared_reads
                .lock()
                .unwrap_or_else(PoisonError::into_inner);
            let cell = reads.entry(key.to_owned());
            Arc::clone(cell.or_insert_with(|| Arc::new(OnceCell::<T>::new())))
        };
        match cell.downcast::<OnceCell<T>>() {
            Ok(cell) => cell.get_or_init(|| read).await.clone(),
            Err(_) => read.await,
        }
    }

    /// Stores a result for [`once`](Self::once) that a wider list has already provided.
    pub(crate) fn remember<T: Send + Sync + 'static>(&self, key: &str, value: T) {
        let mut reads = self
            .shared_reads
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        reads.insert(key.to_owned(), Arc::new(OnceCell::new_with(Some(value))));
    }

    /// Reads an object, or returns `None` if it does not exist. `what` describes it in messages.
    pub(crate) async fn get<T: DeserializeOwned>(
        &self,
        what: &str,
        path: &str,
    ) -> ReadResult<Option<T>> {
        self.run_request(what, self.client().get(path)).await
    }

    /// Reads all pages of a list. `path` may include a query.
    pub(crate) async fn list<T: DeserializeOwned>(
        &self,
        what: &str,
        path: &str,
    ) -> ReadResult<Vec<T>> {
        self.list_filtered(what, path, Some).await
    }

    /// Like [`list`](Self::list), but keeps only the objects that `keep` returns, so that the whole
    /// list is never in memory at once.
    pub(crate) async fn list_filtered<T: DeserializeOwned>(
        &self,
        what: &str,
        path: &str,
        keep: impl FnMut(T) -> Option<T>,
    ) -> ReadResult<Vec<T>> {
        self.list_first(usize::MAX, what, path, keep).await
    }

    /// Like [`list_filtered`](Self::list_filtered), but requests no further page once `count`
    /// objects have been read.
    pub(crate) async fn list_first<T: DeserializeOwned>(
        &self,
        count: usize,
        what: &str,
        path: &str,
        mut keep: impl FnMut(T) -> Option<T>,
    ) -> ReadResult<Vec<T>> {
        let client = self.client();
        let mut objects = Vec::new();
        let visit = |object| objects.extend(keep(object));
        let listing = survey::list_each_up_to(count, &client, path, self.progress, visit);
        self.run_request(what, listing).await?;
        Ok(objects)
    }

    /// Passes each object of a list to `visit`.
    pub(crate) async fn for_each<T: DeserializeOwned>(
        &self,
        what: &str,
        path: &str,
        visit: impl FnMut(T),
    ) -> ReadResult<()> {
        let client = self.client();
        let listing = survey::list_each_up_to(usize::MAX, &client, path, self.progress, visit);
        self.run_request(what, listing).await
    }

    /// Runs `request`, which reads `what`, under the reader's overall deadline if it has one.
    pub(crate) async fn run_request<T>(
        &self,
        what: &str,
        request: impl Future<Output = Result<T, api::Error>>,
    ) -> ReadResult<T> {
        let result = match self.deadline {
            Some(deadline) => timeout_at(deadline, request).await,
            None => Ok(request.await),
        };
        match result {
            Ok(result) => result.map_err(|error| read_failure(what, error.message())),
            Err(_) => Err(read_failure(what, "the API server did not respond in time")),
        }
    }
}

fn read_failure(what: &str, reason: &str) -> ReadFailure {
    ReadFailure {
        what: what.to_owned(),
        reason: reason.to_owned(),
    }
}
