//! Parses the minor release out of a Kubernetes version string.

/// Returns the minor release of a version such as `1.25`, `v1.25.3` or `v1.30.4-eks-1`.
#[cfg_attr(not(feature = "kube"), expect(unreachable_pub))]
pub fn minor_release(version: &str) -> Option<u32> {
    let rest = version.trim_start_matches('v').strip_prefix("1.")?;
    let digits = rest.split(|c: char| !c.is_ascii_digit()).next()?;
    digits.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::minor_release;

    #[test]
    fn a_prefix_a_patch_and_a_vendors_suffix_are_ignored() {
        assert_eq!(minor_release("1.25"), Some(25));
        assert_eq!(minor_release("v1.25.3"), Some(25));
        assert_eq!(minor_release("v1.30.4-eks-1"), Some(30));
        assert_eq!(minor_release("1.31+"), Some(31));
    }

    #[test]
    fn only_major_version_one_has_a_minor_release() {
        for version in ["", "1", "1.", "1.x", "2.0", "25"] {
            assert_eq!(minor_release(version), None, "{version}");
        }
    }
}
