//! The root directory, which is to nodeplug what `/var/lib/kubelet` is to the kubelet.

mod directories;
mod layout;
mod lock;

pub(crate) use directories::create_dir;
pub(crate) use layout::Root;
pub(crate) use lock::RootLock;
