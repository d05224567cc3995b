//! One bounded walk, shallowest directories first, so that those get the watches.

use std::collections::VecDeque;
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxFlags};

use super::inventory::means_absent;
use super::watches::{Role, Watches};
use super::{Config, Target};

#[derive(Debug, Default)]
pub(super) struct Walk {
    /// Paths that may hold what we look for.
    pub(super) candidates: Vec<PathBuf>,
    pub(super) missing_roots: Vec<PathBuf>,
    entries: usize,
    too_many_entries: bool,
    unreadable: Option<(PathBuf, io::Error)>,
    too_deep: Option<PathBuf>,
    mount: Option<PathBuf>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Mount {
    /// Kernels before 5.8 leave this 0, and a bind mount of the same device then goes unseen.
    id: u64,
    device: (u32, u32),
}

struct Directory {
    path: PathBuf,
    depth: usize,
    root_mount: Option<Mount>,
}

impl Walk {
    pub(super) fn run(config: &Config, watches: &mut Watches) -> Self {
        let mut walk = Self::default();
        let mut queue = VecDeque::new();
        for root in &config.roots {
            if let Some(parent) = root.parent() {
                watches.add(parent, Role::AboveRoot, config);
            }
            queue.push_back(Directory {
                path: root.clone(),
                depth: 0,
                root_mount: None,
            });
        }
        while !walk.too_many_entries
            && let Some(dir) = queue.pop_front()
        {
            match walk.visit(&dir, config, watches, &mut queue) {
                Ok(()) => {}
                Err(error) if !means_absent(&error) => walk.unreadable = Some((dir.path, error)),
                Err(_) if dir.depth == 0 => walk.missing_roots.push(dir.path),
                Err(_) => {}
            }
        }
        walk
    }

    fn visit(
        &mut self,
        dir: &Directory,
        config: &Config,
        watches: &mut Watches,
        queue: &mut VecDeque<Directory>,
    ) -> io::Result<()> {
        let mount = mount_of(&dir.path)?;
        if dir.root_mount.is_some_and(|root_mount| mount != root_mount) {
            self.mount.get_or_insert_with(|| dir.path.clone());
            return Ok(());
        }
        // Watch first: what appears before the listing is listed, and what appears after it raises an event.
        watches.add(&dir.path, Role::Content, config);
        for entry in fs::read_dir(&dir.path)? {
            self.entries += 1;
            if self.entries > config.max_entries {
                self.too_many_entries = true;
                break;
            }
            let entry = entry?;
            if entry.file_name().as_bytes().starts_with(b".") {
                continue;
            }
            let Ok(kind) = entry.file_type() else {
                continue;
            };
            if config.target == Target::Files || kind.is_socket() || kind.is_symlink() {
                self.candidates.push(entry.path());
            }
            if kind.is_dir() && !config.skipped.contains(&entry.path()) {
                if dir.depth < config.max_depth {
                    queue.push_back(Directory {
                        path: entry.path(),
                        depth: dir.depth + 1,
                        root_mount: Some(mount),
                    });
                } else {
                    self.too_deep.get_or_insert_with(|| entry.path());
                }
            }
        }
        Ok(())
    }

    pub(super) fn is_complete(&self) -> bool {
        !self.too_many_entries && self.unreadable.is_none()
    }

    pub(super) fn warnings(&self, config: &Config) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.too_many_entries {
            let limit = config.max_entries;
            warnings.push(format!(
                "the scan stopped at {limit} entries and may miss plugins; move other files away"
            ));
        }
        if let Some((path, error)) = &self.unreadable {
            warnings.push(format!(
                "cannot list {}, so plugins in it are missed: {error}",
                path.display()
            ));
        }
        if let Some(path) = &self.too_deep {
            warnings.push(format!(
                "not entering {}, which is over {} levels deep",
                path.display(),
                config.max_depth
            ));
        }
        if let Some(path) = &self.mount {
            warnings.push(format!(
                "not entering {}, which is a mount point",
                path.display()
            ));
        }
        warnings
    }
}

fn mount_of(path: &Path) -> io::Result<Mount> {
    // Neither trigger an automount nor wait for a dead file server.
    match rustix::fs::statx(
        CWD,
        path,
        AtFlags::NO_AUTOMOUNT | AtFlags::STATX_DONT_SYNC,
        StatxFlags::MNT_ID,
    ) {
        Ok(stat) => Ok(Mount {
            id: stat.stx_mnt_id,
            device: (stat.stx_dev_major, stat.stx_dev_minor),
        }),
        Err(rustix::io::Errno::NOSYS) => {
            let device = rustix::fs::stat(path)?.st_dev;
            Ok(Mount {
                id: 0,
                device: (rustix::fs::major(device), rustix::fs::minor(device)),
            })
        }
        Err(error) => Err(error.into()),
    }
}
