//! A CSI driver with one defect, for the tests of `nodeplug check --volumes`: `defective-driver
//! ROOT DEFECT`. It serves `ROOT/csi.sock`, and creates symlinks instead of mounts.
#![allow(clippy::unwrap_used, reason = "tests")]

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::sync::Mutex;

use clap::{Parser, ValueEnum};
use nodeplug_sdk::csi::{
    Capability, Created, Driver, NewVolume, NodeInfo, Service, Target, Volume,
};
use nodeplug_sdk::{Endpoint, Failure};

#[derive(Parser)]
struct Args {
    root: PathBuf,
    defect: Defect,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Defect {
    None,
    /// Publish succeeds without doing anything.
    MountsNothing,
    /// The driver advertises the stats capability, but does not implement the call.
    LacksStats,
    /// A repeated publish fails.
    PublishesOnce,
    /// Each target gets an empty directory.
    LosesData,
    IgnoresReadOnly,
    /// The driver unpublishes only the targets that this process has published.
    ForgetsMounts,
    /// Unpublish leaves a non-empty directory at the target path.
    LeavesFile,
    /// The first publish takes effect, and then never returns.
    Hangs,
    /// Each target is read-only.
    NeverWritable,
    /// Publish fails, and so does the unpublish that follows.
    RefusesBoth,
    /// The driver exits during its first publish.
    Crashes,
    /// The driver quotes the secrets in its error message.
    QuotesSecrets,
    /// The first create call creates the volume, and then fails.
    FailsAfterCreating,
    /// The driver attaches volumes, and reports a different node ID after each restart.
    ChangesNodeId,
}

struct SymlinkDriver {
    args: Args,
    published: Mutex<HashSet<PathBuf>>,
}

impl SymlinkDriver {
    fn has_defect(&self, defect: Defect) -> bool {
        self.args.defect == defect
    }

    fn volume_dir(&self, id: &str) -> PathBuf {
        self.args.root.join("disks").join(id)
    }

    fn link_source(&self, volume: &Volume, target: &Target) -> PathBuf {
        let is_read_only = target.is_read_only() && !self.has_defect(Defect::IgnoresReadOnly);
        if is_read_only || self.has_defect(Defect::NeverWritable) {
            // Not even root can create a file there.
            return "/proc".into();
        }
        let dir = self.volume_dir(volume.id());
        if self.has_defect(Defect::LosesData) {
            return tempfile::tempdir_in(dir).unwrap().keep();
        }
        dir
    }
}

impl Driver for SymlinkDriver {
    fn capabilities(&self) -> &[Capability] {
        match self.args.defect {
            Defect::LacksStats => &[Capability::Create, Capability::Stats],
            Defect::ChangesNodeId => &[Capability::Create, Capability::Attach],
            _ => &[Capability::Create],
        }
    }

    async fn node_info(&self) -> Result<NodeInfo, Failure> {
        if self.has_defect(Defect::ChangesNodeId) {
            return Ok(NodeInfo::new(std::process::id().to_string()));
        }
        Ok(NodeInfo::new("n"))
    }

    async fn create(&self, volume: NewVolume) -> Result<Created, Failure> {
        if self.has_defect(Defect::QuotesSecrets) {
            return Err(Failure::permission_denied(format!(
                "wrong: {:?}",
                volume.secrets()
            )));
        }
        let is_new = !self.volume_dir(volume.name()).exists();
        fs::create_dir_all(self.volume_dir(volume.name()))?;
        if is_new && self.has_defect(Defect::FailsAfterCreating) {
            return Err(Failure::internal("cannot tag the disk"));
        }
        Ok(Created::new(volume.name()))
    }

    /// Each attachment is a directory in `ROOT/attachments`.
    async fn attach(
        &self,
        _: Volume,
        node_id: String,
        _: bool,
    ) -> Result<BTreeMap<String, String>, Failure> {
        fs::create_dir_all(self.args.root.join("attachments").join(node_id))?;
        Ok(BTreeMap::new())
    }

    async fn detach(&self, _: Volume, node_id: Option<String>) -> Result<(), Failure> {
        let _ = fs::remove_dir(self.args.root.join("attachments").join(node_id.unwrap()));
        Ok(())
    }

    async fn delete(&self, volume: Volume) -> Result<(), Failure> {
        let _ = fs::remove_dir_all(self.volume_dir(volume.id()));
        Ok(())
    }

    async fn publish(&self, volume: Volume, target: Target) -> Result<(), Failure> {
        if self.has_defect(Defect::Crashes) {
            std::process::exit(1);
        }
        if self.has_defect(Defect::RefusesBoth) {
            return Err(Failure::internal("no"));
        }
        let is_new = self.published.lock().unwrap().insert(target.path().into());
        if !is_new && self.has_defect(Defect::PublishesOnce) {
            return Err(Failure::internal("file exists"));
        }
        if is_new && !self.has_defect(Defect::MountsNothing) {
            symlink(self.link_source(&volume, &target), target.path())?;
        }
        if self.has_defect(Defect::Hangs) {
            fs::write(
                self.args.root.join("hangs"),
                target.path().to_str().unwrap(),
            )?;
            std::future::pending::<()>().await;
        }
        Ok(())
    }

    async fn unpublish(&self, _: Volume, target: PathBuf) -> Result<(), Failure> {
        if self.has_defect(Defect::RefusesBoth) {
            return Err(Failure::not_found("no such mount"));
        }
        let is_known = self.published.lock().unwrap().contains(&target);
        if !is_known
            && self.has_defect(Defect::ForgetsMounts)
            && !self.args.root.join("has-refused").exists()
        {
            // The second attempt succeeds, so that the check can clean up.
            fs::write(self.args.root.join("has-refused"), "")?;
            return Err(Failure::internal("no such mount"));
        }
        let _ = fs::remove_file(&target);
        if self.has_defect(Defect::LeavesFile) {
            fs::create_dir_all(&target)?;
            fs::write(target.join("lock"), "")?;
        }
        Ok(())
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let args = Args::parse();
    let shutdown = nodeplug_util::signals::termination_token().unwrap();
    let path = args.root.join("csi.sock");
    let driver = SymlinkDriver {
        args,
        published: Mutex::default(),
    };
    let endpoint = Endpoint::new(path, Service::new("links.example.com", "1", driver));
    endpoint.run(shutdown.cancelled()).await.unwrap();
}
