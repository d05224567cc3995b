//! A cache of all objects of one kind, kept up to date by watch events.

use std::collections::{HashMap, HashSet};

use super::objects::PartialObject;
use crate::api::watch::Event;

#[derive(Debug)]
pub(super) struct ObjectCache<T> {
    objects: HashMap<String, T>,
    /// Cached objects that the current list has not returned yet. Those that remain when the list
    /// ends were deleted between two watch requests.
    unlisted: HashSet<String>,
    has_been_listed: bool,
}

impl<T: PartialEq> ObjectCache<T> {
    pub(super) fn new() -> Self {
        Self {
            objects: HashMap::new(),
            unlisted: HashSet::new(),
            has_been_listed: false,
        }
    }

    pub(super) fn get(&self, name: &str) -> Option<&T> {
        self.objects.get(name)
    }

    pub(super) fn len(&self) -> usize {
        self.objects.len()
    }

    pub(super) fn has_been_listed(&self) -> bool {
        self.has_been_listed
    }

    /// Applies an event, and returns the names of the objects that were added, deleted, or changed
    /// in a field that the cache keeps.
    pub(super) fn apply(
        &mut self,
        event: Event<PartialObject>,
        convert: impl Fn(PartialObject) -> T,
    ) -> Vec<String> {
        match event {
            Event::ListStarted => {
                self.unlisted = self.objects.keys().cloned().collect();
                Vec::new()
            }
            Event::Listed(object) | Event::Changed(object) => {
                let name = object.name();
                let object = convert(object);
                self.unlisted.remove(&name);
                if self.objects.get(&name) == Some(&object) {
                    return Vec::new();
                }
                self.objects.insert(name.clone(), object);
                vec![name]
            }
            Event::ListEnded => {
                self.has_been_listed = true;
                let gone = std::mem::take(&mut self.unlisted);
                self.objects.retain(|name, _| !gone.contains(name));
                gone.into_iter().collect()
            }
            Event::Deleted(object) => {
                self.objects.remove(&object.name());
                vec![object.name()]
            }
        }
    }
}
