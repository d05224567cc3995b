//! Gives a volume's top directory the owner and the mode that the volume was defined with.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::Path;

use super::error::Error;
use super::fs_ops;
use super::options::Ownership;

const MODE_BITS: u32 = 0o7777;

impl Ownership {
    pub(super) fn validate(self, is_block: bool) -> Result<(), Error> {
        if is_block && self != Self::default() {
            return Err(Error::invalid(
                "a block volume has no directory; omit uid, gid and mode",
            ));
        }
        // To `chown`, the largest ID means "no change".
        if [self.uid, self.gid].contains(&Some(u32::MAX)) || self.mode > Some(MODE_BITS) {
            return Err(Error::invalid(
                "the uid and the gid must be below 4294967295, and the mode at most 7777 in octal",
            ));
        }
        Ok(())
    }

    /// Changes only what differs, because a file server may refuse every change. The files in the
    /// directory are left as they are, so this takes the same time for a volume of any size.
    #[expect(clippy::disallowed_methods, reason = "it runs on a blocking thread")]
    pub(super) async fn apply(self, dir: &Path) -> Result<(), Error> {
        if self == Self::default() {
            return Ok(());
        }
        let changing = fs_ops::run_blocking("set the owner and the mode of", dir, move |dir| {
            let differences = || {
                let current = fs::metadata(dir)?;
                std::io::Result::Ok(Self {
                    uid: self.uid.filter(|uid| *uid != current.uid()),
                    gid: self.gid.filter(|gid| *gid != current.gid()),
                    mode: self.mode.filter(|mode| *mode != current.mode() & MODE_BITS),
                })
            };
            let Self { uid, gid, mode } = differences()?;
            if uid.or(gid).is_some() {
                chown(dir, uid, gid)?;
            }
            if let Some(mode) = mode {
                fs::set_permissions(dir, Permissions::from_mode(mode))?;
            }
            // SMB and many FUSE file systems report success, and change nothing.
            if differences()? != Self::default() {
                return Err(std::io::Error::other("the file system ignores the change"));
            }
            Ok(())
        });
        changing.await.map_err(|error| {
            error.with_hint(
                "allow root on the file server, or omit uid, gid and mode and use the driver's own \
                 mount flags or parameters",
            )
        })
    }
}
