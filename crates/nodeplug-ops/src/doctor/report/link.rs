//! A link: one step in the chain of dependencies from a pod or a node to a plugin.

use serde::Serialize;

/// One thing that a pod or a node depends on, and its state.
#[derive(Debug, Clone, Serialize)]
pub struct Link {
    /// The name of the chain that contains this link, such as `volume data`.
    pub of: String,
    /// The link's name, such as `claim`. The wording is for people, and may change.
    pub name: String,
    /// Whether the link is OK, broken or unknown.
    pub state: LinkState,
    /// What was observed. For a broken link, this is the code of its finding.
    pub text: String,
}

/// The state of a [`Link`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum LinkState {
    /// The link was checked and is OK.
    #[serde(rename = "sound")]
    Ok,
    /// The link has a finding, and the links after it were not checked.
    Broken,
    /// The link's state could not be read, or the step that it represents is still in progress.
    Unknown,
}
