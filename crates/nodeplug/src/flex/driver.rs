use std::collections::HashSet;
use std::ffi::OsStr;
use std::path::Path;
use std::sync::{Arc, Mutex};

use super::error::Fault;
use super::{Capabilities, Error, Executable, Options, Reply};
use crate::runtime::lock;

/// The result of a call that did not fail.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
#[must_use = "the driver may not have done the work"]
pub enum Outcome<T> {
    /// The driver did the work.
    Done(T),
    /// It leaves the work to the caller. Each call's documentation says what the kubelet then does.
    NotSupported,
}

/// A driver whose `init` has succeeded. Clones share its memory of the calls that it does not support.
///
/// Dropping the future of a call kills the driver's process group, as its deadline does. Making and removing mount
/// directories is the caller's job, and so is leaving out the attach and device calls if
/// [`Capabilities::attach`] is false.
#[derive(Debug, Clone)]
pub struct Driver {
    executable: Executable,
    capabilities: Capabilities,
    unsupported: Arc<Mutex<HashSet<&'static str>>>,
}

type Call<T = ()> = Result<Outcome<T>, Error>;

impl Driver {
    /// Runs `init`. A [`Prober`](super::Prober) does this for every driver in a directory.
    pub async fn load(executable: Executable) -> Result<Self, Error> {
        let reply = executable.call("init", &[]).await?;
        if !reply.is_supported() {
            let reason = "answered Not supported, but every driver must support it".into();
            return Err(executable.error(Fault::Call {
                call: "init".into(),
                reason,
            }));
        }
        Ok(Self {
            executable,
            capabilities: reply.capabilities(),
            unsupported: Arc::default(),
        })
    }

    /// Its name, such as `example.com/nfs`.
    pub fn name(&self) -> &str {
        self.executable.name()
    }

    /// What it can do.
    pub fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    /// Asks for the volume's unique name. The kubelet ignores the answer, and uses the volume's own name.
    pub async fn get_volume_name(&self, options: &Options) -> Call<String> {
        self.call("getvolumename", &[Json(options)], |reply| reply.volume_name)
            .await
    }

    /// Attaches the volume to a node, and gives its device. Unsupported counts as attached, with no device.
    pub async fn attach(&self, options: &Options, node: &str) -> Call<String> {
        self.call("attach", &[Json(options), text(node)], |reply| reply.device)
            .await
    }

    /// Asks whether the volume is attached to a node. Unsupported means that no check is made.
    pub async fn is_attached(&self, options: &Options, node: &str) -> Call<bool> {
        self.call("isattached", &[Json(options), text(node)], |reply| {
            reply.attached.unwrap_or(false)
        })
        .await
    }

    /// Waits for the device to appear, and gives its path. Unsupported means the device that was passed in.
    pub async fn wait_for_attach(&self, device: &str, options: &Options) -> Call<String> {
        self.call("waitforattach", &[text(device), Json(options)], |reply| {
            reply.device
        })
        .await
    }

    /// Mounts the device once for the whole node. If unsupported, the kubelet formats it if need be and mounts it.
    pub async fn mount_device(&self, dir: &Path, device: &str, options: &Options) -> Call {
        self.call(
            "mountdevice",
            &[text(dir), text(device), Json(options)],
            drop,
        )
        .await
    }

    /// Mounts the volume for a pod. If unsupported, the kubelet bind-mounts the device's directory.
    pub async fn mount(&self, dir: &Path, options: &Options) -> Call {
        self.call("mount", &[text(dir), Json(options)], drop).await
    }

    /// Unmounts a pod's volume. If unsupported, the kubelet unmounts and removes the directory.
    pub async fn unmount(&self, dir: &Path) -> Call {
        self.call("unmount", &[text(dir)], drop).await
    }

    /// Unmounts the device's directory. If unsupported, the kubelet unmounts and removes it.
    pub async fn unmount_device(&self, dir: &Path) -> Call {
        self.call("unmountdevice", &[text(dir)], drop).await
    }

    /// Detaches the volume from a node. Unsupported counts as detached.
    pub async fn detach(&self, volume_name: &str, node: &str) -> Call {
        self.call("detach", &[text(volume_name), text(node)], drop)
            .await
    }

    /// Grows the volume; sizes are in bytes. Unsupported counts as grown.
    pub async fn expand_volume(
        &self,
        options: &Options,
        dir: &Path,
        new_size: u64,
        old_size: u64,
    ) -> Call {
        let (new_size, old_size) = (new_size.to_string(), old_size.to_string());
        self.call(
            "expandvolume",
            &[Json(options), text(dir), text(&new_size), text(&old_size)],
            drop,
        )
        .await
    }

    /// Grows the file system; sizes are in bytes. If unsupported, the kubelet resizes it with the usual tools.
    pub async fn expand_fs(
        &self,
        options: &Options,
        device: &str,
        dir: &Path,
        new_size: u64,
        old_size: u64,
    ) -> Call {
        let (new_size, old_size) = (new_size.to_string(), old_size.to_string());
        self.call(
            "expandfs",
            &[
                Json(options),
                text(device),
                text(dir),
                text(&new_size),
                text(&old_size),
            ],
            drop,
        )
        .await
    }

    async fn call<T>(
        &self,
        call: &'static str,
        args: &[Argument<'_>],
        read: fn(Reply) -> T,
    ) -> Call<T> {
        if lock(&self.unsupported).contains(call) {
            return Ok(Outcome::NotSupported);
        }
        let spell = |argument: &Argument<'_>| match *argument {
            Text(text) => text.to_owned(),
            Json(options) => options.to_argument(call).into(),
        };
        let args: Vec<_> = args.iter().map(spell).collect();
        let reply = self.executable.call(call, &args).await?;
        if reply.is_supported() {
            return Ok(Outcome::Done(read(reply)));
        }
        lock(&self.unsupported).insert(call);
        Ok(Outcome::NotSupported)
    }
}

use Argument::{Json, Text};

enum Argument<'a> {
    Text(&'a OsStr),
    Json(&'a Options),
}

fn text(value: &(impl AsRef<OsStr> + ?Sized)) -> Argument<'_> {
    Text(value.as_ref())
}
