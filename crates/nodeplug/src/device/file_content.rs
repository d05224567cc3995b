//! What the allocation file holds, and the checks that it must pass.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use nodeplug_wire::names::check_resource_name;

use super::allocation::Allocation;
use super::record::{AllocationRecord, FileRecord, Header, VERSION};

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct FileContent {
    /// The resources to await after a restart.
    pub(super) resources: BTreeSet<String>,
    pub(super) allocations: Vec<Arc<Allocation>>,
}

/// Why the bytes cannot be used. The message continues a sentence that starts with the file's name.
#[derive(Debug, thiserror::Error)]
pub(super) enum ParseError {
    #[error("is damaged ({0}). Restore it")]
    Damaged(String),
    #[error("has the newer format {0}. Run the nodeplug that wrote it")]
    NewerFormat(u64),
}

impl FileContent {
    pub(super) fn to_json(&self) -> serde_json::Result<Vec<u8>> {
        let records = self
            .allocations
            .iter()
            .map(|allocation| AllocationRecord::from(Allocation::clone(allocation)));
        serde_json::to_vec(&FileRecord {
            version: VERSION,
            resources: self.resources.clone(),
            allocations: records.collect(),
        })
    }

    pub(super) fn parse(bytes: &[u8]) -> Result<Self, ParseError> {
        let header: Header = serde_json::from_slice(bytes).map_err(damaged)?;
        match header.version {
            VERSION => {}
            0 => return Err(damaged("there is no version 0")),
            newer => return Err(ParseError::NewerFormat(newer)),
        }

        let file: FileRecord = serde_json::from_slice(bytes).map_err(damaged)?;
        let allocations = file
            .allocations
            .into_iter()
            .map(|record| Arc::new(record.into_allocation()));
        let content = Self {
            resources: file.resources,
            allocations: allocations.collect(),
        };
        content.check_names()?;
        content.check_for_duplicates()?;
        Ok(content)
    }

    fn check_names(&self) -> Result<(), ParseError> {
        for name in &self.resources {
            check_resource_name(name).map_err(damaged)?;
        }
        for allocation in &self.allocations {
            check_resource_name(allocation.resource()).map_err(damaged)?;
        }
        Ok(())
    }

    /// Within one resource, each owner and each device may appear once.
    fn check_for_duplicates(&self) -> Result<(), ParseError> {
        let mut keys = HashSet::new();
        let mut devices = HashSet::new();
        for allocation in &self.allocations {
            let resource = allocation.resource();
            if !keys.insert(allocation.key()) {
                return Err(listed_twice(resource));
            }
            for id in allocation.device_ids() {
                if !devices.insert((resource, id)) {
                    return Err(listed_twice(resource));
                }
            }
        }
        Ok(())
    }
}

fn damaged(reason: impl ToString) -> ParseError {
    ParseError::Damaged(reason.to_string())
}

fn listed_twice(resource: &str) -> ParseError {
    damaged(format!(
        "an owner or a device of {resource} is listed twice"
    ))
}
