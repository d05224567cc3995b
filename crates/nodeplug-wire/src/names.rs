//! The rules of Kubernetes for the names that plugins choose.

/// The longest driver name, label value, or part of a qualified name after its `/`.
const MAX_SHORT_NAME: usize = 63;
/// The longest DNS name.
const MAX_SUBDOMAIN: usize = 253;
/// How much of a bad name its error repeats. The longest valid name has 317 characters.
const MAX_QUOTED_CHARS: usize = 320;

/// A name that breaks a rule. The message states the rule.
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
/// Fails unless it is a DNS name of up to 63 characters, in either case.
pub fn check_driver_name(name: &str) -> Result<(), InvalidName> {
    if name.len() <= MAX_SHORT_NAME && is_subdomain(&name.to_ascii_lowercase()) {
        return Ok(());
    }
    let rule = "use 1 to 63 letters, digits, '-' and '.', like disk.example.com";
    Err(InvalidName::new(name, "driver name", rule))
}

/// Checks the name of a device plugin's resource.
///
/// # Errors
///
/// Fails unless it has the form `domain/name`, with a domain that Kubernetes does not reserve.
pub fn check_resource_name(name: &str) -> Result<(), InvalidName> {
    let broken = |rule| Err(InvalidName::new(name, "resource name", rule));
    if name.contains("kubernetes.io/") {
        return broken("kubernetes.io is reserved; use a domain of your own");
    }
    if name.starts_with("requests.") {
        return broken("it may not start with \"requests.\"");
    }

    // Quotas put this prefix in front, and the result has to be valid too.
    let name_in_quota = format!("requests.{name}");
    if !name.contains('/') || !is_qualified(&name_in_quota) {
        return broken(
            "use a lower-case domain, a '/' and a name of up to 63 characters, like example.com/gpu",
        );
    }
    Ok(())
}

/// Checks the name of a Node.
///
/// # Errors
///
/// Fails unless it is a DNS name in lower case.
pub fn check_node_name(name: &str) -> Result<(), InvalidName> {
    if is_subdomain(name) {
        return Ok(());
    }
    let rule = "use lower-case letters, digits, '-' and '.'";
    Err(InvalidName::new(name, "node name", rule))
}

/// Checks a label key, or any other qualified name. `what` says what the name is for.
///
/// # Errors
///
/// Fails unless it has the form `name` or `domain/name`.
pub fn check_qualified_name(name: &str, what: &'static str) -> Result<(), InvalidName> {
    if is_qualified(name) {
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
/// Fails unless it is empty, or could follow the `/` in a label's key.
pub fn check_label_value(value: &str) -> Result<(), InvalidName> {
    if value.is_empty() || is_short_name(value) {
        return Ok(());
    }
    let rule =
        "use up to 63 letters, digits, '-', '_' and '.' that start and end with a letter or digit";
    Err(InvalidName::new(value, "label value", rule))
}

fn is_qualified(name: &str) -> bool {
    match name.split_once('/') {
        Some((prefix, name)) => is_subdomain(prefix) && is_short_name(name),
        None => is_short_name(name),
    }
}

fn is_short_name(name: &str) -> bool {
    name.len() <= MAX_SHORT_NAME && is_word(name, "-_.")
}

fn is_subdomain(name: &str) -> bool {
    name.len() <= MAX_SUBDOMAIN
        && !name.contains(|c: char| c.is_ascii_uppercase())
        && name.split('.').all(|label| is_word(label, "-"))
}

/// Whether `word` is letters and digits, with those of `allowed_inside` anywhere but at its ends.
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
    fn a_driver_name_is_a_short_dns_name_in_either_case() {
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
