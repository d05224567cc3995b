//! A link: one step in the chain of dependencies from a pod or a node to a plugin.

use serde::Serialize;

/// One thing that a pod or a node depends on, and its state.
///
/// ```
/// use nodeplug_ops::doctor::{Link, LinkState};
///
/// fn print_if_ok(link: &Link) {
///     if link.state() == LinkState::Sound {
///         println!("{}, {}: {}", link.of(), link.name(), link.text());
///     }
/// }
/// ```
#[derive(Debug, Clone, Serialize)]
pub struct Link {
    pub(super) of: String,
    pub(super) name: String,
    pub(super) state: LinkState,
    pub(super) text: String,
}

/// The state of a [`Link`]. See [`Link`] for an example.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum LinkState {
    /// The link was checked and is OK.
    Sound,
    /// The link has a finding, and the links after it were not checked.
    Broken,
    /// The link could not be read, or is still in progress.
    Unknown,
}

impl Link {
    /// Returns the name of the chain that contains this link, such as `volume data`.
    pub fn of(&self) -> &str {
        &self.of
    }

    /// Returns the link's name, such as `claim`. The wording is for people, and may change.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns whether the link is OK, broken or unknown.
    pub fn state(&self) -> LinkState {
        self.state
    }

    /// Returns what was observed. For a broken link, this is the code of its finding.
    pub fn text(&self) -> &str {
        &self.text
    }
}
