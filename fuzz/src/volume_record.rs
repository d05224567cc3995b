//! A volume's record, read as a host reads it at its start.

use std::fs;
use std::sync::LazyLock;

use nodeplug::{Host, Registry, csi, volume};
use tempfile::TempDir;

static ROOT: LazyLock<TempDir> = LazyLock::new(|| TempDir::new().unwrap());
/// Its host never runs, so no record can lead to a call or a mount.
static REGISTRY: LazyLock<Registry> = LazyLock::new(|| {
    fs::create_dir(ROOT.path().join("volumes")).unwrap();
    let host = Host::builder(ROOT.path().join("plugins_registry"));
    host.build().unwrap().registry()
});

/// The volume is listed or has a warning that is safe to print, and the file stays as it is.
pub(crate) fn open(data: &[u8]) {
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
