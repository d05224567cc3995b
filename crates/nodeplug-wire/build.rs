//! Generates the protocol types. protox parses the files, so no `protoc` is needed.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    let files = [
        "registration.proto",
        "csi.proto",
        "device.proto",
        "dra_v1.proto",
        "dra_v1beta1.proto",
    ];
    generate(&files, &out_dir, false)?;
    // csi_volumes.proto has the same package name as csi.proto, so it needs a separate output
    // directory. Otherwise both would be generated into the same file.
    generate(&["csi_volumes.proto"], &out_dir.join("volumes"), true)
}

/// Generates code for `files`. With `has_optional_calls`, each server method has a default
/// implementation that returns UNIMPLEMENTED.
fn generate(
    files: &[&str],
    out_dir: &Path,
    has_optional_calls: bool,
) -> Result<(), Box<dyn Error>> {
    fs::create_dir_all(out_dir)?;
    tonic_prost_build::configure()
        .build_transport(false)
        .generate_default_stubs(has_optional_calls)
        .btree_map(".")
        .out_dir(out_dir)
        .compile_fds(protox::compile(files, ["proto"])?)?;
    Ok(())
}
