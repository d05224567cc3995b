//! Fuzzes the loading of a volume record, which a host does at startup.

use std::fs;
use std::sync::LazyLock;

use nodeplug::{Host, Registry, csi, volume};
use tempfile::TempDir;

static ROOT: LazyLock<TempDir> = LazyLock::new(|| TempDir::new().unwrap());
/// The registry of a host that is never run, so that no record can cause a driver call or a mount.
static REGISTRY: LazyLock<Registry> = LazyLock::new(|| {
    fs::create_dir(ROOT.path().join("volumes")).unwrap();
    let host = Host::builder(ROOT.path().join("plugins_registry"));
    host.build().unwrap().registry()
});

/// Checks that the record produces either a listed volume or a warning that is safe to print, and
/// that the file is not modified.
pub(crate) fn fuzz_load(data: &[u8]) {
    let registry = REGISTRY.clone();
    let file = ROOT.path().join("volumes/data.json");
    fs::write(&file, data).unwrap();

    let manager = volume::Manager::open(ROOT.path(), csi::Drivers::new(), registry);

    let (volumes, warnings) = (manager.list(), manager.warnings());
    assert_eq!(volumes.len() + warnings.len(), 1);
    assert!(!warnings.concat().contains(char::is_control));
    serde_json::to_string(&volumes).unwrap();
    assert_eq!(fs::read(&file).unwrap(), data);
}
