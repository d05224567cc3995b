//! The rules of each in-tree plugin.

pub(super) mod aws_ebs;
pub(super) mod azure_disk;
pub(super) mod azure_file;
pub(super) mod cinder;
pub(super) mod gce_pd;
pub(super) mod portworx;
pub(super) mod vsphere;

use super::*;
