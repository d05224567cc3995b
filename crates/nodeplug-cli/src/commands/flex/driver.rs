//! The argument that names a driver.

use anyhow::Context;
use nodeplug::flex::Executable;

use crate::root::Root;
use crate::terminal::exit::CouldNotLook;

#[derive(Debug, clap::Args)]
pub(super) struct DriverName {
    #[arg(value_name = "VENDOR/DRIVER")]
    name: String,
}

impl DriverName {
    /// The driver's executable in `root`, which need not exist. A name that is not valid fails.
    pub(super) fn locate(&self, root: &Root) -> anyhow::Result<Executable> {
        Executable::new(&root.volume_plugins, &self.name)
            .context(CouldNotLook("wrong usage".into()))
    }
}
