//! Keeps the inventory and the allocation file in step.
//!
//! The file fills the inventory once. From then on the inventory is the truth, and the file is read
//! only to check it. A change is written to the file first, and shows in the inventory after that.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use nodeplug_wire::text::with_causes;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use super::allocation::Allocation;
use super::allocation_file::AllocationFile;
use super::error::Error;
use super::file_content::FileContent;
use super::inventory::Inventory;
use crate::runtime::lock;

/// The inventory and its file. The futures that write must be run to completion.
#[derive(Debug)]
pub(super) struct Store {
    inventory: Mutex<Inventory>,
    /// Sent to after each edit of the inventory.
    changes: watch::Sender<()>,
    file: AllocationFile,
    /// Where both are locked, this comes before `inventory`.
    file_state: Mutex<FileState>,
    /// Held from reading the inventory for a write until the inventory shows that write.
    write_lock: tokio::sync::Mutex<()>,
    /// Lets one write do for all the resources that registered at once.
    remember_lock: tokio::sync::Mutex<()>,
}

/// What is known of the file.
#[derive(Debug, Default)]
struct FileState {
    /// Whether it has filled the inventory.
    is_loaded: bool,
    /// Whether the latest read failed.
    is_unusable: bool,
    /// The resources that it named when it was loaded or last written.
    resources: BTreeSet<String>,
}

impl Store {
    /// Reads the file, if it is there. This blocks on the disk.
    pub(super) fn open(path: PathBuf) -> Self {
        let store = Self {
            inventory: Mutex::default(),
            changes: watch::Sender::default(),
            file: AllocationFile::new(path),
            file_state: Mutex::default(),
            write_lock: tokio::sync::Mutex::default(),
            remember_lock: tokio::sync::Mutex::default(),
        };
        if let Err(error) = store.on_read(store.file.read()) {
            tracing::warn!("{error}");
        }
        store
    }

    /// Locks the inventory for reading. Changes go through [`edit`](Self::edit).
    pub(super) fn inventory(&self) -> MutexGuard<'_, Inventory> {
        lock(&self.inventory)
    }

    /// Changes the inventory, and tells those who watch it.
    pub(super) fn edit(&self, edit: impl FnOnce(&mut Inventory)) {
        edit(&mut lock(&self.inventory));
        self.changes.send_replace(());
    }

    pub(super) fn subscribe(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// Reads the file again if it was unusable, and fails if it still is. This blocks on the disk.
    pub(super) fn check_for_repair(&self) -> Result<(), Error> {
        if !lock(&self.file_state).is_unusable {
            return Ok(());
        }
        self.on_read(self.file.read())
    }

    /// Fails if the file is unusable, and writes it again if it has been lost.
    ///
    /// An answer promises that its allocation is on disk, also when it repeats an earlier one and
    /// somebody has moved the file away since.
    pub(super) async fn check_file(&self) -> Result<(), Error> {
        let _write_lock = self.write_lock.lock().await;
        self.read_file().await?;
        if !self.file.exists() && self.inventory().has_allocations() {
            let content = self.content_to_write().await?;
            self.write_file(content).await?;
        }
        Ok(())
    }

    /// Records an allocation whose devices have been reserved.
    pub(super) async fn add(&self, allocation: Allocation) -> Result<(), Error> {
        let allocation = Arc::new(allocation);
        let _write_lock = self.write_lock.lock().await;
        let mut content = self.content_to_write().await?;
        content.allocations.push(allocation.clone());
        self.write_file(content).await?;
        self.edit(|inventory| inventory.add_allocation(allocation));
        Ok(())
    }

    /// Removes an owner's allocations, and frees their devices.
    pub(super) async fn remove_owner(&self, owner: &str) -> Result<(), Error> {
        let _write_lock = self.write_lock.lock().await;
        let mut content = self.content_to_write().await?;
        content
            .allocations
            .retain(|allocation| allocation.owner() != owner);
        self.write_file(content).await?;
        self.edit(|inventory| inventory.remove_owner(owner, Instant::now()));
        Ok(())
    }

    /// Writes a new resource's name down, so that it is awaited after a restart.
    pub(super) async fn remember(&self, resource: &str) {
        let _remember_lock = self.remember_lock.lock().await;
        let is_due = {
            let state = lock(&self.file_state);
            state.is_loaded && !state.resources.contains(resource)
        };
        if is_due && let Err(error) = self.write_inventory().await {
            tracing::warn!(name = resource, "{}", with_causes(&error));
        }
    }

    async fn write_inventory(&self) -> Result<(), Error> {
        let _write_lock = self.write_lock.lock().await;
        let content = self.content_to_write().await?;
        self.write_file(content).await
    }

    /// What the file should hold now. It fails if the file has become unusable since it was
    /// loaded, for such a file must not be overwritten either.
    async fn content_to_write(&self) -> Result<FileContent, Error> {
        self.read_file().await?;
        Ok(self.inventory().file_content(Instant::now()))
    }

    async fn read_file(&self) -> Result<(), Error> {
        let file = self.file.clone();
        let result = spawn_blocking(move || file.read())
            .await
            .map_err(|_| Error::Stopping)?;
        self.on_read(result)
    }

    /// Notes how a read went, and fills the inventory from the first one that succeeds.
    fn on_read(&self, result: Result<FileContent, Error>) -> Result<(), Error> {
        let mut state = lock(&self.file_state);
        state.is_unusable = result.is_err();
        if let Ok(content) = &result
            && !state.is_loaded
        {
            lock(&self.inventory).load(content, Instant::now());
            state.resources = content.resources.clone();
            state.is_loaded = true;
        }
        // Whether the file is usable shows in the manager's warning, so it is worth a look too.
        self.changes.send_replace(());
        result?;
        Ok(())
    }

    /// The caller holds `write_lock`.
    async fn write_file(&self, content: FileContent) -> Result<(), Error> {
        let resources = content.resources.clone();
        let file = self.file.clone();
        spawn_blocking(move || file.write(&content))
            .await
            .map_err(|_| Error::Stopping)??;
        lock(&self.file_state).resources = resources;
        Ok(())
    }
}
