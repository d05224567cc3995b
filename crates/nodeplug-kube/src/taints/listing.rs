//! All objects of one kind, as a watch has shown them.

use std::collections::{HashMap, HashSet};

use super::objects::Trimmed;
use crate::api::watch::Event;

#[derive(Debug)]
pub(super) struct Listing<T> {
    objects: HashMap<String, T>,
    /// Those that the list under way has not had yet. At its end they have gone between watches.
    unlisted: HashSet<String>,
    has_been_listed: bool,
}

impl<T: PartialEq> Listing<T> {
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

    /// Takes an event, and gives the names of which something that matters has changed.
    pub(super) fn apply(
        &mut self,
        event: Event<Trimmed>,
        convert: impl Fn(Trimmed) -> T,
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
