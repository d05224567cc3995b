//! The version of Kubernetes.

use serde::{Deserialize, Serialize};

/// The API server's response to `/version`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Version {
    /// The full version, such as `v1.34.1`.
    pub git_version: String,
}

/// Returns the minor version number from a string such as `1.25`, `v1.25.3` or `v1.30.4-eks-1`.
pub fn minor_version(version: &str) -> Option<u32> {
    let rest = version.trim_start_matches('v').strip_prefix("1.")?;
    let digits = rest.split(|c: char| !c.is_ascii_digit()).next()?;
    digits.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::minor_version;

    #[test]
    fn the_v_prefix_the_patch_version_and_a_vendor_suffix_are_ignored() {
        assert_eq!(minor_version("1.25"), Some(25));
        assert_eq!(minor_version("v1.25.3"), Some(25));
        assert_eq!(minor_version("v1.30.4-eks-1"), Some(30));
        assert_eq!(minor_version("1.31+"), Some(31));
    }

    #[test]
    fn only_major_version_one_has_a_minor_version() {
        for version in ["", "1", "1.", "1.x", "2.0", "25"] {
            assert_eq!(minor_version(version), None, "{version}");
        }
    }
}
