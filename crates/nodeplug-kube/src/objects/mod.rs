//! Kubernetes objects as small structs, with only the fields that nodeplug reads.

pub(crate) mod node;
pub(crate) mod node_selector;
