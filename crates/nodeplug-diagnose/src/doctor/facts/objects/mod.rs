//! The fields of Kubernetes' objects that `doctor` reads.
//!
//! These are not k8s-openapi's types, whose fields depend on the version that a program chooses,
//! and which would keep every field of 5,000 Nodes. A field that is absent is empty here.

mod meta;
mod node;

pub(crate) use meta::{Condition, Labels, Metadata};
pub(crate) use node::Node;
