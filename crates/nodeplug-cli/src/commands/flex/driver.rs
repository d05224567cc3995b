//! The argument that names a driver.

use anyhow::Context;
use nodeplug::flex::Executable;

use crate::root::Root;
use crate::terminal::exit::InconclusiveError;

#[derive(Debug, clap::Args)]
pub(super) struct DriverName {
    #[arg(value_name = "VENDOR/DRIVER")]
    name: String,
}

impl DriverName {
    /// Returns the driver's executable in `root`, which may not exist. Fails if the name is
    /// invalid.
    pub(super) fn locate(&self, root: &Root) -> anyhow::Result<Executable> {
        Executable::new(&root.volume_plugin_dir, &self.name)
            .context(InconclusiveError("invalid argument".into()))
    }
}
