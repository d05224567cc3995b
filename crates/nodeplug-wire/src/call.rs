//! Calls to plugins: each has a deadline, and each failure names the call.

use std::time::Duration;

use tonic::{Code, Response, Status};

use crate::text::describe_status;

/// The size limit of every reply that does not list devices.
pub const MAX_REPLY: usize = 64 << 10;

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error("{method} gave no answer within {deadline:?}")]
    TimedOut {
        method: &'static str,
        deadline: Duration,
    },
    #[error("{method} failed: {}", describe_status(status))]
    Failed {
        method: &'static str,
        status: Box<Status>,
    },
}

impl CallError {
    pub fn is_unimplemented(&self) -> bool {
        matches!(self, Self::Failed { status, .. } if status.code() == Code::Unimplemented)
    }
}

pub async fn call<T>(
    method: &'static str,
    deadline: Duration,
    reply: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T, CallError> {
    match tokio::time::timeout(deadline, reply).await {
        Ok(Ok(response)) => Ok(response.into_inner()),
        Ok(Err(status)) => Err(CallError::Failed {
            method,
            status: Box::new(status),
        }),
        Err(_) => Err(CallError::TimedOut { method, deadline }),
    }
}
