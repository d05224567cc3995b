//! One step of the way from a pod or a node to a plugin.

use serde::Serialize;

/// One thing that a pod or a node depends on, and how it stands.
///
/// ```
/// use nodeplug_diagnose::doctor::{Link, LinkState};
///
/// fn print_if_sound(link: &Link) {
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

/// How a [`Link`] stands. See [`Link`] for an example.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum LinkState {
    /// It was seen to hold.
    Sound,
    /// It has a finding, and the links after it were not looked at.
    Broken,
    /// It could not be read, or may yet turn out either way.
    Unknown,
}

impl Link {
    /// The chain that it is a part of, such as `volume data`.
    pub fn of(&self) -> &str {
        &self.of
    }

    /// What it is, such as `claim`. The wording is for people, and may change.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether it holds.
    pub fn state(&self) -> LinkState {
        self.state
    }

    /// What was seen. For a broken link, that is the code of its finding.
    pub fn text(&self) -> &str {
        &self.text
    }
}
