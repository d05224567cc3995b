//! The content of the allocation file, and its validation.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io::{self, Write};
use std::sync::Arc;

use nodeplug_util::records::{InvalidRecordError, from_json};
use nodeplug_wire::names::check_resource_name;

use super::allocation::Allocation;
use super::record::{AllocationRecord, FileRecord, VERSION};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct FileContent {
    /// The resources whose plugins the host expects to register again after a restart.
    pub(super) resources: BTreeSet<String>,
    pub(super) allocations: Vec<Arc<StoredAllocation>>,
}

/// An allocation together with its serialised JSON record. Every write of the file includes all
/// records, so each is serialised once and then copied.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct StoredAllocation {
    json: Box<[u8]>,
    pub(super) allocation: Allocation,
}

impl StoredAllocation {
    pub(super) fn new(allocation: Allocation) -> Arc<Self> {
        let record = AllocationRecord::from(allocation.clone());
        // A record has only strings, lists and maps with string keys, so this cannot fail.
        let json = serde_json::to_vec(&record).unwrap_or_default().into();
        Arc::new(Self { json, allocation })
    }
}

impl FileContent {
    /// Writes the content as JSON, in the format of [`FileRecord`].
    pub(super) fn write_json(&self, out: &mut impl Write) -> io::Result<()> {
        write!(out, r#"{{"version":{VERSION},"resources":"#)?;
        serde_json::to_writer(&mut *out, &self.resources)?;
        out.write_all(br#","allocations":["#)?;
        for (index, stored) in self.allocations.iter().enumerate() {
            if index > 0 {
                out.write_all(b",")?;
            }
            out.write_all(&stored.json)?;
        }
        out.write_all(b"]}")
    }

    pub(super) fn allocations(&self) -> impl Iterator<Item = &Allocation> {
        self.allocations.iter().map(|stored| &stored.allocation)
    }

    pub(super) fn allocations_owned_by(&self, owner: &str) -> impl Iterator<Item = &Allocation> {
        self.allocations()
            .filter(move |allocation| allocation.owner() == owner)
    }

    pub(super) fn without_owners(mut self, owners: &[&str]) -> Self {
        if !owners.is_empty() {
            let owners: HashSet<_> = owners.iter().copied().collect();
            self.allocations
                .retain(|stored| !owners.contains(stored.allocation.owner()));
        }
        self
    }

    pub(super) fn parse(bytes: &[u8]) -> Result<Self, InvalidRecordError> {
        let file: FileRecord = from_json(bytes, VERSION)?;
        let allocations = file
            .allocations
            .into_iter()
            .map(|record| StoredAllocation::new(record.into_allocation()));
        let content = Self {
            resources: file.resources,
            allocations: allocations.collect(),
        };
        content.check_names()?;
        content.check_for_duplicates()?;
        Ok(content)
    }

    fn check_names(&self) -> Result<(), InvalidRecordError> {
        for name in &self.resources {
            check_resource_name(name).map_err(InvalidRecordError::content)?;
        }
        for allocation in self.allocations() {
            check_resource_name(allocation.resource()).map_err(InvalidRecordError::content)?;
        }
        Ok(())
    }

    /// Checks that no owner and no device appears twice within one resource. A reused device may
    /// appear more than once.
    fn check_for_duplicates(&self) -> Result<(), InvalidRecordError> {
        let mut keys = HashSet::new();
        let mut holders: HashMap<_, Vec<&Allocation>> = HashMap::new();
        for allocation in self.allocations() {
            let resource = allocation.resource();
            if !keys.insert(allocation.key()) {
                return Err(duplicate_error(resource));
            }
            for id in allocation.device_ids() {
                let others = holders.entry((resource, id)).or_default();
                if !others.iter().all(|other| other.may_share_with(allocation)) {
                    return Err(duplicate_error(resource));
                }
                others.push(allocation);
            }
        }
        Ok(())
    }
}

fn duplicate_error(resource: &str) -> InvalidRecordError {
    InvalidRecordError::Content(format!(
        "an owner or a device of {resource} is listed twice"
    ))
}
