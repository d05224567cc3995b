//! A `kubelet.sock` on which the test decides how each `Register` is answered.

use std::convert::Infallible;
use std::path::Path;

use nodeplug_sdk::Listener;
use nodeplug_sdk::proto::device::registration_server::{Registration, RegistrationServer};
use nodeplug_sdk::proto::device::{Empty, KUBELET_SOCKET, RegisterRequest};
use nodeplug_sdk::tonic::{self, Request, Response, Result, Status};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;

use crate::fixture::expect_in_time;

/// A fake kubelet. Dropping it simulates a crash: connections close and the socket file remains.
pub(crate) struct Kubelet {
    calls: mpsc::Receiver<Call>,
    server: JoinHandle<Infallible>,
}

/// A `Register` call that is waiting for its response.
struct Call {
    request: RegisterRequest,
    answer: oneshot::Sender<Result<()>>,
}

impl Kubelet {
    pub(crate) fn start(dir: &Path) -> Self {
        let (sender, calls) = mpsc::channel(1);
        let listener = Listener::bind_blocking(dir.join(KUBELET_SOCKET)).unwrap();
        let server = tokio::spawn(listener.serve(RegistrationServer::new(Service(sender))));
        Self { calls, server }
    }

    /// Waits for the next `Register`, and accepts it.
    pub(crate) async fn accept(&mut self) -> RegisterRequest {
        self.answer(Ok(())).await
    }

    /// Waits for the next `Register`, and fails it with `status`.
    pub(crate) async fn fail(&mut self, status: Status) {
        self.answer(Err(status)).await;
    }

    async fn answer(&mut self, answer: Result<()>) -> RegisterRequest {
        let call = expect_in_time("a plugin registers", self.calls.recv()).await;
        let call = call.unwrap();
        call.answer.send(answer).unwrap();
        call.request
    }
}

impl Drop for Kubelet {
    fn drop(&mut self) {
        self.server.abort();
    }
}

struct Service(mpsc::Sender<Call>);

#[tonic::async_trait]
impl Registration for Service {
    async fn register(&self, request: Request<RegisterRequest>) -> Result<Response<Empty>> {
        let (answer, answered) = oneshot::channel();
        let request = request.into_inner();

        // Either step fails only when the test has dropped the kubelet.
        let _ = self.0.send(Call { request, answer }).await;
        answered.await.map_err(|_| Status::aborted("stopping"))??;
        Ok(Response::new(Empty {}))
    }
}
