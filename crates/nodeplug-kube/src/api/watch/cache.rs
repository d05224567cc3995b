//! A cache of all objects of one kind, kept up to date by watch events.

use std::collections::{HashMap, HashSet};

use super::Event;

/// Holds one value for each object that a [`Watch`](super::Watch) reports, keyed by name. It also
/// notices objects that were deleted between two watch requests.
///
/// ```
/// use nodeplug_kube::api::{Cache, Event};
///
/// let mut cache = Cache::default();
/// cache.apply(Event::Changed(("a".to_owned(), 1)));
/// cache.apply(Event::ListStarted);
/// assert_eq!(cache.apply(Event::ListEnded), ["a"]);
/// assert_eq!(cache.get("a"), None);
/// ```
#[derive(Debug)]
pub struct Cache<T> {
    objects: HashMap<String, T>,
    /// Cached objects that the current list has not returned yet. Those that remain when the list
    /// ends were deleted between two watch requests.
    not_yet_listed: HashSet<String>,
    has_been_listed: bool,
}

impl<T> Default for Cache<T> {
    fn default() -> Self {
        Self {
            objects: HashMap::new(),
            not_yet_listed: HashSet::new(),
            has_been_listed: false,
        }
    }
}

impl<T: PartialEq> Cache<T> {
    /// Returns the value for the object with this name.
    pub fn get(&self, name: &str) -> Option<&T> {
        self.objects.get(name)
    }

    /// Returns the number of objects.
    pub fn count(&self) -> usize {
        self.objects.len()
    }

    /// Returns whether the first list is complete. Until then, a missing object may still exist.
    pub fn has_been_listed(&self) -> bool {
        self.has_been_listed
    }

    /// Applies an event, and returns the names of the objects that were added, changed or removed.
    ///
    /// The event carries an object's name and the value to cache for it. Use [`Event::map`] to
    /// convert a watch's event to that form.
    pub fn apply(&mut self, event: Event<(String, T)>) -> Vec<String> {
        match event {
            Event::ListStarted => {
                self.not_yet_listed = self.objects.keys().cloned().collect();
                Vec::new()
            }
            Event::Listed((name, value)) | Event::Changed((name, value)) => {
                self.not_yet_listed.remove(&name);
                if self.objects.get(&name) == Some(&value) {
                    return Vec::new();
                }
                self.objects.insert(name.clone(), value);
                vec![name]
            }
            Event::ListEnded => {
                self.has_been_listed = true;
                let deleted = std::mem::take(&mut self.not_yet_listed);
                self.objects.retain(|name, _| !deleted.contains(name));
                deleted.into_iter().collect()
            }
            Event::Deleted((name, _)) => {
                self.objects.remove(&name);
                vec![name]
            }
        }
    }
}
