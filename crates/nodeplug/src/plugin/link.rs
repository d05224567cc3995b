use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use nodeplug_wire::{Connection, FileId};

use crate::model::{Cause, HandlerError};
use crate::runtime::lock;

/// The one connection to a socket, shared by the handshake, the handler and the watch for a crash.
#[derive(Debug)]
pub(crate) struct Link {
    path: PathBuf,
    /// If set, a socket that has replaced this file is not talked to: it is another generation.
    file: Option<FileId>,
    connection: Mutex<Option<Connection>>,
}

impl Link {
    pub(crate) fn new(path: PathBuf, file: Option<FileId>) -> Arc<Self> {
        Arc::new(Self {
            path,
            file,
            connection: Mutex::new(None),
        })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) async fn connect(&self) -> Result<Connection, HandlerError> {
        if let Some(open) = lock(&self.connection)
            .clone()
            .filter(|connection| !connection.is_closed())
        {
            return Ok(open);
        }
        let connection = Connection::dial(&self.path)
            .await
            .map_err(HandlerError::dial)?;
        if self
            .file
            .is_some_and(|file| FileId::at(&self.path).ok() != Some(file))
        {
            let error = HandlerError::passing(format!("{} has been replaced", self.path.display()));
            return Err(error.with_cause(Cause::Missing));
        }
        *lock(&self.connection) = Some(connection.clone());
        Ok(connection)
    }

    pub(crate) fn disconnect(&self) {
        lock(&self.connection).take();
    }
}
