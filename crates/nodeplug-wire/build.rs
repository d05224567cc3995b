//! Generates the protocol types. protox parses the files, so no `protoc` is needed.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = [
        "registration.proto",
        "csi.proto",
        "device.proto",
        "dra_v1.proto",
        "dra_v1beta1.proto",
    ];
    tonic_prost_build::configure()
        .build_transport(false)
        .btree_map(".")
        .compile_fds(protox::compile(files, ["proto"])?)?;
    Ok(())
}
