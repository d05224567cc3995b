//! Collects the drivers that a cluster's nodes have and the volumes that its pods use.
//!
//! [`Survey::take`] reads the whole cluster, and [`uses_on`] reads the pods of one node. A cluster
//! may have a hundred thousand pods, so lists are paginated and only a few fields of each object
//! are kept.
//!
//! This module is for nodeplug's own crates, and is not a stable API.

mod objects;
mod one_node;
mod pages;
mod volume;
mod whole_cluster;

pub use crate::objects::{NodeSelector, Requirement};
pub use one_node::uses_on;
pub use pages::Progress;
pub use volume::{Source, VolumeUse};
pub use whole_cluster::{Node, Survey, Volumes, csinodes, provisioners, volumes};
