//! Typed calls to a Flexvolume driver that has been loaded.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::sync::{Arc, Mutex};

use super::error::{Error, Problem};
use super::executable::Executable;
use super::options::Options;
use super::reply::Reply;
use crate::model::Capabilities;
use crate::runtime::lock;

/// The result of a call that did not fail. See [`Driver`] for an example.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
#[must_use = "the driver may not have done the work"]
pub enum Outcome<T> {
    /// The driver did the work.
    Done(T),
    /// The driver replied `Not supported`, so the caller has to do the work itself. Each call's
    /// documentation describes what the kubelet does in that case.
    NotSupported,
}

impl<T> Outcome<T> {
    fn map<U>(self, convert: impl FnOnce(T) -> U) -> Outcome<U> {
        match self {
            Self::Done(value) => Outcome::Done(convert(value)),
            Self::NotSupported => Outcome::NotSupported,
        }
    }
}

/// A driver whose `init` has succeeded. Clones share the record of which calls are unsupported.
///
/// The caller must create and remove the mount directories. If [`Capabilities::attach`] is false,
/// the caller must also skip the calls that attach or detach a volume, and the calls that mount or
/// unmount a device.
///
/// ```no_run
/// use nodeplug::flex::{Driver, Executable, Options, Outcome};
///
/// # async fn example() -> Result<(), nodeplug::flex::Error> {
/// let executable = Executable::new("/var/lib/agent/volumeplugins", "example.com/nfs")?;
/// let driver = Driver::load(executable).await?;
///
/// let options = Options::new("data").option("server", "nfs.example.com");
/// if driver.mount("/mnt/data".as_ref(), &options).await? == Outcome::NotSupported {
///     println!("the caller has to bind-mount it");
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct Driver {
    executable: Executable,
    capabilities: Capabilities,
    /// The calls to which the driver has replied `Not supported`. Like the kubelet, we do not make
    /// these calls again.
    unsupported_calls: Arc<Mutex<HashSet<&'static str>>>,
}

impl Driver {
    /// Runs `init`. A [`Prober`](super::Prober) does this for every driver in a directory.
    ///
    /// Dropping the future kills the driver's process group.
    ///
    /// # Errors
    ///
    /// Fails as [`Executable::call`] does, and also if the driver replies `Not supported`.
    pub async fn load(executable: Executable) -> Result<Self, Error> {
        let reply = executable.call("init", &[]).await?;
        if !reply.is_supported() {
            return Err(executable.error(Problem::InitNotSupported));
        }
        Ok(Self {
            executable,
            capabilities: reply.capabilities(),
            unsupported_calls: Arc::default(),
        })
    }

    /// The driver's name, such as `example.com/nfs`.
    pub fn name(&self) -> &str {
        self.executable.name()
    }

    /// The capabilities that the driver reported in `init`.
    pub fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    /// Asks for the volume's unique name. The kubelet ignores the reply, and uses the name in the
    /// volume's spec instead.
    ///
    /// Dropping the future kills the driver's process group.
    ///
    /// # Errors
    ///
    /// Fails as [`Executable::call`] does.
    pub async fn get_volume_name(&self, options: &Options) -> Result<Outcome<String>, Error> {
        let args = [Argument::Json(options)];
        let outcome = self.call("getvolumename", &args).await?;
        Ok(outcome.map(|reply| reply.volume_name))
    }

    /// Attaches the volume to a node, and returns its device. If the call is unsupported, the
    /// kubelet treats the volume as attached, with no device.
    ///
    /// Dropping the future kills the driver's process group.
    ///
    /// # Errors
    ///
    /// Fails as [`Executable::call`] does.
    pub async fn attach(&self, options: &Options, node: &str) -> Result<Outcome<String>, Error> {
        let args = [Argument::Json(options), Argument::text(node)];
        let outcome = self.call("attach", &args).await?;
        Ok(outcome.map(|reply| reply.device))
    }

    /// Asks whether the volume is attached to a node. If the call is unsupported, the kubelet skips
    /// the check.
    ///
    /// Dropping the future kills the driver's process group.
    ///
    /// # Errors
    ///
    /// Fails as [`Executable::call`] does.
    pub async fn is_attached(&self, options: &Options, node: &str) -> Result<Outcome<bool>, Error> {
        let args = [Argument::Json(options), Argument::text(node)];
        let outcome = self.call("isattached", &args).await?;
        Ok(outcome.map(|reply| reply.attached.unwrap_or(false)))
    }

    /// Waits for the device to appear, and returns its path. If the call is unsupported, the
    /// kubelet uses the device that it passed in.
    ///
    /// Dropping the future kills the driver's process group.
    ///
    /// # Errors
    ///
    /// Fails as [`Executable::call`] does.
    pub async fn wait_for_attach(
        &self,
        device: &str,
        options: &Options,
    ) -> Result<Outcome<String>, Error> {
        let args = [Argument::text(device), Argument::Json(options)];
        let outcome = self.call("waitforattach", &args).await?;
        Ok(outcome.map(|reply| reply.device))
    }

    /// Mounts the device once for the whole node. If the call is unsupported, the kubelet formats
    /// the device if necessary and mounts it.
    ///
    /// Dropping the future kills the driver's process group.
    ///
    /// # Errors
    ///
    /// Fails as [`Executable::call`] does.
    pub async fn mount_device(
        &self,
        dir: &Path,
        device: &str,
        options: &Options,
    ) -> Result<Outcome<()>, Error> {
        let args = [
            Argument::text(dir),
            Argument::text(device),
            Argument::Json(options),
        ];
        let outcome = self.call("mountdevice", &args).await?;
        Ok(outcome.map(|_| ()))
    }

    /// Mounts the volume for a pod. If the call is unsupported, the kubelet bind-mounts the
    /// directory where the device is mounted.
    ///
    /// Dropping the future kills the driver's process group.
    ///
    /// # Errors
    ///
    /// Fails as [`Executable::call`] does.
    pub async fn mount(&self, dir: &Path, options: &Options) -> Result<Outcome<()>, Error> {
        let args = [Argument::text(dir), Argument::Json(options)];
        let outcome = self.call("mount", &args).await?;
        Ok(outcome.map(|_| ()))
    }

    /// Unmounts a pod's volume. If the call is unsupported, the kubelet unmounts and removes the
    /// directory.
    ///
    /// Dropping the future kills the driver's process group.
    ///
    /// # Errors
    ///
    /// Fails as [`Executable::call`] does.
    pub async fn unmount(&self, dir: &Path) -> Result<Outcome<()>, Error> {
        let args = [Argument::text(dir)];
        let outcome = self.call("unmount", &args).await?;
        Ok(outcome.map(|_| ()))
    }

    /// Unmounts the device from its node-wide directory. If the call is unsupported, the kubelet
    /// unmounts and removes the directory.
    ///
    /// Dropping the future kills the driver's process group.
    ///
    /// # Errors
    ///
    /// Fails as [`Executable::call`] does.
    pub async fn unmount_device(&self, dir: &Path) -> Result<Outcome<()>, Error> {
        let args = [Argument::text(dir)];
        let outcome = self.call("unmountdevice", &args).await?;
        Ok(outcome.map(|_| ()))
    }

    /// Detaches the volume from a node. If the call is unsupported, the kubelet treats the volume
    /// as detached.
    ///
    /// Dropping the future kills the driver's process group.
    ///
    /// # Errors
    ///
    /// Fails as [`Executable::call`] does.
    pub async fn detach(&self, volume_name: &str, node: &str) -> Result<Outcome<()>, Error> {
        let args = [Argument::text(volume_name), Argument::text(node)];
        let outcome = self.call("detach", &args).await?;
        Ok(outcome.map(|_| ()))
    }

    /// Expands the volume. Sizes are in bytes. If the call is unsupported, the kubelet treats the
    /// volume as expanded.
    ///
    /// Dropping the future kills the driver's process group.
    ///
    /// # Errors
    ///
    /// Fails as [`Executable::call`] does.
    pub async fn expand_volume(
        &self,
        options: &Options,
        dir: &Path,
        new_size: u64,
        old_size: u64,
    ) -> Result<Outcome<()>, Error> {
        let args = [
            Argument::Json(options),
            Argument::text(dir),
            Argument::text(new_size.to_string()),
            Argument::text(old_size.to_string()),
        ];
        let outcome = self.call("expandvolume", &args).await?;
        Ok(outcome.map(|_| ()))
    }

    /// Expands the file system. Sizes are in bytes. If the call is unsupported, the kubelet resizes
    /// the file system with the usual tools.
    ///
    /// Dropping the future kills the driver's process group.
    ///
    /// # Errors
    ///
    /// Fails as [`Executable::call`] does.
    pub async fn expand_fs(
        &self,
        options: &Options,
        device: &str,
        dir: &Path,
        new_size: u64,
        old_size: u64,
    ) -> Result<Outcome<()>, Error> {
        let args = [
            Argument::Json(options),
            Argument::text(device),
            Argument::text(dir),
            Argument::text(new_size.to_string()),
            Argument::text(old_size.to_string()),
        ];
        let outcome = self.call("expandfs", &args).await?;
        Ok(outcome.map(|_| ()))
    }

    async fn call(
        &self,
        call: &'static str,
        args: &[Argument<'_>],
    ) -> Result<Outcome<Reply>, Error> {
        if lock(&self.unsupported_calls).contains(call) {
            return Ok(Outcome::NotSupported);
        }
        let args: Vec<_> = args.iter().map(|arg| arg.render(call)).collect();
        let reply = self.executable.call(call, &args).await?;
        if !reply.is_supported() {
            lock(&self.unsupported_calls).insert(call);
            return Ok(Outcome::NotSupported);
        }
        Ok(Outcome::Done(reply))
    }
}

/// One argument of a call. Which options go into the JSON depends on the call.
enum Argument<'a> {
    Text(OsString),
    Json(&'a Options),
}

impl Argument<'_> {
    fn text(value: impl AsRef<OsStr>) -> Self {
        Self::Text(value.as_ref().to_owned())
    }

    fn render(&self, call: &str) -> OsString {
        match self {
            Self::Text(text) => text.clone(),
            Self::Json(options) => options.to_argument(call).into(),
        }
    }
}
