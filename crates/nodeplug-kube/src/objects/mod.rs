//! Kubernetes objects as small structs, with only the fields that nodeplug reads.
//!
//! These types need neither kube nor k8s-openapi. nodeplug avoids k8s-openapi's types here for two
//! reasons. Their fields depend on the Kubernetes version that the final program selects. They also
//! keep every field in memory, which is costly in a cluster of 5,000 Nodes.
//!
//! An absent field gets its default value, and an unknown field is skipped. So never send one of
//! these objects back to the API server as a replacement: that would erase the skipped fields.
//!
//! ```
//! use nodeplug_kube::objects::Node;
//!
//! let json = r#"{"metadata": {"name": "a"}, "status": {"allocatable": {"example.com/gpu": "1k"}}}"#;
//! let node: Node = serde_json::from_str(json)?;
//! assert_eq!(node.allocatable("example.com/gpu"), 1000);
//! # Ok::<(), serde_json::Error>(())
//! ```

mod claim;
mod dra;
mod lease;
mod meta;
mod node;
mod node_selector;
mod pod;
mod pod_spec;
mod quantity;
mod secret;
mod storage;
mod version;
mod volume;

pub use claim::{
    ClaimResources, DataSource, ModifyVolumeStatus, PersistentVolumeClaim,
    PersistentVolumeClaimSpec, PersistentVolumeClaimStatus,
};
pub use dra::{
    AllocatedDevice, AllocatedDevices, Allocation, ResourceClaim, ResourceClaimStatus,
    ResourceSlice, ResourceSliceSpec,
};
pub use lease::Lease;
pub use meta::{Condition, Labels, Metadata, ObjectReference, OwnerReference};
pub use node::{AttachedVolume, Node, NodeInfo, NodeSpec, NodeStatus, Taint};
pub use node_selector::{LabelSelector, NodeSelector, Requirement};
pub use pod::{
    ContainerState, ContainerStatus, ExtendedResourceClaimStatus, Pod, PodStatus, RequestMapping,
    ResourceHealth, ResourceStatus, Running, Terminated, Waiting,
};
pub use pod_spec::{
    Container, ContainerClaim, EnvVar, PodResourceClaim, PodSecurityContext, PodSpec, Resources,
    Toleration, VolumeDevice, VolumeMount,
};
pub use quantity::Quantity;
pub use secret::Secret;
pub use storage::{
    CsiDriver, CsiDriverSpec, CsiNode, CsiNodeDriver, CsiNodeSpec, StorageClass, TokenRequest,
    TopologyRequirement, TopologyTerm, VolumeAttachment, VolumeAttachmentSource,
    VolumeAttachmentSpec, VolumeAttachmentStatus, VolumeError, VolumeLimit,
};
pub use version::{Version, minor_version};
pub use volume::{
    CsiSource, FlexSource, HostPath, PersistentVolume, PersistentVolumeSpec,
    PersistentVolumeStatus, StorageSize, Volume, VolumeNodeAffinity,
};
