//! Suggests the intended name for a misspelled one.

/// Returns the name in `known` that is closest to `name`, if it is close enough to be a typo.
pub fn closest_match<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let lower_case = name.to_lowercase();
    let distance = |other: &str| strsim::damerau_levenshtein(&lower_case, &other.to_lowercase());
    let max_distance = (name.len() / 4).clamp(1, 4);

    let others = known.into_iter().filter(|other| *other != name);
    others
        .min_by_key(|other| distance(other))
        .filter(|other| distance(other) <= max_distance)
}

/// Returns a "Did you mean" sentence to append to a message, or an empty string.
pub fn did_you_mean(similar_name: Option<&str>) -> String {
    similar_name
        .map(|name| format!(". Did you mean {name}?"))
        .unwrap_or_default()
}

/// Returns advice for a `name` that is not among `known`: the intended name if it looks like a typo,
/// and otherwise the whole list. `plural` says what the names are, as in "options".
pub fn suggest(name: &str, plural: &str, known: &[&str]) -> String {
    match closest_match(name, known.iter().copied()) {
        Some(closest) => format!("did you mean {closest}?"),
        None if known.is_empty() => format!("there are no {plural}"),
        None => format!("the {plural} are: {}", known.join(", ")),
    }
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
