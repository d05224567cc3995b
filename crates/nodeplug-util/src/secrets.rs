//! Finds the secrets that another program's message labels as such.

use std::ops::Range;

/// A key that ends in one of these words has a secret value, as in `apiToken=VALUE`.
const SECRET_KEY_SUFFIXES: [&str; 21] = [
    "accesskey",
    "accountkey",
    "adminkey",
    "apikey",
    "authkey",
    "clientkey",
    "credential",
    "credentials",
    "encryptionkey",
    "userkey",
    "privatekey",
    "password",
    "passwd",
    "pass",
    "passphrase",
    "pwd",
    "secret",
    "secretkey",
    "signature",
    "sshkey",
    "token",
];
/// These words also end a phrase of an ordinary error, as in `cannot get secret: not found`.
const WORDS_OF_ERRORS: [&str; 6] = [
    "credential",
    "credentials",
    "pass",
    "secret",
    "signature",
    "token",
];
/// A shorter word after `Bearer` or `Basic` is prose, as in `basic authentication`.
const MIN_HTTP_CREDENTIALS_LENGTH: usize = 16;

/// Returns whether the key ends in a word that marks its value as secret. Case and separators do not
/// matter, so `AWS_SECRET_ACCESS_KEY` matches.
pub fn is_secret_key(key: &str) -> bool {
    let key = key.to_ascii_lowercase().replace(['-', '_', '.'], "");
    // `sig` is the signature in the URL of an Azure share.
    key == "sig" || SECRET_KEY_SUFFIXES.iter().any(|word| key.ends_with(word))
}

/// Returns the position of each value that follows a secret key, of the password in a URL, of HTTP
/// credentials, and of each JSON Web Token. The ranges may overlap.
pub fn find_labelled(text: &str) -> Vec<Range<usize>> {
    let separators = text.match_indices(['=', ':']);
    let mut found = Vec::from_iter(separators.filter_map(|(at, _)| value_of_secret_key(text, at)));

    for (at, scheme_end) in text.match_indices("://") {
        let url = word_at(text, at + scheme_end.len());
        if let Some(end) = text[url.clone()].rfind('@')
            && let Some(colon) = text[url.start..url.start + end].find(':')
        {
            found.push(url.start + colon + 1..url.start + end);
        }
    }
    let lower_case = text.to_ascii_lowercase();
    for scheme in ["bearer ", "basic "] {
        for (at, _) in lower_case.match_indices(scheme) {
            let word = word_at(text, at + scheme.len());
            let is_in_header = lower_case[..at].ends_with("authorization: ");
            found.extend(
                Some(word).filter(|it| is_in_header || it.len() >= MIN_HTTP_CREDENTIALS_LENGTH),
            );
        }
    }
    let tokens = text.match_indices("eyJ").map(|(at, _)| word_at(text, at));
    found.extend(tokens.filter(|word| text[word.clone()].matches('.').count() >= 2));

    found.retain(|range| !range.is_empty());
    found
}

/// Replaces everything that [`find_labelled`] finds with `[redacted]`.
pub fn redact_labelled(text: &str) -> String {
    let mut ranges = find_labelled(text);
    ranges.sort_by_key(|range| range.start);
    let (mut redacted, mut done) = (String::new(), 0);
    for range in ranges {
        if range.start >= done {
            redacted += &text[done..range.start];
            redacted += "[redacted]";
        }
        done = done.max(range.end);
    }
    redacted + &text[done..]
}

/// Returns the value after the `=` or `:` at `separator`, if the key before it is secret.
fn value_of_secret_key(text: &str, separator: usize) -> Option<Range<usize>> {
    let before = &text[..separator];
    let unquoted = before.trim_end_matches(['"', '\'', '\\', ' ']);
    let is_in_key = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let key = &unquoted[unquoted.trim_end_matches(is_in_key).len()..];
    if !is_secret_key(key) {
        return None;
    }

    let is_prose = text[separator..].starts_with(": ") && unquoted.len() == before.len();
    if is_prose && WORDS_OF_ERRORS.contains(&key.to_ascii_lowercase().as_str()) {
        return None;
    }
    // In `password= ro`, the value is empty.
    let mut value = &text[separator + 1..];
    if before.ends_with(' ') || text[separator..].starts_with(':') {
        value = value.trim_start_matches(' ');
    }
    let start = text.len() - value.len();
    let quote = ["\"", "'", "\\\""]
        .into_iter()
        .find(|it| value.starts_with(it));
    let Some(quote) = quote else {
        return Some(word_at(text, start));
    };
    let start = start + quote.len();
    let is_closing = |&at: &usize| quote.len() > 1 || !text[..start + at].ends_with('\\');
    let length = text[start..]
        .match_indices(quote)
        .map(|(at, _)| at)
        .find(is_closing);
    Some(length.map_or_else(|| word_at(text, start), |length| start..start + length))
}

fn word_at(text: &str, start: usize) -> Range<usize> {
    let ends_word = |c: char| c.is_whitespace() || ",;&\"'\\".contains(c);
    start
        ..text[start..]
            .find(ends_word)
            .map_or(text.len(), |length| start + length)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_labelled_value_is_redacted_and_redacting_twice_changes_nothing() {
        for (template, secret) in [
            ("-o vers=3,Password={} ro", "a=bé"),
            ("AWS_SECRET_ACCESS_KEY={}", "a/b"),
            ("--api-key = {}", "abc"),
            ("https://a.example/b?sv=1&sig={}&se=2", "abc%3D"),
            ("map[password:{} user:a]", "abc"),
            ("client_secret: {}", "abc"),
            ("password: {}", "abc"),
            (r#"{"token": "{}", "user": "a"}"#, r#"a \" b"#),
            (r#"err="{\"token\":\"{}\"}""#, "a b"),
            ("passphrase='{}'", "a b"),
            ("smb://a:{}@nas/share", "p@ss"),
            ("Authorization: Basic {}", "YTpi"),
            ("sent Bearer {} to", "0123456789abcdef"),
            ("{} has expired", "eyJhbG.eyJzdW.SflKxw"),
        ] {
            let expected = template.replace("{}", "[redacted]");
            assert_eq!(redact_labelled(&template.replace("{}", secret)), expected);
            assert_eq!(redact_labelled(&expected), expected);
        }
    }

    #[test]
    fn ordinary_errors_are_left_alone() {
        for text in [
            r#"failed to get secret: secrets "login" not found"#,
            "failed to fetch token: forbidden",
            "wrong password for http://nas:80/a",
            "basic authentication failed",
            r#"key="shop/data" secretName=login password= ro"#,
        ] {
            assert_eq!(redact_labelled(text), text);
        }
    }
}
