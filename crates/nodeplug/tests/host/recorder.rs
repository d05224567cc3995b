//! A handler that accepts every plugin and records its calls.

use std::sync::{Arc, Mutex};

use nodeplug::{Handler, HandlerError, Plugin, Reason};

/// The plugin type that the fixture assigns to a [`Recorder`].
pub(crate) const PLUGIN_TYPE: &str = "Test";
/// `register` panics for a plugin of this name.
pub(crate) const PANICKING_NAME: &str = "panic";
/// `register` never returns for a plugin with this version.
pub(crate) const HANGING_VERSION: &str = "hang";

/// A handler that records its calls. Clones share the record.
#[derive(Clone, Default)]
pub(crate) struct Recorder(Arc<Mutex<Calls>>);

/// The calls so far, in order.
#[derive(Debug, Clone, Default)]
pub(crate) struct Calls {
    /// The plugin generation of each successful `register` call.
    pub(crate) registered: Vec<u64>,
    /// How many calls of `register` were left hanging.
    pub(crate) hung_count: usize,
    /// The plugin generation of each `deregister` call.
    pub(crate) deregistered: Vec<u64>,
    /// The reason that was passed to each `deregister` call.
    pub(crate) deregister_reasons: Vec<Reason>,
}

impl Recorder {
    pub(crate) fn calls(&self) -> Calls {
        self.0.lock().unwrap().clone()
    }

    /// Returns whether every other clone has been dropped, so that no further call can arrive.
    pub(crate) fn is_last_clone(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }
}

impl Handler for Recorder {
    type Instance = u64;

    async fn register(&self, plugin: &Plugin) -> Result<u64, HandlerError> {
        if plugin.name() == PANICKING_NAME {
            panic!("as the test asked");
        }
        if plugin.versions() == [HANGING_VERSION] {
            self.0.lock().unwrap().hung_count += 1;
            return std::future::pending().await;
        }

        let mut calls = self.0.lock().unwrap();
        calls.registered.push(plugin.generation());
        Ok(plugin.generation())
    }

    async fn deregister(&self, generation: u64, reason: Reason) {
        let mut calls = self.0.lock().unwrap();
        calls.deregistered.push(generation);
        calls.deregister_reasons.push(reason);
    }
}
