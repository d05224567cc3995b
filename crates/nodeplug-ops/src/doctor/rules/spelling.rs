//! Suggests the intended name for a misspelled one.

/// Returns the name in `known` that is closest to `name`, if it is close enough to be a typo.
pub(crate) fn closest_match<'a>(
    name: &str,
    known: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    let lower_case = name.to_lowercase();
    let distance = |other: &str| strsim::damerau_levenshtein(&lower_case, &other.to_lowercase());
    let max_distance = (name.len() / 4).clamp(1, 4);

    let others = known.into_iter().filter(|other| *other != name);
    others
        .min_by_key(|other| distance(other))
        .filter(|other| distance(other) <= max_distance)
}

/// Returns a "Did you mean" sentence to append to a message, or an empty string.
pub(crate) fn did_you_mean(similar_name: Option<&str>) -> String {
    similar_name
        .map(|name| format!(". Did you mean {name}?"))
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_similar_name_is_suggested() {
        let known = ["nfs.csi.k8s.io", "csi.example.com"];
        assert_eq!(
            closest_match("csi.exmaple.com", known),
            Some("csi.example.com")
        );
        assert_eq!(
            closest_match("CSI.EXAMPLE.COM", known),
            Some("csi.example.com")
        );
        assert_eq!(closest_match("ebs.csi.aws.com", known), None);
    }
}
