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
pub(crate) struct FakeKubelet {
    calls: mpsc::Receiver<RegisterCall>,
    server: JoinHandle<Infallible>,
}

/// A `Register` call that is waiting for its response.
struct RegisterCall {
    request: RegisterRequest,
    answer: oneshot::Sender<Result<()>>,
}

impl FakeKubelet {
    pub(crate) fn start(dir: &Path) -> Self {
        let (sender, calls) = mpsc::channel(1);
        let listener = Listener::bind_blocking(dir.join(KUBELET_SOCKET)).unwrap();
        let server = tokio::spawn(listener.serve(RegistrationServer::new(Service(sender))));
        Self { calls, server }
    }

    /// Waits for the next `Register`, and accepts it.
    pub(crate) async fn accept_register(&mut self) -> RegisterRequest {
        self.answer_register(Ok(())).await
    }

    /// Waits for the next `Register`, and fails it with `status`.
    pub(crate) async fn fail_register(&mut self, status: Status) {
        self.answer_register(Err(status)).await;
    }

    async fn answer_register(&mut self, answer: Result<()>) -> RegisterRequest {
        let call = expect_in_time("a plugin registers", self.calls.recv()).await;
        let call = call.unwrap();
        call.answer.send(answer).unwrap();
        call.request
    }
}

impl Drop for FakeKubelet {
    fn drop(&mut self) {
        self.server.abort();
    }
}

struct Service(mpsc::Sender<RegisterCall>);

#[tonic::async_trait]
impl Registration for Service {
    async fn register(&self, request: Request<RegisterRequest>) -> Result<Response<Empty>> {
        let (answer, answer_receiver) = oneshot::channel();
        let request = request.into_inner();

        // Either step fails only when the test has dropped the kubelet.
        let _ = self.0.send(RegisterCall { request, answer }).await;
        answer_receiver
            .await
            .map_err(|_| Status::aborted("stopping"))??;
        Ok(Response::new(Empty {}))
    }
}
