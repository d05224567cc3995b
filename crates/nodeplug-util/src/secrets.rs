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
/// A shorter word after one of those words, or after `Bearer` or `Basic`, is taken for prose.
const MIN_TOKEN_LENGTH: usize = 16;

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
    let lower_case = text.to_ascii_lowercase();
    let separators = text.match_indices(['=', ':', ' ', '>']).map(|(at, _)| at);
    let mut found = find_each(separators, |at| value_of_secret_key(text, at));

    let starts = text.match_indices("://").map(|(at, _)| at + "://".len());
    for url in find_each(starts, |at| Some(text_until(text, at, ",\"'"))) {
        if let Some(end) = text[url.clone()].rfind('@')
            && let Some(colon) = text[url.start..url.start + end].find(':')
        {
            found.push(url.start + colon + 1..url.start + end);
        }
    }
    // Go's MySQL driver has addresses of the form `USER:PASSWORD@tcp(HOST)`.
    for word in text.split(char::is_whitespace) {
        if let Some((login, _)) = word.split_once("@tcp(")
            && let Some((user, _)) = login.split_once(':')
        {
            let start = word.as_ptr().addr() - text.as_ptr().addr();
            found.push(start + user.len() + 1..start + login.len());
        }
    }
    for scheme in ["bearer ", "basic "] {
        found.extend(words_after(&lower_case, scheme).into_iter().filter(|word| {
            word.len() >= MIN_TOKEN_LENGTH || {
                let before = lower_case[..word.start - scheme.len()]
                    .trim_end_matches(|c: char| ":=[\"'\\ ".contains(c));
                before.ends_with("authorization")
            }
        }));
    }
    let starts = text.match_indices("eyJ").map(|(at, _)| at);
    let tokens = find_each(starts, |at| Some(word_at(text, at))).into_iter();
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

/// Calls `find` at each position that is not inside its previous result. No text is scanned twice,
/// so the time is linear even if a log repeats a label thousands of times.
fn find_each(
    positions: impl Iterator<Item = usize>,
    find: impl Fn(usize) -> Option<Range<usize>>,
) -> Vec<Range<usize>> {
    let mut found: Vec<Range<usize>> = Vec::new();
    for at in positions {
        if found.last().is_none_or(|last| at >= last.end) {
            found.extend(find(at));
        }
    }
    found
}

fn words_after(text: &str, prefix: &str) -> Vec<Range<usize>> {
    let starts = text.match_indices(prefix).map(|(at, _)| at + prefix.len());
    find_each(starts, |at| Some(word_at(text, at)))
}

/// Returns the value after `separator` in `KEY=VALUE`, `KEY: VALUE`, `--KEY VALUE` or `<KEY>VALUE`, if
/// the key is secret.
fn value_of_secret_key(text: &str, separator: usize) -> Option<Range<usize>> {
    let (before, is_colon) = (&text[..separator], text[separator..].starts_with(':'));
    let has_sign = text[separator..].starts_with(['=', ':']);
    let up_to_key = before.trim_end_matches(|c: char| has_sign && "\"'\\ ".contains(c));
    let before_key =
        up_to_key.trim_end_matches(|c: char| c.is_ascii_alphanumeric() || "-_.".contains(c));
    let key = &up_to_key[before_key.len()..];
    let is_label = match &text[separator..=separator] {
        " " => key.starts_with("--") && !text[separator + 1..].starts_with(['-', '=']),
        ">" => before_key.ends_with('<'),
        // In `open /etc/db/password: is a directory`, the key is the name of a file.
        ":" => !before_key.ends_with('/'),
        _ => true,
    };
    // Protobuf's text format writes an entry of a map as `key:"KEY" value:"VALUE"`.
    let map_key = before_key
        .strip_suffix("\" ")
        .filter(|_| key == "value")
        .and_then(|it| it.rsplit('"').next());
    if !is_label || !(is_secret_key(map_key.unwrap_or(key)) || key == "--key") {
        return None;
    }

    // In `password= ro`, the value is empty.
    let mut value = &text[separator + 1..];
    if before.ends_with(' ') || is_colon {
        value = value.trim_start_matches(' ');
    }
    let start = text.len() - value.len();
    // Each level of quoting adds backslashes before the quote.
    let unescaped = value.trim_start_matches('\\');
    if unescaped.starts_with(['"', '\'']) {
        let quote = &value[..=value.len() - unescaped.len()];
        let quoted = quoted_text_at(text, start + quote.len(), quote);
        // A shell joins the text that follows the closing quote.
        let after = text.get(quoted.end + quote.len()..).unwrap_or_default();
        if !after.starts_with(char::is_alphanumeric) || !quoted.is_empty() {
            return Some(quoted);
        }
    }
    // In `volume "db-secret" : not found`, the key is the name of an object.
    if is_colon && up_to_key.len() < before.len() && (before.ends_with(' ') || key.contains('-')) {
        return None;
    }
    // A password in a mount option may contain any character but these.
    let length = value.find(|c: char| c.is_whitespace() || c == ',' || c == '&');
    let value = &value[..length.unwrap_or(value.len())];
    let may_be_prose = text[separator..].starts_with(": ")
        && WORDS_OF_ERRORS.contains(&key.to_ascii_lowercase().as_str());
    let looks_random =
        value.len() >= MIN_TOKEN_LENGTH && value.contains(|c: char| c.is_ascii_digit());
    (!may_be_prose || looks_random).then_some(start..start + value.len())
}

/// Returns the text up to the closing `quote`, or to the end of a line that has been cut off.
fn quoted_text_at(text: &str, start: usize, quote: &str) -> Range<usize> {
    let is_end = |&at: &usize| {
        let is_escaped = quote.len() == 1 && text[..at].ends_with('\\');
        text[at..].starts_with('\n') || (text[at..].starts_with(quote) && !is_escaped)
    };
    let mut positions = text[start..]
        .char_indices()
        .map(|(offset, _)| start + offset);
    start..positions.find(is_end).unwrap_or(text.len())
}

fn word_at(text: &str, start: usize) -> Range<usize> {
    text_until(text, start, ",;&\"'\\")
}

/// Returns the text up to the next white space or the next of the `delimiters`.
fn text_until(text: &str, start: usize, delimiters: &str) -> Range<usize> {
    let ends_word = |c: char| c.is_whitespace() || delimiters.contains(c);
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
            ("[--secret-key {} --id a]", "abc"),
            ("rbd --key={}", "abc"),
            ("<Password>{}", "abc"),
            (r#""Authorization":["Bearer {}"]"#, "abc"),
            ("password={},ro", r#";a'b\c"d"#),
            ("token: {}", "0123456789abcdef"),
            ("password=\"{}", "cut off"),
            ("https://a.example/b?sv=1&sig={}&se=2", "abc%3D"),
            ("map[password:{} user:a]", "abc"),
            ("client_secret: {}", "abc"),
            ("password: {}", "abc"),
            (r#"{"token": "{}", "user": "a"}"#, r#"a \" b"#),
            (r#"err="{\"token\":\"{}\"}""#, "a b"),
            ("passphrase='{}'", "a b"),
            ("smb://a:{}@nas/share", "p@ss"),
            ("smb://a:{}@nas/share", "p;s&s"),
            ("open u:{}@tcp(db:3306)/x", "a:b"),
            (r#""password": {}"#, "abc"),
            ("password={} ro", r#"""abc"#),
            (r#"{\\\"password\\\":\\\"{}\\\"}"#, "a b"),
            (r#"secrets:{key:"password" value:"{}"}"#, "a b"),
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
            r#"for volume "db-secret" : secret "db-secret" not found"#,
            "open /data/api-key: permission denied",
            "wrong password for http://nas:80/a",
            "basic authentication failed",
            r#"key="shop/data" secretName=login password= ro"#,
        ] {
            assert_eq!(redact_labelled(text), text);
        }
    }

    #[test]
    fn a_repeated_label_gives_one_range() {
        for label in ["token=", "eyJ.", "://a:b@"] {
            let found = find_labelled(&label.repeat(100_000));
            assert_eq!(found.len(), 1, "{label}");
        }
    }
}
