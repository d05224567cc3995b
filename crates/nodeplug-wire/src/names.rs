//! Validates the names that plugins choose, using the rules of Kubernetes.

/// The maximum length of a driver name, a label value, or the part of a qualified name after the
/// `/`.
const MAX_SHORT_NAME_LENGTH: usize = 63;
/// The maximum length of a DNS subdomain name.
const MAX_SUBDOMAIN_LENGTH: usize = 253;
/// The maximum number of characters of an invalid name that an error quotes. The longest valid name
/// has 317 characters.
const MAX_QUOTED_CHARS: usize = 320;

/// The error for an invalid name. The message states the rule that the name violates.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{name:?} is not a valid {what}: {rule}")]
pub struct InvalidName {
    name: String,
    what: &'static str,
    rule: &'static str,
}

impl InvalidName {
    fn new(name: &str, what: &'static str, rule: &'static str) -> Self {
        Self {
            name: name.chars().take(MAX_QUOTED_CHARS).collect(),
            what,
            rule,
        }
    }
}

/// Checks the name of a CSI or DRA driver.
///
/// # Errors
///
/// Returns an error unless `name` is a DNS subdomain name of at most 63 characters. Upper-case
/// letters are allowed.
pub fn check_driver_name(name: &str) -> Result<(), InvalidName> {
    if name.len() <= MAX_SHORT_NAME_LENGTH && is_subdomain(&name.to_ascii_lowercase()) {
        return Ok(());
    }
    let rule = "use 1 to 63 letters, digits, '-' and '.', like disk.example.com";
    Err(InvalidName::new(name, "driver name", rule))
}

/// Checks the name of a device plugin's resource.
///
/// # Errors
///
/// Returns an error unless `name` has the form `domain/name`, with a domain that Kubernetes does
/// not reserve.
pub fn check_resource_name(name: &str) -> Result<(), InvalidName> {
    let invalid = |rule| Err(InvalidName::new(name, "resource name", rule));
    if name.contains("kubernetes.io/") {
        return invalid("kubernetes.io is reserved; use a domain of your own");
    }
    if name.starts_with("requests.") {
        return invalid("it must not start with \"requests.\"");
    }

    // A ResourceQuota refers to the resource with the prefix `requests.`, so the prefixed name must
    // be valid too.
    let name_in_quota = format!("requests.{name}");
    if !name.contains('/') || !is_qualified_name(&name_in_quota) {
        return invalid(
            "use a lower-case domain, a '/' and a name of up to 63 characters, like example.com/gpu",
        );
    }
    Ok(())
}

/// Checks the name of a Node.
///
/// # Errors
///
/// Returns an error unless `name` is a lower-case DNS subdomain name.
pub fn check_node_name(name: &str) -> Result<(), InvalidName> {
    if is_subdomain(name) {
        return Ok(());
    }
    let rule = "use lower-case letters, digits, '-' and '.'";
    Err(InvalidName::new(name, "node name", rule))
}

/// Checks a label key, or any other qualified name. `what` describes the name in the error message,
/// for example "topology key".
///
/// # Errors
///
/// Returns an error unless `name` has the syntax of a label key, like `zone` or `example.com/zone`.
pub fn check_qualified_name(name: &str, what: &'static str) -> Result<(), InvalidName> {
    if is_qualified_name(name) {
        return Ok(());
    }
    let rule = "use an optional lower-case domain and '/', then 1 to 63 letters, digits, '-', '_' \
                and '.' that start and end with a letter or digit";
    Err(InvalidName::new(name, what, rule))
}

/// Checks the value of a label.
///
/// # Errors
///
/// Returns an error unless `value` is empty, or is valid as the part of a label key after the `/`.
pub fn check_label_value(value: &str) -> Result<(), InvalidName> {
    if value.is_empty() || is_short_name(value) {
        return Ok(());
    }
    let rule =
        "use up to 63 letters, digits, '-', '_' and '.' that start and end with a letter or digit";
    Err(InvalidName::new(value, "label value", rule))
}

fn is_qualified_name(name: &str) -> bool {
    match name.split_once('/') {
        Some((prefix, name)) => is_subdomain(prefix) && is_short_name(name),
        None => is_short_name(name),
    }
}

fn is_short_name(name: &str) -> bool {
    name.len() <= MAX_SHORT_NAME_LENGTH && is_word(name, "-_.")
}

fn is_subdomain(name: &str) -> bool {
    name.len() <= MAX_SUBDOMAIN_LENGTH
        && !name.contains(|c: char| c.is_ascii_uppercase())
        && name.split('.').all(|label| is_word(label, "-"))
}

/// Returns whether `word` starts and ends with a letter or digit, and contains only letters, digits
/// and the characters in `allowed_inside`.
fn is_word(word: &str, allowed_inside: &str) -> bool {
    let is_alphanumeric = |c: char| c.is_ascii_alphanumeric();
    let is_allowed = |c: char| is_alphanumeric(c) || allowed_inside.contains(c);
    word.starts_with(is_alphanumeric)
        && word.ends_with(is_alphanumeric)
        && word.chars().all(is_allowed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_driver_name_is_a_case_insensitive_dns_name_of_up_to_63_characters() {
        for name in ["a", "Disk.Example.com", "a-b.c", &"a".repeat(63)] {
            assert_eq!(check_driver_name(name), Ok(()));
        }
        for name in [
            "",
            "a_b",
            "-a",
            "a.",
            "a..b",
            "a.-b",
            "../a",
            "é",
            &"a".repeat(64),
        ] {
            assert!(check_driver_name(name).is_err(), "{name}");
        }
    }

    #[test]
    fn a_resource_name_needs_a_domain_that_is_not_reserved() {
        for name in [
            "example.com/gpu",
            "a/B_c.d",
            &format!("{}/x", "a".repeat(244)),
        ] {
            assert_eq!(check_resource_name(name), Ok(()));
        }
        let too_long = format!("{}/x", "a".repeat(245));
        for name in [
            "gpu",
            "/gpu",
            "a/",
            "a/b/c",
            "A/b",
            "x.kubernetes.io/gpu",
            "requests.a/b",
            &too_long,
        ] {
            assert!(check_resource_name(name).is_err(), "{name}");
        }
    }

    #[test]
    fn a_label_value_is_empty_or_one_word() {
        assert_eq!(check_label_value(""), Ok(()));
        assert_eq!(check_label_value("us-east_1.a"), Ok(()));
        assert!(check_label_value("two words").is_err());
    }
}
