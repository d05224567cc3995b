//! Redacts secrets from a CSI driver's messages.
//!
//! A driver may quote a secret long after the call that carried it. For example,
//! `NodeUnpublishVolume` takes no secrets, but its error often includes the command line that
//! mounted the volume.

use std::collections::{BTreeMap, VecDeque};

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;

use nodeplug_util::secrets::{find_labelled, is_secret_key};

use super::access::Access;
use super::secrets::{Secrets, TOKENS_KEY};
use super::volume::Volume;
use crate::runtime::Redactor;

/// How many secret values are remembered for one driver.
const MAX_REMEMBERED: usize = 1024;
/// A value shorter than this would match inside ordinary words. A short value from a mount flag, or
/// from a label in the message such as `password=`, is therefore redacted only as a whole word. A
/// short secret from an earlier call is not redacted.
const MIN_LENGTH_INSIDE_WORDS: usize = 4;
/// Mount options that are never secret, and that a reader needs to understand a failed mount.
const HARMLESS_OPTIONS: &str = "\
    acdirmax acdirmin acl acregmax acregmin actimeo addr allow_other async bg bind cache commit \
    compress context data defaults dir_mode discard dmask errors file_mode fmask gid hard intr \
    iocharset local_lock lookupcache mfsymlinks minorversion mode mountport mountproto mountvers \
    nconnect nfsvers noacl noatime nobrl nodev nodiratime noexec nolock noperm noresvport \
    noserverino nosharesock nosuid nouuid port proto relatime retrans ro rsize rw sec size soft \
    subvol sync tcp timeo uid umask vers wsize";

/// The secret values that have been sent to one driver, with the most recent last. They are kept
/// only in memory.
#[derive(Default)]
pub(super) struct SentSecrets(VecDeque<String>);

impl std::fmt::Debug for SentSecrets {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SentSecrets").finish_non_exhaustive()
    }
}

impl SentSecrets {
    /// Remembers the values of `secrets`. Tokens are skipped, because they change so often that
    /// they would evict the passwords.
    pub(super) fn remember(&mut self, secrets: &Secrets) {
        let long_lived = secrets.0.iter().filter(|(key, _)| *key != TOKENS_KEY);
        for (_, value) in long_lived {
            self.0.retain(|known| known != value);
            if self.0.len() == MAX_REMEMBERED {
                self.0.pop_front();
            }
            self.0.push_back(value.clone());
        }
    }

    /// Redacts the remembered secrets, the secrets of the current call, and the volume's tokens and
    /// mount flags.
    pub(super) fn redact(&self, message: &str, volume: &Volume, secrets: &Secrets) -> String {
        let mut redactor = Redactor::default();
        let earlier = self.0.iter();
        let earlier = earlier.filter(|value| value.len() >= MIN_LENGTH_INSIDE_WORDS);
        let tokens = volume.attributes.get(TOKENS_KEY);
        for secret in secrets.0.values().chain(tokens).chain(earlier) {
            redactor.add_secret(secret.as_bytes());
            redactor.add_literal(&STANDARD_NO_PAD.encode(secret));
            for fragment in base64_fragments(secret) {
                redactor.add_literal(&fragment);
            }
        }

        let flags = sensitive_mount_values(&volume.access.mount_flags);
        // The labels matter after the host has restarted, because the secrets that it sent earlier
        // were kept only in memory.
        let labelled = find_labelled(message)
            .into_iter()
            .map(|range| &message[range]);
        for value in flags.into_iter().chain(labelled) {
            if value.len() >= MIN_LENGTH_INSIDE_WORDS {
                redactor.add_secret(value.as_bytes());
            } else {
                redactor.add_word(value);
            }
        }
        redactor.redact(message)
    }
}

/// Returns a volume's mount flags with every value redacted that is not known to be harmless.
pub(crate) fn redact_mount_flags(volume: &Volume) -> Vec<String> {
    let redact = |flag: &String| SentSecrets::default().redact(flag, volume, &Secrets::none());
    volume.access.mount_flags.iter().map(redact).collect()
}

/// Returns parameters or attributes with the values redacted that are labelled as secret, either by
/// their key or within the value itself.
pub(crate) fn redact_settings(settings: &BTreeMap<String, String>) -> BTreeMap<String, String> {
    let no_volume = Volume::new("", Access::default());
    let redact = |(key, value): (&String, &String)| {
        let plain_key = key.to_ascii_lowercase().replace(['-', '_', '.'], "");
        // A key such as `secretName` says where a secret is, and another host needs that value.
        let is_reference = ["name", "namespace", "path", "file", "ref", "url"]
            .iter()
            .any(|suffix| plain_key.ends_with(suffix));
        let is_secret = plain_key == "key"
            || plain_key.contains("passw")
            || (["secret", "token"]
                .iter()
                .any(|word| plain_key.contains(word))
                && !is_reference)
            || is_secret_key(key);
        let mut secrets = Secrets::none();
        // A switch such as `bypass` only happens to end like a secret's key.
        let is_switch = ["true", "false"].contains(&value.as_str());
        if is_secret && !is_switch {
            secrets.0.insert(key.clone(), value.clone());
        }
        (
            key.clone(),
            SentSecrets::default().redact(value, &no_volume, &secrets),
        )
    };
    settings.iter().map(redact).collect()
}

/// Returns the fragments by which a secret can be recognised inside a longer base64 string, such as
/// HTTP's encoded `user:password`. The encoding depends on the secret's offset modulo 3, so there
/// are up to three fragments. The characters at each end also depend on the neighbouring bytes, so
/// they are left out.
fn base64_fragments(secret: &str) -> impl Iterator<Item = String> {
    let parts = (0..3).map(move |offset: usize| {
        let encoded = STANDARD_NO_PAD.encode(" ".repeat(offset) + secret);
        let stable_range = (offset * 8).div_ceil(6)..(offset + secret.len()) * 8 / 6;
        encoded.get(stable_range).unwrap_or_default().to_owned()
    });
    parts.filter(|part| part.len() > MIN_LENGTH_INSIDE_WORDS)
}

/// Returns the value of every mount option that is not known to be harmless. An unknown option
/// without a value is included only if it directly follows a sensitive value, because it may be the
/// rest of a password that contains a comma.
fn sensitive_mount_values(mount_flags: &[String]) -> Vec<&str> {
    let is_harmless = |name: &str| HARMLESS_OPTIONS.split(' ').any(|known| known == name);
    let mut parts = Vec::new();
    let mut follows_secret = false;
    for option in mount_flags.iter().flat_map(|flags| flags.split(',')) {
        let part = match option.split_once('=') {
            Some((name, value)) => (!is_harmless(name)).then_some(value),
            None => (follows_secret && !is_harmless(option)).then_some(option),
        };
        follows_secret = part.is_some();
        parts.extend(part);
    }
    parts
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::csi::Access;

    #[test]
    fn a_setting_is_redacted_if_its_key_names_a_secret_and_not_a_reference_to_one() {
        let redacted = |key: &str| {
            let settings = BTreeMap::from([(key.to_owned(), "hunter22".to_owned())]);
            redact_settings(&settings)[key] != "hunter22"
        };
        for key in [
            "key",
            "db.password.in",
            "passwd_in",
            "chap_secret_in",
            "sshKey",
            "authKey",
        ] {
            assert!(redacted(key), "{key}");
        }
        for key in ["server", "secretName", "secret-namespace", "tokenPath"] {
            assert!(!redacted(key), "{key}");
        }
    }

    fn redact_with_flags(flags: &str, message: &str) -> String {
        let volume = Volume::new("a", Access::file_system().mount_flags([flags]));
        SentSecrets::default().redact(message, &volume, &Secrets::none())
    }

    #[test]
    fn the_secrets_and_tokens_of_a_call_are_redacted() {
        let secrets = Secrets::from_iter([("password", "hunter2")]);
        let tokens = r#"{"":{"token":"eyJhbGci"}}"#;
        let volume = Volume::new("a", Access::default()).attribute(TOKENS_KEY, tokens);

        assert_eq!(
            SentSecrets::default().redact("hunter2 aHVudGVyMg== eyJhbGci", &volume, &secrets),
            "[redacted] [redacted]== [redacted]"
        );
    }

    #[test]
    fn a_secret_inside_a_longer_base64_string_is_redacted() {
        let secrets = Secrets::from_iter([("key", "correct-horse-battery")]);
        let volume = Volume::new("a", Access::default());

        for user in ["a", "ab", "abc"] {
            let header = STANDARD_NO_PAD.encode(format!("{user}:correct-horse-battery"));
            let unredacted = SentSecrets::default()
                .redact(&header, &volume, &secrets)
                .replace("[redacted]", "");
            assert!(unredacted.len() <= 7, "{unredacted}");
        }
    }

    #[test]
    fn a_secret_from_an_earlier_call_is_redacted() {
        let mut sent = SentSecrets::default();
        sent.remember(&Secrets::from_iter([("key", "hunter2")]));
        let volume = Volume::new("a", Access::default());

        let message = sent.redact("login with hunter2 failed", &volume, &Secrets::none());

        assert_eq!(message, "login with [redacted] failed");
    }

    #[test]
    fn harmless_mount_flags_stay_readable() {
        let flags = "ro,noatme,nfsvers=4.1,key=abc,def,noatime,rsize=1048576";

        assert_eq!(
            redact_with_flags(flags, &format!("error: mount -o {flags}")),
            "error: mount -o ro,noatme,nfsvers=4.1,key=[redacted],[redacted],noatime,rsize=1048576"
        );
    }

    #[test]
    fn a_labelled_secret_is_redacted_although_the_host_has_never_seen_it() {
        for (message, expected) in [
            (
                "-o user=a,Password=hunter2,ro",
                "-o user=a,Password=[redacted],ro",
            ),
            (
                r#"{"apiToken": "hunter2"}"#,
                r#"{"apiToken": "[redacted]"}"#,
            ),
            ("smb://a:hunter2@nas/share", "smb://a:[redacted]@nas/share"),
            (
                "bearer eyJhbG.eyJzdW.SflKxw expired",
                "bearer [redacted] expired",
            ),
            (
                "wrong password for http://nas:80/a",
                "wrong password for http://nas:80/a",
            ),
        ] {
            assert_eq!(redact_with_flags("", message), expected);
        }
    }
}
