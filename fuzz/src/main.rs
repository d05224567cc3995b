//! Fuzzes nodeplug's own parsers. The `FUZZ_TARGET` environment variable selects a parser, and
//! `scripts/fuzz` sets it.
//!
//! The parsers are private to their crates, so their source files are included here with `#[path]`.
//! Each module has the name under which the other included files import it.
#![no_main]
#![allow(
    dead_code,
    unused_imports,
    reason = "only a part of each file is fuzzed"
)]

#[path = "../../crates/nodeplug/src/device/allocation.rs"]
mod allocation;
#[path = "../../crates/nodeplug-registrar/src/command_line/mod.rs"]
mod command_line;
#[path = "../../crates/nodeplug-cli/src/daemon/engines/options.rs"]
mod engine_options;
#[path = "../../crates/nodeplug-cli/src/daemon/engines/request.rs"]
mod engine_request;
#[path = "../../crates/nodeplug/src/device/file_content.rs"]
mod file_content;
#[path = "../../crates/nodeplug-wire/src/transport/authority/frames.rs"]
mod frames;
#[path = "../../crates/nodeplug-registrar/src/go_flags/mod.rs"]
mod go_flags;
#[path = "../../crates/nodeplug-wire/src/transport/authority/hpack.rs"]
mod hpack;
#[path = "../../crates/nodeplug-registrar/src/liveness/options.rs"]
mod liveness_options;
#[path = "../../crates/nodeplug-wire/src/transport/authority/malformed.rs"]
mod malformed;
#[path = "../../crates/nodeplug/src/flex/options.rs"]
mod options;
#[path = "../../crates/nodeplug/src/flex/output.rs"]
mod output;
#[path = "../../crates/nodeplug-wire/src/transport/authority/primitives.rs"]
mod primitives;
#[path = "../../crates/nodeplug/src/device/record.rs"]
mod record;
#[path = "../../crates/nodeplug/src/flex/redact.rs"]
mod redact;
#[path = "../../crates/nodeplug-registrar/src/registrar/options.rs"]
mod registrar_options;
#[path = "../../crates/nodeplug/src/flex/reply.rs"]
mod reply;

#[path = "../../crates/nodeplug/src/model/capabilities.rs"]
mod model;

#[path = "../../crates/nodeplug-cli/src/control"]
mod control {
    pub(crate) mod volumes;
}
#[path = "../../crates/nodeplug-cli/src/flags/values.rs"]
mod flags;
#[path = "../../crates/nodeplug/src/runtime"]
mod runtime {
    mod redact;
    mod unescape;
    pub(crate) use redact::Redactor;
}
#[path = "../../crates/nodeplug-wire/src/transport"]
mod transport {
    pub(crate) mod frame_header;
}

mod volume_record;

use std::sync::LazyLock;

use file_content::FileContent;

static TARGET: LazyLock<fn(&[u8])> =
    LazyLock::new(|| match std::env::var("FUZZ_TARGET").as_deref() {
        Ok("authority") => fuzz_authority_rewriter,
        Ok("flags") => fuzz_sidecar_flags,
        Ok("reply") => fuzz_flex_reply,
        Ok("allocations") => fuzz_allocation_file,
        Ok("record") => volume_record::fuzz_load,
        Ok("engine") => fuzz_engine_request,
        other => panic!("FUZZ_TARGET is {other:?}"),
    });

libfuzzer_sys::fuzz_target!(|data: &[u8]| TARGET(data));

/// Fuzzes the rewriter of the HTTP/2 `:authority` header. Checks that the output does not depend on
/// how the input is split into reads, and that rewriting is idempotent.
fn fuzz_authority_rewriter(data: &[u8]) {
    // The rewriter passes the 24-byte HTTP/2 preface through without checking its content.
    let input = [&[0; 24], data].concat();
    let whole = rewrite(&input, usize::MAX);
    assert_eq!(whole, rewrite(&input, 1 + data.len() % 13));
    if let Some(once) = whole {
        assert_eq!(rewrite(&once, usize::MAX), Some(once));
    }
}

/// Returns what a server reads when `input` arrives in chunks of `read_size`, or `None` if the
/// input is malformed.
fn rewrite(input: &[u8], read_size: usize) -> Option<Vec<u8>> {
    let mut rewriter = frames::Rewriter::new("localhost");
    for chunk in input.chunks(read_size) {
        rewriter.feed(chunk).ok()?;
    }
    Some(rewriter.take_output(usize::MAX).collect())
}

fn fuzz_sidecar_flags(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    let args = || text.lines().map(Into::into);
    if let Ok(options) = registrar_options::Options::parse(args()) {
        assert!(!options.timeout.is_zero() && !options.endpoint.is_empty());
    }
    if let Ok(options) = liveness_options::Options::parse(args()) {
        assert!(!options.timeout.is_zero());
    }
}

/// Checks that all the text reported from a Flexvolume driver's output is safe to print. The input
/// is the driver's standard output, its standard error and the call's argument, separated by tabs.
fn fuzz_flex_reply(data: &[u8]) {
    let mut parts = data.split(|&byte| byte == b'\t').map(<[u8]>::to_vec);
    let stdout = parts.next().unwrap_or_default();
    let stderr = parts.next().unwrap_or_default();
    let argument = parts.next().unwrap_or_default();
    let argument = String::from_utf8_lossy(&argument).into_owned();
    let secrets = redact::Secrets::from_arguments(&[argument.into()]);
    let output = output::Output {
        status: Default::default(),
        stdout,
        stderr,
    };

    let shown = match reply::Reply::parse(&output, &secrets) {
        Ok(reply) => reply.noise().unwrap_or_default().to_owned(),
        Err(error) => error.to_string(),
    };
    assert!(!shown.contains(char::is_control), "{shown:?}");
}

/// Checks that an allocation file that parses is unchanged after it is written and parsed again.
fn fuzz_allocation_file(data: &[u8]) {
    if let Ok(content) = FileContent::parse(data) {
        let mut json = Vec::new();
        content.write_json(&mut json).unwrap();
        let again = FileContent::parse(&json).unwrap();
        assert_eq!(content, again);
    }
}

/// Checks that parsing a container engine's request never panics, and that no error message quotes
/// a mount flag, which may contain a secret.
fn fuzz_engine_request(data: &[u8]) {
    const SECRET: &str = "password=a-text-that-no-input-has";

    let Ok(request) = engine_request::Request::parse(data) else {
        return;
    };
    let mut options = request.options.unwrap_or_default();
    let is_secret_in_input = options.keys().any(|key| key.contains(SECRET));
    *options.entry("mount-flags".into()).or_default() += SECRET;
    match engine_options::parse(options) {
        Ok(settings) => {
            assert!(settings.size.is_none_or(|size| size > 0));
            let _ = settings.into_definition();
        }
        Err(reason) => assert!(is_secret_in_input || !reason.contains(SECRET), "{reason}"),
    }
}
