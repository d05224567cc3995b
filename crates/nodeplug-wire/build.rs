//! Generates the protocol types. protox parses the files, so no `protoc` is needed.

use std::error::Error;

use tonic_prost_build::Builder;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let kubelet_files = [
        "registration.proto",
        "device.proto",
        "dra_v1.proto",
        "dra_v1beta1.proto",
        "dra_health.proto",
        "pod_resources.proto",
    ];
    builder().compile_fds(protox::compile(kubelet_files, ["proto"])?)?;

    // Most CSI methods are optional, so each has a default implementation that returns
    // UNIMPLEMENTED.
    builder()
        .generate_default_stubs(true)
        .compile_fds(protox::compile(["csi.proto"], ["proto"])?)?;
    Ok(())
}

fn builder() -> Builder {
    tonic_prost_build::configure()
        .build_transport(false)
        .btree_map(".")
}
