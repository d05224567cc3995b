//! Real file systems that a test can shut down or fill. Use them in a private mount namespace.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use tempfile::NamedTempFile;

/// The smallest size that `mkfs.xfs` accepts. The file is sparse.
const IMAGE_BYTES: u64 = 300 << 20;
/// This limit keeps a mistaken test from filling a real disk.
const MAX_FILL_BYTES: u64 = 64 << 20;

/// A file system on a loop device. Creating one requires the real root user. The kernel frees the
/// device when its last mount is removed.
pub struct LoopDisk {
    dir: PathBuf,
    _image: NamedTempFile,
}

impl LoopDisk {
    /// Formats a new disk as `xfs` or `ext4`, and mounts it on an existing directory.
    pub fn mount(fs_type: &str, dir: impl Into<PathBuf>) -> Self {
        let (dir, image) = (dir.into(), NamedTempFile::new().unwrap());
        image.as_file().set_len(IMAGE_BYTES).unwrap();
        run_and_assert_success(
            Command::new(format!("mkfs.{fs_type}"))
                .arg("-q")
                .arg(image.path()),
        );
        run_and_assert_success(
            Command::new("mount")
                .arg("-oloop")
                .arg(image.path())
                .arg(&dir),
        );
        Self { dir, _image: image }
    }

    /// Shuts the file system down, as the kernel does after an I/O error, and unmounts it from its
    /// directory. Its bind mounts remain, and calls on them fail with EIO.
    pub fn shut_down_and_unmount(self) {
        run_and_assert_success(
            Command::new("xfs_io")
                .args(["-x", "-c", "shutdown"])
                .arg(&self.dir),
        );
        unmount(&self.dir, UnmountFlags::DETACH).unwrap();
    }
}

/// Mounts an empty tmpfs with these mount options on `dir`, which is created if it is missing.
pub fn mount_tmpfs(dir: &Path, options: &CStr) {
    fs::create_dir_all(dir).unwrap();
    mount("small", dir, "tmpfs", MountFlags::empty(), options).unwrap();
}

/// Mounts an empty file system of 1 MiB on `dir`, which is created if it is missing.
pub fn mount_small_disk(dir: &Path) {
    mount_tmpfs(dir, c"size=1m,mode=755");
}

/// Fills the file system that contains `dir`. The file system must be smaller than 64 MiB.
#[must_use = "dropping the file frees the space"]
pub fn fill_disk(dir: &Path) -> File {
    let mut filler = tempfile::tempfile_in(dir).unwrap();
    for _ in 0..MAX_FILL_BYTES / 4096 {
        if let Err(error) = filler.write_all(&[1; 4096]) {
            assert_eq!(error.kind(), ErrorKind::StorageFull);
            return filler;
        }
    }
    panic!("{} is not on a small disk", dir.display());
}

fn run_and_assert_success(command: &mut Command) {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {output:?}");
}
